"""A web server on loopback that misbehaves on request."""

import contextlib
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.pictures import picture


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def reply(self, body=b"", status=200, **headers):
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        origin, path = self.server, self.path.partition("?")[0]
        with origin.lock:
            origin.requests.append(self.path)
            origin.connections.add(self.client_address)
            origin.at_once += 1
            origin.most_at_once = max(origin.most_at_once, origin.at_once)
        try:
            with contextlib.suppress(OSError):
                self._answer(origin, path)
        finally:
            with origin.lock:
                origin.at_once -= 1

    def _answer(self, origin, path):
        time.sleep(origin.delay)
        route = origin.routes.get(path)
        if callable(route):
            route(self)
        elif route is not None:
            self.reply(route)
        elif path.startswith("/pictures/"):
            origin.open.wait()
            self.reply(picture(int(path.split("/")[2].partition(".")[0])))
        else:
            self.reply(b"not here", 404)

    do_POST = do_GET


class Origin(ThreadingHTTPServer):
    """Serves `picture(N)` at /pictures/N.png while `open` is set, and `routes`: bytes, or a function of the request."""

    request_queue_size = 1024

    def __init__(self, host="127.0.0.1"):
        super().__init__((host, 0), _Handler)
        self.lock, self.open, self.closing = threading.Lock(), threading.Event(), threading.Event()
        self.open.set()
        self.routes, self.requests, self.connections = {}, [], set()
        self.delay = self.at_once = self.most_at_once = 0
        self.base = f"http://{host}:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def url(self, seed):
        return f"{self.base}/pictures/{seed}.png"

    def add(self, path, route):
        self.routes[path] = route
        return self.base + path

    def silent(self, path="/silent"):
        return self.add(path, lambda _: self.closing.wait())

    def handle_error(self, *_):
        pass

    def __exit__(self, *_):
        self.closing.set()
        self.open.set()
        self.shutdown()
        self.server_close()
