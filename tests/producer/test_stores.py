"""The storage contract on each store, and whole jobs on Valkey, TLS and credentials from a profile."""

import asyncio
import io
import json
import subprocess
import urllib.request

import pytest

from inferq import Client, InferqError, Settings
from inferq.storage.failures import Superseded
from inferq.storage.fast import FastStorage
from inferq.storage.s3 import ABSENT, Storage
from inferq_ops.stack import programs
from inferq_ops.stack.services import free_port
from tests.support import graphs
from tests.support.pictures import cosine, picture
from tests.support.processes import Command, until
from tests.support.servers import PASSWORD, Servers


def seaweedfs(servers):
    keys = [{"accessKey": "inferq", "secretKey": PASSWORD}]
    (servers.folder / "s3.json").write_text(
        json.dumps({"identities": [{"name": "a", "credentials": keys, "actions": ["Admin"]}]})
    )
    ports = {
        f"{role}.port{kind}": free_port() for role in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    options = [f"-{name}={port}" for name, port in ports.items()]
    options += [
        "-s3",
        "-s3.config=s3.json",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-dir=.",
        "-master.volumeSizeLimitMB=64",
    ]
    options += ["-master.telemetry=false", "-s3.port.iceberg=0", "-volume.max=50"]
    servers.start(programs.installed("weed", "seaweedfs"), "server", *options, port=ports["s3.port"])
    return servers.s3_variables(ports["s3.port"])


@pytest.fixture(scope="module", params=["MinIO", pytest.param("SeaweedFS", marks=pytest.mark.slow)])
def store(request, tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("store")) as servers:
        variables = servers.minio() if request.param == "MinIO" else seaweedfs(servers)
        asyncio.run(Storage(Settings().joining(variables), 60).ensure_bucket())
        yield variables


@pytest.mark.parametrize("kind", [Storage, FastStorage])
def test_the_storage_contract(store, kind, tmp_path):
    async def main():
        storage, folder = kind(Settings().joining(store), 30), f"s3://inferq/{kind.__name__}/"
        uri = folder + "a %2F+é?.npy"
        assert (await storage.get(uri), await storage.head(uri)) == (None, None)
        await storage.put(uri, b"first", stamp=7, expect=ABSENT)
        first = await storage.head(uri)
        assert (first.size, first.stamp) == (5, 7)
        await storage.put(uri, b"second", expect=first.etag)
        for stale in (ABSENT, first.etag):
            with pytest.raises(Superseded):
                await storage.put(uri, b"stale", expect=stale)
        assert await storage.get(uri) == urllib.request.urlopen(await storage.link(uri)).read() == b"second"

        (tmp_path / "large").write_bytes(data := bytes(range(256)) * 300_000)
        await storage.upload(folder + "in/large", tmp_path / "large")
        await storage.copy(folder + "in/large", folder + "in/copy")
        await storage.download(folder + "in/copy", file := io.BytesIO())
        assert file.getvalue() == data
        assert sorted(await storage.children(folder)) == ["a %2F+é?.npy", "in"]
        await storage.delete_folder(folder + "in/")
        assert [each.uri async for each in storage.objects(folder)] == [uri]
        await storage.delete(uri)
        await storage.delete(uri)

        with pytest.raises(InferqError) as caught:
            await kind(Settings().joining(store | {"AWS_SECRET_ACCESS_KEY": "wrong"}), 30).put(uri, b"")
        assert caught.value.code == "forbidden"

    asyncio.run(main())


def test_jobs_run_on_valkey_over_tls_with_credentials_from_a_profile(store, tmp_path, monkeypatch):
    subject = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost,IP:127.0.0.1"]
    openssl = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-keyout", "key", "-out", "cert", *subject]
    subprocess.run(openssl, cwd=tmp_path, check=True, capture_output=True)
    (tmp_path / "credentials").write_text(f"[team]\naws_access_key_id = inferq\naws_secret_access_key = {PASSWORD}\n")
    with Servers(tmp_path) as servers:
        port = free_port()
        tls = [
            "port 0",
            f"tls-port {port}",
            f"tls-cert-file {tmp_path}/cert",
            f"tls-key-file {tmp_path}/key",
            "tls-auth-clients no",
        ]
        url = servers.redis_url(
            servers.redis(*tls, port=port, program=programs.installed("valkey-server", "valkey-server"))
        )
        url = url.replace("redis://", "rediss://")
        variables = {
            "INFERQ_REDIS_URL": f"{url}?ssl_ca_certs={tmp_path}/cert",
            "INFERQ_S3_ENDPOINT": store["INFERQ_S3_ENDPOINT"],
            "AWS_SHARED_CREDENTIALS_FILE": str(tmp_path / "credentials"),
            "AWS_PROFILE": "team",
        }
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        cli = Command(INFERQ_HOME=tmp_path, **variables)
        servers.callback(cli.close)
        cli.start("worker")
        with Client() as q:
            until(q.workers, 60)
            graphs.add_basics(q, tmp_path)
            for seed in (1, 2):
                q.embed(picture(seed), "light", key="k").result(30)
            assert cosine(q.embeddings.get("light", "k"), graphs.light_embedding(picture(2))) > 0.999
        with Client(redis_url=url) as untrusting, pytest.raises(InferqError, match="certificate"):
            untrusting.jobs()
