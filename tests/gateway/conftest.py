import pytest

from inferq import Client, ModelConfig, TensorConfig
from inferq_ops.stack import LocalStack
from inferq_worker.host import assignments
from tests.gateway.serving import Gateway
from tests.support import graphs

MIXED = """mixed (float[N] x, string[N] text, bool[N] flag, float16[N] half)
    => (float[N] same, int64[N] whole, string[N] echo, bool[N] flipped, float16[N] half_again) {
    same = Identity(x)
    whole = Cast <to = 7> (x)
    echo = Identity(text)
    flipped = Not(flag)
    half_again = Identity(half) }"""


@pytest.fixture(scope="package")
def gateway(stack, tmp_path_factory):
    """In front of the shared stack, which gains the models `gw-mixed` and `gw-classes`."""
    folder = tmp_path_factory.mktemp("gateway")
    scores = graphs.save(folder / "classes.onnx", "classes (float[N,3] x) => (float[N,3] y) { y = Identity(x) }")
    labelled = TensorConfig(name="y", datatype="FP32", dims=[3], labels=["ant", "bee", "cat"])
    with Client(stack.settings) as q:
        uploads = [
            q.models.upload("gw-mixed", graphs.save(folder / "mixed.onnx", MIXED), max_batch=0),
            q.models.upload("gw-classes", scores, config=ModelConfig(outputs=[labelled], max_batch_size=8)),
        ]
        with Gateway(stack) as started:
            for job in uploads:
                job.result(120)
            yield started


@pytest.fixture
def http(gateway):
    return gateway.http


@pytest.fixture(scope="module")
def idle_stack(tmp_path_factory):
    """A stack of its own, with the basic models and no worker."""
    folder = tmp_path_factory.mktemp("idle")
    with LocalStack(home=folder / "home", workers=0, fetch_allow=["127.0.0.1"], grace_seconds=0) as stack:
        workers = stack.start_workers(assignments.plan(1, ["default"]))
        with Client(stack.settings) as q:
            graphs.add_basics(q, folder)
        workers.stop()
        yield stack
