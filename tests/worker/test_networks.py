"""Proxies, headers, cookies, and servers that bend the rules."""

import gzip
import http.client
import json
import select
import socket
import ssl
import subprocess
from urllib.parse import urlsplit

import pytest

from inferq import InferqError, Settings
from inferq_worker.fetching.headers import opts_out
from tests.support.origin import Origin, _Handler
from tests.worker.test_fetch import fetch


class _Proxying(_Handler):
    """Sends every request on to its port on loopback, whatever the host."""

    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Proxy-Authorization"]))
        url = urlsplit(self.path)
        onward = http.client.HTTPConnection("127.0.0.1", url.port)
        onward.request("GET", url.path, headers={k: v for k, v in self.headers.items() if not k.startswith("Proxy")})
        answer = onward.getresponse()
        self.reply(answer.read(), answer.status, Location=answer.headers["Location"])
        onward.close()

    def do_CONNECT(self):
        self.server.requests.append((self.path, self.headers["Proxy-Authorization"]))
        if not self.headers["Proxy-Authorization"]:
            return self.reply(status=407)
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as onward:
            self.reply(Content_Length=None)
            self.close_connection, ends = True, {self.connection: onward, onward: self.connection}
            while data := (ready := select.select(list(ends), [], [])[0][0]).recv(1 << 16):
                ends[ready].sendall(data)


@pytest.fixture
def proxy():
    with Origin() as server:
        server.RequestHandlerClass = _Proxying
        yield server


@pytest.fixture
def secure(tmp_path, monkeypatch):
    """An origin for https://img.corp, whose certificate downloads trust."""
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=img.corp"
    files = "-addext", "subjectAltName=DNS:img.corp", "-keyout", key, "-out", certificate
    subprocess.run([*request.split(), *files], check=True, capture_output=True)
    monkeypatch.setattr("aiohttp.connector._SSL_CONTEXT_VERIFIED", ssl.create_default_context(cafile=certificate))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with Origin() as server:
        accept = server.get_request

        def get_request():
            connection, address = accept()
            return context.wrap_socket(connection, server_side=True), address

        server.get_request, server.base = get_request, f"https://img.corp:{server.server_port}"
        yield server


def echo(server, *names, path="/echo"):
    return server.add(path, lambda r: r.reply(json.dumps([r.headers[name] for name in names]).encode()))


def test_downloads_go_through_the_proxy_under_the_policy(origin, proxy):
    with Origin() as private:
        url = origin.add("/a", b"data")
        moved = origin.add("/b", lambda r: r.reply(status=302, Location=private.url(1)))
        spellings = ["127.0.0.1", "localhost", "public.example", "2130706433", "127.1", "0x7f.1", "[::ffff:127.0.0.1]"]
        urls = [f"http://{host}:{private.server_port}/pictures/1.png" for host in spellings]
        options = {"allow": [f"127.0.0.1:{origin.server_port}"], "fetch_proxy": proxy.base.replace("//", "//me:pw@")}
        data, *errors = fetch(url, moved, *urls, **options)
        assert (data, {error.code for error in errors}, private.requests) == (b"data", {"fetch_denied"}, [])
    assert sorted(proxy.requests) == [(url, "Basic bWU6cHc="), (moved, "Basic bWU6cHc=")]
    assert fetch(url, **options, fetch_no_proxy="127.0.0.0/8") == b"data"
    assert len(proxy.requests) == 2


def test_https_goes_through_a_tunnel(secure, proxy):
    url = echo(secure, "Proxy-Authorization")
    assert fetch(url, fetch_proxy=proxy.base.replace("//", "//me:pw@")) == b"[null]"
    assert proxy.requests == [(f"img.corp:{secure.server_port}", "Basic bWU6cHc=")]
    assert "The proxy answered 407" in fetch(url, fetch_proxy=proxy.base).message


def test_a_proxy_that_is_down_is_the_workers_fault_and_keeps_its_password(origin):
    with Origin() as gone:
        address = gone.base.replace("//", "//me:hunter2@")
    error = fetch(origin.url(1), fetch_proxy=address)
    assert (error.code, "INFERQ_FETCH_PROXY" in error.message, "hunter2" in error.message) == (
        "unavailable",
        True,
        False,
    )


def test_headers_go_to_their_host_alone(origin, secure):
    named = {"img.corp": {"Authorization": "Bearer hunter2", "Referer": "https://shop.example/"}}
    options = {"fetch_headers": json.dumps(named), "user_agent": "shop/1 (ops@shop.example)"}
    here, there = (echo(each, "Authorization", "Referer", "User-Agent") for each in (secure, origin))
    targets = ["/echo", there, there.replace("127.0.0.1", "img.corp")]
    moves = [secure.add(f"/{at}", lambda r, to=to: r.reply(status=302, Location=to)) for at, to in enumerate(targets)]
    own, others = [*named["img.corp"].values(), options["user_agent"]], [None, None, options["user_agent"]]
    found = fetch(here.replace("//", "//me:pw@"), *moves, targets[2], **options)
    assert list(map(json.loads, found)) == [own, own, others, others, own]
    assert json.loads(fetch(targets[2], fetch_headers={"https://img.corp": named["img.corp"]}))[0] is None


