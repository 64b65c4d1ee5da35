"""A Sentinel failover, and a host that is cut off."""

import contextlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from inferq import Client, InferqError, Settings
from tests.support import graphs
from tests.support.checks import assert_right
from tests.support.origin import Origin
from tests.support.processes import Command, until
from tests.support.servers import PASSWORD, Servers

pytestmark = pytest.mark.slow


def client_of(variables):
    return Client(Settings().joining(variables))


def test_accepted_jobs_survive_a_sentinel_failover(stack, origin, tmp_path):
    with Servers(tmp_path) as servers:
        master = servers.redis()
        replicas = [servers.redis(f"replicaof 127.0.0.1 {master.port}") for _ in range(2)]
        watching = [f"monitor mymaster 127.0.0.1 {master.port} 2", f"auth-pass mymaster {PASSWORD}"]
        watching += ["down-after-milliseconds mymaster 1500", "failover-timeout mymaster 3000"]
        until(lambda: redis.Redis.from_url(servers.redis_url(master)).info()["connected_slaves"] == 2)
        sentinels = [servers.redis(*(f"sentinel {line}" for line in watching), sentinel=True) for _ in range(3)]
        until(
            lambda: all(
                redis.Redis(port=s.port).sentinel_master("mymaster")["num-other-sentinels"] == 2 for s in sentinels
            )
        )
        url = ";".join(f"sentinel://:{PASSWORD}@127.0.0.1:{each.port}/0" for each in sentinels)
        variables = stack.variables | {"INFERQ_REDIS_URL": url}
        cli = Command(INFERQ_HOME=tmp_path, INFERQ_FETCH_ALLOW="127.0.0.1", INFERQ_LEASE_SECONDS=4, **variables)
        servers.callback(cli.close)
        cli.start("worker")
        q, accepted = servers.enter_context(client_of(variables)), {}
        until(q.workers, 60)
        origin.open.clear()
        held = q.embed(origin.url(0), "light")
        with ThreadPoolExecutor(1) as thread:
            waiting = thread.submit(assert_right, [held], [0], 120)
            for seed in range(1, 200):
                if seed == 100:
                    master.kill()
                    origin.open.set()
                try:
                    accepted[seed] = q.embed(origin.url(seed), "light", reuse=False)
                except InferqError as error:
                    assert error.code == "unavailable"
            waiting.result()
        assert len(accepted) > 180
        assert_right(accepted.values(), accepted)

        (last,) = [each for each in replicas if redis.Redis.from_url(servers.redis_url(each)).role()[0] != b"master"]
        last.kill()
        with pytest.raises(InferqError, match="no replica confirmed"):
            q.embed(origin.url(1), "light")


@contextlib.contextmanager
def two_hosts():
    """Two network namespaces on a bridge. Answers the bridge's address and their names."""

    def ip(line, check=True):
        return subprocess.run(["ip", *line.split()], check=check, capture_output=True)

    tag, net = f"iq{os.getpid()}", f"198.18.{os.getpid() % 256}"
    if os.geteuid() or not shutil.which("ip") or ip(f"link add {tag} type bridge", check=False).returncode:
        pytest.skip("needs root and iproute2, to make network namespaces")
    hosts = [f"{tag}a", f"{tag}b"]
    try:
        ip(f"address add {net}.1/24 dev {tag}")
        ip(f"link set {tag} up")
        for number, host in enumerate(hosts, 2):
            ip(f"netns add {host}")
            ip(f"link add {host} master {tag} up type veth peer name wire netns {host}")
            ip(f"-n {host} address add {net}.{number}/24 dev wire")
            ip(f"-n {host} link set wire up")
        yield f"{net}.1", hosts, ip
    finally:
        for host in hosts:
            ip(f"link delete {host}", check=False)
            ip(f"netns delete {host}", check=False)
        ip(f"link delete {tag}")


def test_a_host_that_is_cut_off_loses_nothing_and_comes_back(tmp_path):
    with two_hosts() as (address, hosts, ip), Servers(tmp_path, address) as servers, Origin(address) as origin:
        variables = servers.minio() | {"INFERQ_REDIS_URL": servers.redis_url(servers.redis())}
        cli = Command(INFERQ_FETCH_ALLOW=address, INFERQ_LEASE_SECONDS=4, **variables)
        servers.callback(cli.close)
        cut, kept = (
            cli.start(
                "worker",
                "--workers",
                1,
                prefix=["ip", "netns", "exec", host],
                env={"INFERQ_HOME": str(tmp_path / host)},
            )
            for host in hosts
        )
        q = servers.enter_context(client_of(variables))
        until(lambda: len(q.workers()) == 2, 60)
        until(lambda: (tmp_path / "minio/inferq").is_dir())
        graphs.add_basics(q, tmp_path)
        origin.delay = 0.2
        jobs = q.embed_many(map(origin.url, range(1500)), "light")
        until(lambda: all(worker.holding for worker in q.workers()))
        ip(f"link set {hosts[0]} nomaster")
        assert_right(jobs, range(1500))
        statuses = [job.status() for job in jobs]
        assert any(status.attempts == 2 and f"-{kept.pid}-" in status.worker for status in statuses)

        ip(f"link set {hosts[0]} master {hosts[0][:-1]}")
        kept.terminate()
        kept.wait(30)
        again = q.embed(origin.url(1), "light").wait(60)
        assert (again.state, f"-{cut.pid}-" in again.worker) == ("succeeded", True)
        assert [q.job(job.id).status() for job in jobs[::10]] == statuses[::10]
