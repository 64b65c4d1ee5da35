"""Callers that each send another request as soon as they have its answer."""

import asyncio
import contextlib
import itertools
import re
import statistics
import struct
import time
from dataclasses import dataclass

import uvloop

_LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END, _ACK, _END_HEADERS = 1, 1, 4


@dataclass(frozen=True)
class Http:
    """Plain sockets: an HTTP library would use more CPU than some of the servers do."""

    port: int
    path: str
    body: bytes
    token: str

    def request(self) -> bytes:
        head = f"POST {self.path} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: Bearer {self.token}\r\n"
        return f"{head}Content-Type: application/json\r\nContent-Length: {len(self.body)}\r\n\r\n".encode() + self.body

    def requests(self) -> list[bytes]:
        return [self.request()]

    @contextlib.asynccontextmanager
    async def callers(self, count: int):
        requests = itertools.cycle(self.requests())

        def caller(reader, writer):
            async def call() -> bytes:
                writer.write(next(requests))
                head = await reader.readuntil(b"\r\n\r\n")
                body = await reader.readexactly(int(_LENGTH.search(head)[1]))
                if not head.startswith(b"HTTP/1.1 200"):
                    raise ConnectionError(f"{self.path} answered {head[9:12].decode()}: {body[:200]}")
                return body

            return call

        connections = [await asyncio.open_connection("127.0.0.1", self.port) for _ in range(count)]
        try:
            yield [caller(*each) for each in connections]
        finally:
            for _, writer in connections:
                writer.close()


def _frame(kind: int, flags: int, stream: int, content: bytes = b"") -> bytes:
    return len(content).to_bytes(3) + struct.pack(">BBI", kind, flags, stream) + content


class _Channel(asyncio.Protocol):
    """As much of HTTP/2 as small unary calls need."""

    def __init__(self, headers: dict[str, str], body: bytes) -> None:
        # The first call enters its headers in the server's table, and later ones name them by their place in it.
        self._headers = b"".join(
            bytes([0x40, len(name), *name.encode(), len(value), *value.encode()]) for name, value in headers.items()
        )
        self._places = bytes(0x80 + 62 + place for place in reversed(range(len(headers))))
        self._message, self._unread = struct.pack(">BI", 0, len(body)) + body, b""
        self._streams, self._waiting, self._replies = itertools.count(1, 2), {}, {}

    def connection_made(self, transport) -> None:
        self._write = transport.write
        window = _frame(_WINDOW_UPDATE, 0, 0, (2**31 - 2**16).to_bytes(4))
        self._write(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + _frame(_SETTINGS, 0, 0) + window)

    async def call(self) -> bytes:
        stream = next(self._streams)
        self._write(_frame(_HEADERS, _END_HEADERS, stream, self._headers) + _frame(_DATA, _END, stream, self._message))
        self._headers = self._places
        self._waiting[stream] = asyncio.get_running_loop().create_future()
        if not (reply := await self._waiting[stream]):
            raise ConnectionError("A gRPC call ended with no reply.")
        return reply[5:]

    def data_received(self, data: bytes) -> None:
        data, at = self._unread + data, 0
        while (end := at + 9 + int.from_bytes(data[at : at + 3])) <= len(data):
            (kind, flags, stream), content, at = struct.unpack_from(">BBI", data, at + 3), data[at + 9 : end], end
            if kind == _DATA:
                self._replies[stream] = self._replies.get(stream, b"") + content
            elif kind in (_SETTINGS, _PING) and not flags:
                self._write(_frame(kind, _ACK, 0, content if kind == _PING else b""))
            elif stream in self._waiting and (kind == _RESET or (kind == _HEADERS and flags & _END)):
                self._waiting.pop(stream).set_result(self._replies.pop(stream, None))
        self._unread = data[at:]

    def connection_lost(self, error) -> None:
        for each in self._waiting.values():
            each.set_exception(ConnectionError("The gRPC connection was lost."))


@dataclass(frozen=True)
class Grpc:
    """On one plain socket, for the same reason."""

    port: int
    body: bytes
    token: str

    @contextlib.asynccontextmanager
    async def callers(self, count: int):
        headers = {":method": "POST", ":scheme": "http", ":path": "/inference.GRPCInferenceService/ModelInfer"}
        headers |= {":authority": "127.0.0.1", "content-type": "application/grpc", "te": "trailers"}
        channel = _Channel(headers | {"authorization": f"Bearer {self.token}"}, self.body)
        transport, _ = await asyncio.get_running_loop().create_connection(lambda: channel, "127.0.0.1", self.port)
        with contextlib.closing(transport):
            yield [channel.call] * count


@dataclass(frozen=True)
class Measured:
    requests: int
    per_second: float
    p50_ms: float
    p99_ms: float


def once(target: Http | Grpc) -> bytes:
    async def call() -> bytes:
        async with target.callers(1) as (caller,):
            return await caller()

    return uvloop.run(call())


def measure(target: Http | Grpc, clients: int, seconds: float) -> Measured:
    latencies: list[float] = []

    async def repeat(caller, deadline: float) -> None:
        while (started := time.perf_counter()) < deadline:
            await caller()
            latencies.append(time.perf_counter() - started)

    async def load() -> float:
        async with target.callers(clients) as callers:
            started = time.perf_counter()
            await asyncio.gather(*(repeat(each, started + seconds) for each in callers))
            return time.perf_counter() - started

    elapsed = uvloop.run(load())
    percentiles = statistics.quantiles(latencies, n=100)
    return Measured(len(latencies), len(latencies) / elapsed, percentiles[49] * 1000, percentiles[98] * 1000)
