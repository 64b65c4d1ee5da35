"""Serves a folder's photos from memory, cheaply enough not to be what is measured.

/SET/N is photo N of a set, with N after its end, so that no two URLs have the same bytes. /slow/SET/N answers
after 100 ms, /dead/N is a 404, and /count tells how many photos have been served. A photo never changes, so
a conditional request gets 304.
"""

import asyncio
import sys
from pathlib import Path

import uvloop

SETS = {folder.name: [path.read_bytes() for path in sorted(folder.iterdir())] for folder in map(Path, sys.argv[2:])}


class Server(asyncio.Protocol):
    served = 0

    def connection_made(self, transport):
        self.transport, self.pending = transport, b""

    def data_received(self, data):
        *requests, self.pending = (self.pending + data).split(b"\r\n\r\n")
        for request in requests:
            path = request.split(b" ", 2)[1].decode().strip("/").split("/")
            if b"If-None-Match" in request:
                self.transport.write(b"HTTP/1.1 304 Not Modified\r\n\r\n")
            elif path[0] == "slow":
                asyncio.get_running_loop().call_later(0.1, self.answer, path[1:])
            else:
                self.answer(path)

    def answer(self, path):
        status, body = b"404 Not Found", []
        if path[0] == "count":
            status, body = b"200 OK", [b"%d" % Server.served]
        elif photos := SETS.get(path[0]):
            status, body = b"200 OK", [photos[int(path[1]) % len(photos)], path[1].encode()]
            Server.served += 1
        if not self.transport.is_closing():
            self.transport.writelines(
                [b'HTTP/1.1 %s\r\nETag: "1"\r\nContent-Length: %d\r\n\r\n' % (status, sum(map(len, body))), *body]
            )


async def main():
    server = await asyncio.get_running_loop().create_server(Server, "127.0.0.1", int(sys.argv[1]), backlog=2048)
    await server.serve_forever()


uvloop.run(main())
