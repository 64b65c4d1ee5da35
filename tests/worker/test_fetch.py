import asyncio
import gzip
import ipaddress
import itertools
import socket
import time

import pytest
from aiohttp.abc import AbstractResolver
from hypothesis import given
from hypothesis import strategies as st

from inferq import InferqError, Settings
from inferq.display import redact
from inferq.policy import Policy, file_rule, is_public
from inferq_worker.fetching.fetcher import Fetcher
from tests.support.graphs import light_embedding
from tests.support.origin import Origin
from tests.support.pictures import cosine, picture
from tests.support.stacks import s3_of


class Names(AbstractResolver):
    """Gives every name the same loopback address."""

    async def resolve(self, host, port=0, family=socket.AF_INET):
        return [{"hostname": host, "host": "127.0.0.1", "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}]

    async def close(self):
        pass


def fetch(*locations, allow=("127.0.0.1",), **settings):
    """The bytes, or the error, for each location."""

    async def main():
        fetcher = Fetcher(Settings(fetch_allow=allow, **settings), None, resolver=Names())
        try:
            return await asyncio.gather(*map(fetcher.read, locations), return_exceptions=True)
        finally:
            await fetcher.close()

    found = asyncio.run(main())
    return found if locations[1:] else found[0]


def trickle(request):
    request.reply(Content_Length=None, Connection="close")
    while True:
        request.wfile.write(b"x")
        time.sleep(0.05)


def test_each_bad_source_fails_alone_with_its_cause(q, origin):
    cases = {
        origin.base + "/gone": ("fetch_failed", "404"),
        origin.silent(): ("timeout", "had not answered after 4 s"),
        origin.add("/trickle", trickle): ("timeout", "had sent only"),
        origin.add("/loop", lambda r: r.reply(status=302, Location="/loop")): ("fetch_failed", "more than 10 times"),
        origin.add("/page.jpg", b"<!doctype html><html>Sign in</html>"): ("bad_image", "HTML page"),
        origin.add("/huge", lambda r: r.reply(Content_Length=10**9)): ("too_large", "100 MB"),
        origin.add("/half.png", picture(1)[:2000]): ("bad_image", "PNG"),
        "http://127.0.0.2:9/a.png": ("fetch_denied", "INFERQ_FETCH_ALLOW"),
        "file:///etc/hostname": ("fetch_denied", "may not read that path"),
        "s3://inferq/models/light/1/model.onnx": ("fetch_denied", "may not read that bucket"),
        "ftp://127.0.0.1/a.png": ("bad_input", "not a valid"),
    }
    *failing, good = q.embed_many(
        [*(f"{url}?token=hunter2" if "http" in url else url for url in cases), origin.url(1)], "light"
    )
    assert cosine(good.result(3.5), light_embedding(picture(1))) > 0.999
    for job, (code, words) in zip(failing, cases.values(), strict=True):
        status = job.wait(30)
        assert (status.state, status.error.code) == ("failed", code)
        assert words in status.error.message
        assert "hunter2" not in repr(status)
    assert q.embed(origin.url(2), "light").wait(30).state == "succeeded"
    assert "hunter2" not in (q.settings.home / "logs" / "worker.log").read_text()


@pytest.mark.parametrize(
    "target",
    [
        "/a%2Fb/c%20d.png?X-Sig=a%2Bb%3D&q=%7e+~",
        "/a/../b//c.png?x=[1]|{2}&x=;",
        "/100%.png?",
        "/a.png?redirect=http://x/?y",
    ],
)
def test_a_url_is_sent_as_given_also_after_a_redirect(origin, target):
    origin.add(target.partition("?")[0], b"data")
    moved = origin.add("/moved", lambda r: r.reply(status=307, Location=origin.base + target))
    assert fetch(origin.base + target) == fetch(moved) == b"data"
    assert [path.rstrip("?") for path in origin.requests] == [target.rstrip("?"), "/moved", target.rstrip("?")]


def test_what_http_cannot_carry_is_escaped(origin):
    origin.add("/caf%C3%A9%20au%20lait.png", b"data")
    assert fetch(origin.base + "/café au lait.png#top") == b"data"


def test_a_password_in_the_url_is_sent_and_not_passed_on(origin):
    with Origin() as other:
        seen = []
        final = other.add("/b", lambda r: (seen.append(r.headers["Authorization"]), r.reply(b"data")))
        first = origin.add(
            "/a", lambda r: (seen.append(r.headers["Authorization"]), r.reply(status=302, Location=final))
        )
        assert fetch(first.replace("//", "//me:pw@")) == b"data"
    assert seen == ["Basic bWU6cHc=", None]


@pytest.mark.parametrize(
    "host", ["127.0.0.1", "localhost", "public.example", "2130706433", "127.1", "[::ffff:127.0.0.1]"]
)
def test_no_spelling_reaches_loopback_by_default(origin, host):
    assert fetch(f"http://{host}:{origin.server_port}/pictures/1.png", allow=()).code == "fetch_denied"
    assert origin.requests == []


def test_every_redirect_is_checked(origin):
    with Origin() as private:
        moved = origin.add("/a", lambda r: r.reply(status=302, Location=private.url(1)))
        to_file = origin.add("/b", lambda r: r.reply(status=302, Location="file:///etc/hostname"))
        errors = fetch(moved, to_file, allow=[f"127.0.0.1:{origin.server_port}"])
        assert [error.code for error in errors] == ["fetch_denied"] * 2
        assert private.requests == []


def test_a_host_allowed_by_name_is_reached_and_its_neighbours_are_not(origin):
    urls = [f"http://{host}:{origin.server_port}/pictures/1.png" for host in ("img.corp", "a.cdn.corp", "xcdn.corp")]
    first, second, third = fetch(*urls, allow=["img.corp", "*.cdn.corp"])
    assert (first, second, third.code) == (picture(1), picture(1), "fetch_denied")


@given(
    st.sampled_from(
        [
            "0.0.0.0/8",
            "10.0.0.0/8",
            "100.64.0.0/10",
            "127.0.0.0/8",
            "169.254.0.0/16",
            "172.16.0.0/12",
            "192.168.0.0/16",
            "224.0.0.0/3",
        ]
    ).flatmap(lambda net: st.ip_addresses(network=net))
)
def test_private_addresses_are_denied_in_every_wrapping(address):
    sixtofour = ipaddress.IPv6Address((0x2002 << 112) | (int(address) << 80))
    for text in (address, f"::ffff:{address}", f"64:ff9b::{address}", f"::{address}", sixtofour):
        assert not Policy([]).allows_address(str(text), 80)


def test_public_addresses_are_allowed():
    assert all(
        is_public(ipaddress.ip_address(each)) for each in ("93.184.216.34", "2606:2800::1", "64:ff9b::5db8:d822")
    )
    assert not any(
        is_public(ipaddress.ip_address(each)) for each in ("::1", "fe80::1", "fd00::1", "fec0::1", "ff02::1")
    )


def test_files_are_read_only_inside_an_allowed_folder(tmp_path):
    for name in ("open/a b.png", "open-too/b.png", "secret.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"data")
    (tmp_path / "open/link.png").symlink_to(tmp_path / "secret.png")
    names = ["open/a%20b.png", "open-too/b.png", "open/../secret.png", "open/%2e%2e/secret.png", "open/link.png"]
    first, *rest = fetch(*(f"{tmp_path.as_uri()}/{name}" for name in names), allow=[file_rule(tmp_path / "open")])
    assert (first, {error.code for error in rest}) == (b"data", {"fetch_denied"})


def test_s3_rules_end_at_a_folder():
    policy = Policy(["s3://photos/public"])
    assert policy.allows_s3("s3://photos/public/a.png")
    assert not any(map(policy.allows_s3, ["s3://photos/public2/a", "s3://photos/public/../a", "s3://photos2/public/a"]))


def test_objects_with_any_key_are_read_from_an_allowed_bucket(stack):
    from inferq.storage.fast import FastStorage
    from inferq.storage.source_stores import SourceStores

    keys = {"in/a b+c%20?.png": b"small", "in/large": bytes(3 << 20), "in/tab\t.png": b"odd"}
    s3_of(stack).create_bucket(Bucket="photos")
    for key, data in keys.items():
        s3_of(stack).put_object(Bucket="photos", Key=key, Body=data)

    async def main():
        settings = stack.settings.model_copy(update={"fetch_allow": ("s3://photos/in",)})
        fetcher = Fetcher(settings, SourceStores(FastStorage(settings, 1)))
        return await asyncio.gather(
            *(fetcher.read(f"s3://photos/{key}") for key in [*keys, "in/none"]), return_exceptions=True
        )

    *found, missing = asyncio.run(main())
    assert (found, missing.code) == (list(keys.values()), "fetch_failed")


@pytest.mark.parametrize("rule", ["", "a b", "http://host/path", "file://relative", "s3://", "10.0.0.0/33"])
def test_a_rule_that_means_nothing_is_refused(rule):
    with pytest.raises(InferqError, match="is not a host"):
        Policy([rule])


def test_the_size_limit_counts_bytes_as_they_are_unpacked(origin):
    bomb = origin.add("/bomb", lambda r: r.reply(gzip.compress(bytes(5_000_000)), Content_Encoding="gzip"))
    assert fetch(bomb, max_image_bytes=1_000_000).code == "too_large"


def test_connections_are_reused_and_capped_for_each_host(origin):
    origin.delay = 0.01
    assert fetch(*map(origin.url, range(120)), host_connections=6) == list(map(picture, range(120)))
    assert 1 < origin.most_at_once <= len(origin.connections) <= 6


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_fault_that_may_pass_is_tried_again_later_but_only_so_often(origin, status):
    times, tries = [], itertools.count()
    flaky = origin.add("/flaky", lambda r: r.reply(b"data", 200 if next(tries) == 2 else status))
    broken = origin.add("/broken", lambda r: (times.append(time.monotonic()), r.reply(status=status)))
    data, error = fetch(flaky, broken)
    assert (data, error.code, len(times)) == (b"data", "fetch_failed", 3)
    assert str(status) in error.message
    assert times[1] - times[0] > 0.15
    assert times[2] - times[1] > 0.5


def test_a_404_is_not_tried_again(origin):
    assert fetch(origin.base + "/gone").code == "fetch_failed"
    assert len(origin.requests) == 1


def test_retry_after_is_honoured_within_the_time_limit(origin):
    times = []
    polite = origin.add(
        "/a", lambda r: (times.append(time.monotonic()), r.reply(b"x", 200 if times[1:] else 503, Retry_After=1))
    )
    assert fetch(polite) == b"x"
    assert times[1] - times[0] > 0.95
    assert "no time to wait" in fetch(origin.add("/b", lambda r: r.reply(status=429, Retry_After=3600))).message


def test_a_download_that_breaks_off_starts_afresh(origin):
    tries = itertools.count()

    def answer(request):
        request.close_connection = True
        request.reply(b"whole file" if next(tries) else b"whol", Content_Length=10)

    assert fetch(origin.add("/a", answer)) == b"whole file"


@given(st.text("ab/@:%", min_size=1).map("s3cret{}".format))
def test_redaction_drops_secrets(secret):
    assert (
        redact(f"https://host/a.png?sig={secret}") == redact(f"https://host/a.png#{secret}") == "https://host/a.png?..."
    )
    assert redact(f"https://me:{secret.replace('/', '')}@host/a.png") == "https://host/a.png"
