"""The dashboard, the alerts and the manual's queries, on a real Prometheus."""

import json
import re
import shutil
from pathlib import Path

import httpx
import pytest

from inferq import Client
from inferq_ops.stack import programs
from inferq_ops.stack.services import free_port
from tests.gateway.serving import TOKEN, Gateway
from tests.support.pictures import picture
from tests.support.processes import until
from tests.support.servers import Servers, answers
from tests.support.stacks import redis_of

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]


@pytest.fixture
def prometheus(stack, tmp_path):
    """Answers a function that calls its API. It has the project's own files, and scrapes every second."""
    folder, port = shutil.copytree(ROOT / "ops/monitoring", tmp_path / "monitoring"), free_port()
    with Gateway(stack, app_tokens=("shop:secret",)) as gateway, Servers(tmp_path) as servers:
        config = folder / "prometheus.yml"
        config.write_text(config.read_text().replace("127.0.0.1:8000", gateway.address).replace("15s", "1s"))
        (folder / "inferq-token").write_text(TOKEN)
        options = f"--config.file={config}", f"--web.listen-address=127.0.0.1:{port}"
        servers.start(programs.installed("prometheus", "prometheus"), *options, port=port)
        until(lambda: answers(f"http://127.0.0.1:{port}/-/ready"))

        def call(route, **parameters):
            reply = httpx.get(f"http://127.0.0.1:{port}/api/v1/{route}", params=parameters, trust_env=False).json()
            assert reply["status"] == "success", reply
            return reply["data"]

        yield call


def test_every_query_gives_figures_and_one_hang_raises_the_alert(prometheus, stack):
    panels = json.loads((ROOT / "ops/monitoring/dashboard.json").read_text())["panels"]
    queries = {each["expr"].replace("$__rate_interval", "20s") for panel in panels for each in panel["targets"]}
    manual = (ROOT / "docs/metrics.md").read_text().partition("## Queries")[2]
    queries |= {*re.findall(r"\| `([^`]+)`", manual), *re.findall(r"query: (.*)", manual)}
    assert len(queries) > 20

    def has_figures(query):
        return any(each["value"][1] != "NaN" for each in prometheus("query", query=query)["result"])

    with Client(stack.settings, app="shop") as q:

        def work_and_ask():
            q.embed(picture(1), "light", reuse=False).wait(30), q.embed(b"junk", "light").wait(30)
            queries.difference_update(list(filter(has_figures, queries)))
            return not queries

        until(work_and_ask, 60, every=0.5)

    def firing():
        return {each["labels"]["alertname"] for each in prometheus("alerts")["alerts"] if each["state"] == "firing"}

    assert not firing()
    redis_of(stack).incr("inferq:hangs")
    assert until(firing) == {"InferqWorkerHung"}
    assert {rule["health"] for group in prometheus("rules")["groups"] for rule in group["rules"]} == {"ok"}
