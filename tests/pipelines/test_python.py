"""Python models in a worker."""

import json
import threading

import numpy as np
import pytest

from inferq import Client
from inferq_ops.stack import LocalStack
from inferq_worker.batching.watchdog import Watchdog
from tests.models.kit import DOUBLE, model, write
from tests.pipelines.kit import each, ensemble, failure, link, number, python, row

MOODY = """
def execute(self, requests):
    numbers = [value(r).item() for r in requests]
    for r in requests:
        value(r)[...] = -100
    if 13 in numbers:
        import helper
        helper.fail()
    if 14 in numbers:
        sys.exit(3)
    errors = {15: pb.TritonError("no luck"), 16: pb.TritonError("too odd", pb.TritonError.INVALID_ARG)}
    return [pb.InferenceResponse(error=errors[n]) if n in errors else answer([[n + 1]]) for n in numbers]
"""
SMALL_BATCHES = """
def execute(self, requests):
    if len(requests) > 2:
        raise MemoryError
    return [answer(value(r)) for r in requests]
"""
INTROSPECTIVE = """
def initialize(self, args):
    self.args, self.thread = args, threading.get_ident()
    self.note = pathlib.Path(args["model_repository"], "note.txt").read_text()
    assert pathlib.Path(args["model_repository"], args["model_version"]) == pathlib.Path(pb.get_model_dir())

def execute(self, requests):
    assert self.thread == threading.get_ident()
    seen = {"note": self.note, "text": repr(value(requests[0])[0]), **self.args}
    return [answer([json.dumps(seen)])]
"""
MEETING = """
def execute(self, requests):
    folder = pathlib.Path(value(requests[0])[0].decode())
    if folder.is_absolute():
        (folder / requests[0].request_id()).touch()
        while len(list(folder.iterdir())) < 2:
            time.sleep(0.01)
    return [answer([str(id(self))])]
"""
FAN_OUT = """
async def execute(self, requests):
    asked = [[ask(name, value(r)).async_exec() for name in ("double", "moody")] for r in requests]
    return [answer(sum(map(result, await asyncio.gather(*calls)))) for calls in asked]
"""
THREADED = """
def execute(self, requests):
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda r: answer(result(ask("double", value(r), model_version=1).exec())), requests))
"""
WAIT = "dynamic_batching { max_queue_delay_microseconds: 300000 }"
TEXT = {"kinds": ("STRING", "STRING"), "batch": 0}


def calls(name, other):
    return each(name, f"result(ask('{other}', x - 1).exec()) if x.item() > 0 else x", batch=1)


@pytest.fixture(scope="module", autouse=True)
def models(add):
    settings = 'parameters { key: "tone" value { string_value: "dry" } }'
    add(
        "all",
        python("moody", MOODY, WAIT)
        | {"moody/1/helper.py": "def fail():\n    raise ValueError('unlucky')\n"}
        | python("small-batches", SMALL_BATCHES, WAIT)
        | each("batch-size", "[[len(requests)]]", WAIT)
        | python("introspective", INTROSPECTIVE, settings, version=3, **TEXT)
        | {"introspective/note.txt": "beside the config"}
        | python("meeting", MEETING, "instance_group { count: 2 kind: KIND_CPU }", **TEXT)
        | {"double/1/model.onnx": model(DOUBLE.replace("4", "1"))}
        | python("fan-out", FAN_OUT)
        | python("threaded", THREADED)
        | each("lost", "result(ask('nowhere', x).exec())")
        | calls("ping", "pong")
        | calls("pong", "ping")
        | calls("inner", "outer")
        | ensemble("outer", link("inner"), batch=1),
    )


def test_requests_share_one_execute(client):
    jobs = client.infer_many("batch-size", [row(index) for index in range(8)])
    assert max(map(number, jobs)) > 1


def test_a_failure_stays_with_its_job_and_a_retry_gets_untouched_inputs(client):
    jobs = dict(zip(range(10, 18), client.infer_many("moody", [row(n) for n in range(10, 18)]), strict=True))
    message = failure(jobs.pop(13))
    assert "helper.py, line 2" in message and "model.py, line 27" in message and "ValueError: unlucky" in message
    assert "SystemExit" in failure(jobs.pop(14))
    assert "no luck" in failure(jobs.pop(15))
    assert "too odd" in failure(jobs.pop(16), "bad_input")
    assert {n: number(job) for n, job in jobs.items()} == {10: 11, 11: 12, 12: 13, 17: 18}


def test_a_batch_that_is_too_large_is_run_in_halves(client):
    assert list(map(number, client.infer_many("small-batches", [row(n) for n in range(8)]))) == list(range(8))


