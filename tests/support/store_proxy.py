"""A proxy in front of a real store, which misbehaves on request."""

import contextlib
import http.client
import ssl
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


def certificate(folder):
    """Writes `cert` and `key` for loopback, signed by a private authority whose certificate is `authority`."""
    new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
    authority = ["-keyout", "authority.key", "-out", "authority", "-subj", "/CN=authority"]
    authority += ["-addext", "keyUsage=keyCertSign"]
    leaf = ["-keyout", "key", "-out", "cert", "-subj", "/CN=localhost", "-CA", "authority", "-CAkey", "authority.key"]
    leaf += ["-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"]
    for arguments in (authority, leaf):
        subprocess.run([*new, *arguments], cwd=folder, check=True, capture_output=True)
    return folder / "authority"


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    wbufsize = 1 << 16
    upstream = None

    def log_message(self, *_):
        pass

    def handle_expect_100(self):
        super().handle_expect_100()
        self.wfile.flush()
        return True

    def reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def refuse(self, status, code, **headers):
        body = f"<Error><Code>{code}</Code><Message>As the test wishes.</Message></Error>".encode()
        named = [(name.replace("_", "-"), value) for name, value in headers.items()]
        self.reply(status, [("Content-Length", str(len(body))), *named], body)

    def ask(self):
        """The real store's status, headers and body."""
        self.upstream = self.upstream or http.client.HTTPConnection(self.server.store)
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        self.upstream.request(self.command, self.path, self.body, headers)
        response = self.upstream.getresponse()
        body = response.read()
        headers = [(name, value) for name, value in response.getheaders() if name != "Transfer-Encoding"]
        if response.getheader("Content-Length") is None:
            headers.append(("Content-Length", str(len(body))))
        return response.status, headers, body

    def forward(self):
        self.reply(*self.ask())

    def hang_up(self):
        self.close_connection = True

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            self.server.answer(self)
        except OSError, http.client.HTTPException:
            self.hang_up()

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def finish(self):
        if self.upstream:
            self.upstream.close()
        with contextlib.suppress(OSError):
            super().finish()


class StoreProxy(ThreadingHTTPServer):
    """`answer` gets each request, and may `forward`, `refuse` or `hang_up`. With a folder for `tls`, it speaks TLS."""

    request_queue_size = 1024

    def __init__(self, endpoint, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.store, self.answer = urlsplit(endpoint).netloc, _Handler.forward
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            self.authority = certificate(tls)
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls / "cert", tls / "key")
            self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def mend(self):
        self.answer = _Handler.forward

    def handle_error(self, *_):
        pass

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