def test_secrets_in_settings_reach_workers_and_no_message(monkeypatch):
    given = {"fetch_headers": {"a.corp": {"X-Key": "hunter2"}}, "fetch_proxy": "http://me:hunter2@proxy.corp"}
    settings = Settings.load(**given, source_stores={"s3://a": {"access_key_id": "a", "secret_access_key": "hunter2"}})
    assert "hunter2" not in repr(settings)
    for name, value in settings.environment().items():
        monkeypatch.setenv(name, value)
    assert Settings.load() == settings
    for wrong in ('{"a.corp": {"X": "hunter2\\nY: z"}}', '{"a.corp": "hunter2"', '{"X-Key: hunter2": {}}'):
        monkeypatch.setenv("INFERQ_FETCH_HEADERS", wrong)
        with pytest.raises(InferqError, match=r"^INFERQ_FETCH_HEADERS is wrong(?!.*hunter2)"):
            Settings.load()


def test_cookies_last_through_one_download(origin):
    def gate(request):
        if request.headers["Cookie"] == "pass=a/b=":
            return request.reply(status=302, Location=echo(origin, "Cookie").replace("127.0.0.1", "other.corp"))
        request.reply(status=302, Location="/gate", Set_Cookie="pass=a/b=; Path=/; HttpOnly")

    assert fetch(origin.add("/gate", gate)) == b"[null]"
    assert origin.requests == ["/gate", "/gate", "/echo"]


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("noai", True),
        ("NoIndex, NoImageAI", True),
        ("inferq: noai", True),
        ("unavailable_after: 25 Jun 2030 15:00:00 PST, noai", True),
        ("otherbot: noindex, noai", False),
        ("noindex", False),
    ],
)
def test_robots_tags(tag, expected):
    assert opts_out([tag], "inferq/1 (ops@shop.example)") == expected


def test_pictures_marked_noai_are_skipped_on_request(origin):
    url = origin.add("/a", lambda r: r.reply(b"data", X_Robots_Tag="noai"))
    assert (fetch(url), fetch(url, fetch_skip_noai=True).code) == (b"data", "fetch_denied")


OK, LENGTH = b"HTTP/1.1 200 OK\r\n", b"Content-Length: 4\r\n"
QUIRKS = {
    "bare line feeds": b"HTTP/1.1 200 OK\nContent-Length: 4\n\ndata",
    "no reason or length": b"HTTP/1.0 200\r\n\r\ndata",
    "early hints": b"HTTP/1.1 103 Early Hints\r\nLink: </a>\r\n\r\n" + OK + LENGTH + b"\r\ndata",
    "folded header": OK + b"X-A: b\r\n c\r\n" + LENGTH + b"\r\ndata",
    "latin-1 header": OK + b"Content-Disposition: inline; filename=caf\xe9\r\n" + LENGTH + b"\r\ndata",
    "two types": OK + b"Content-Type: a/b\r\nContent-Type: c/d\r\n" + LENGTH + b"\r\ndata",
    "many headers": OK + b"Set-Cookie: a=b\r\n" * 300 + LENGTH + b"\r\ndata",
    "long header": OK + b"Content-Security-Policy: " + b"x" * 50_000 + b"\r\n" + LENGTH + b"\r\ndata",
    "whole range": b"HTTP/1.1 206 Partial\r\nContent-Range: bytes 0-3/4\r\n" + LENGTH + b"\r\ndata",
    "gzip unasked": OK + b"Content-Encoding: gzip\r\nConnection: close\r\n\r\n" + gzip.compress(b"data"),
    **{
        f"false {name}": OK + f"Content-Encoding: {name}\r\n".encode() + LENGTH + b"\r\ndata"
        for name in ("gzip", "br", "utf-8")
    },
    "odd redirect": b"HTTP/1.1 302 Found\r\nlocation:  \\caf\xe9 noir\r\nContent-Length: 0\r\n\r\n",
}


@pytest.mark.parametrize("answer", QUIRKS.values(), ids=QUIRKS)
def test_quirks_that_browsers_accept(origin, answer):
    def raw(request):
        request.close_connection = True
        request.wfile.write(answer)

    origin.add("/caf%E9%20noir", b"data")
    assert fetch(origin.add("/a", raw)) == b"data"


def test_a_part_of_a_file_is_no_file(origin):
    assert "206" in fetch(origin.add("/a", lambda r: r.reply(b"da", 206, Content_Range="bytes 0-1/4"))).message


def test_a_url_from_html_says_so(origin):
    assert "&amp; where & was meant" in fetch(origin.base + "/gone?a=1&amp;b=2").message