def test_initialize_gets_what_triton_gives(client):
    seen = json.loads(client.infer("introspective", {"x": ["é"]}).result(60)["y"][0])
    config = json.loads(seen["model_config"])
    assert (config["name"], config["max_batch_size"]) == ("introspective", 0)
    assert (config["input"][0]["data_type"], config["input"][0]["dims"]) == ("TYPE_STRING", [1])
    assert config["parameters"] == {"tone": {"string_value": "dry"}}
    assert (seen["model_name"], seen["model_version"], seen["model_instance_device_id"]) == ("introspective", "3", "0")
    assert seen["model_instance_kind"] in ("CPU", "GPU")
    assert (seen["note"], seen["text"]) == ("beside the config", repr("é".encode()))


def test_instances_run_side_by_side(client, tmp_path):
    jobs = client.infer_many("meeting", [{"x": [str(tmp_path)]}] * 2)
    assert len({job.result(60)["y"][0] for job in jobs}) == 2


def test_calls_to_other_models(client):
    assert list(map(number, client.infer_many("fan-out", [row(n) for n in range(5)]))) == [1, 4, 7, 10, 13]
    assert list(map(number, client.infer_many("threaded", [row(n) for n in range(5)]))) == [0, 2, 4, 6, 8]
    assert "There is no model nowhere" in failure(client.infer("lost", row(1)))


def test_a_cycle_is_an_error_wherever_jobs_enter_it(client):
    assert number(client.infer("ping", row(1))) == 0
    jobs = [client.infer(name, row(5)) for _ in range(10) for name in ("ping", "pong", "outer")]
    assert all("in a cycle" in failure(job) for job in jobs)
    assert number(client.infer("pong", row(1))) == 0


def test_equal_file_names_do_not_collide(client, add):
    def version(name, number, amount):
        code = """
        def execute(self, requests):
            sys.path.insert(0, os.path.join(os.path.dirname(__file__), "lib"))
            import helper, tools.deep, vendored, common
            from tools import deep
            from . import helper as same
            assert same is helper and deep is tools.deep
            return [answer([[helper.N + deep.N + vendored.N + common.N]]) for _ in requests]
        """
        files = {"helper.py": f"N = {amount}", "tools/deep.py": "from helper import N", "numpy/data.txt": ""}
        files["lib/vendored.py"] = files["helper.py"]
        own = {f"{name}/{number}/{file}": text for file, text in files.items()}
        return python(name, code, "version_policy { all {} }", number) | own | {f"{name}/common.py": "N = 100"}

    add("twins", version("twin", 1, 1) | version("twin", 2, 2) | version("other-twin", 1, 3))
    assert [number(client.infer(ref, row(0))) for ref in ("twin:1", "twin:2", "other-twin") * 2] == [103, 106, 109] * 2


def test_a_download_uploads_again(client, tmp_path):
    client.models.upload("copy", client.models.download("introspective", tmp_path)).result(60)
    assert client.models.get("copy").fingerprint == client.models.get("introspective").fingerprint
    assert "beside the config" in client.infer("copy", {"x": [""]}).result(60)["y"][0]


def test_a_short_memory_budget_and_a_worker_that_forbids_python(tmp_path):
    marks = tmp_path / "marks"
    marks.mkdir()
    marking = f"""
    pathlib.Path({str(marks)!r}, "imported").touch()

    def execute(self, requests):
        return [answer(result(ask("chain", value(r)).exec())) for r in requests]

    def finalize(self):
        pathlib.Path({str(marks)!r}, "finalized").touch()
    """
    files = python("marking", marking) | each("a", "x + 1") | each("b", "x * 2")
    source = write(tmp_path / "source", files | ensemble("chain", link("a", target="t"), link("b", "t")))

    def take_marks():
        return {path.unlink() or path.name for path in list(marks.iterdir())}

    options = {"home": tmp_path / "home", "grace_seconds": 1}
    with LocalStack(allow_python_models=True, model_memory_bytes=1, **options) as stack, Client(stack.settings) as q:
        q.models.upload("marking", source).result(60)
        take_marks()
        jobs = [q.infer(name, row(3)) for _ in range(5) for name in ("a", "chain", "b", "marking")]
        assert list(map(number, jobs)) == [4, 8, 6, 8] * 5
    assert take_marks() == {"imported", "finalized"}

    with LocalStack(**options) as stack, Client(stack.settings) as q:
        jobs = q.infer("marking", row(3)), q.infer("chain", row(3)), q.models.upload("again", source / "marking")
        assert all("INFERQ_ALLOW_PYTHON_MODELS" in failure(job, "forbidden") for job in jobs)
    assert not take_marks()


def test_a_hung_call_is_blamed_on_its_callers_whole_batch():
    watch, found = Watchdog(), []

    def call():
        with watch.running(["first"]):
            found.extend(watch.overdue(-1))

    with watch.running(["first", "second"]):
        thread = threading.Thread(target=call)
        thread.start()
        thread.join()
    assert found == [["first", "second"]]


def test_outputs_take_the_declared_type(client):
    assert client.infer("batch-size", row(0)).result(60)["y"].dtype == np.float32
