import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from inferq import InferqError, JobFailed, ModelConfig, TensorConfig, tensors
from tests.support import graphs
from tests.support.processes import until
from tests.support.stacks import bucket_keys, redis_of

TYPES = {
    "bool": bool,
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "float16": "f2",
    "float": "f4",
    "double": "f8",
    "string": object,
}


def pair(seed, rows=1):
    a, b = np.random.default_rng(seed).random((2, rows, 16), np.float32)
    return {"a": a, "b": b}


@pytest.fixture(scope="module")
def added(stack, tmp_path_factory):
    from inferq import Client

    folder = tmp_path_factory.mktemp("graphs")
    ins, outs = (", ".join(f"{kind}[A,B] {side}_{kind}" for kind in TYPES) for side in ("in", "out"))
    copies = " ".join(f"out_{kind} = Identity(in_{kind})" for kind in TYPES)
    texts = {
        "echo": f"g ({ins}, float scalar) => ({outs}, float negated) {{ {copies} negated = Neg(scalar) }}",
        "lookup": "g (int64[N,1] index) => (float[N,1] value) { value = Gather(table, index) }",
        "large": "g (float[1,3,H,W] x) => (float[1,3,H,W] y) { y = Neg(x) }",
        "ranker": "g (float[N,4] x) => (float[N,4] logits) { logits = Identity(x) }",
    }
    labelled = TensorConfig(name="logits", datatype="FP32", dims=[4], labels=["cat", "dog", "émeu", "fox"])
    options = {"lookup": {"max_batch": 64}, "ranker": {"config": ModelConfig(outputs=[labelled], max_batch_size=8)}}
    with Client(stack.settings) as client:
        for name, text in texts.items():
            weights = {"table": np.arange(100, dtype="f4") * 2} if name == "lookup" else {}
            client.models.upload(
                name, graphs.save(folder / f"{name}.onnx", text, **weights), **options.get(name, {})
            ).result(60)


@pytest.mark.parametrize("shape", [(2, 3), (0, 3), (60, 700)], ids=["small", "empty", "through S3"])
def test_every_type_comes_back_as_it_went(either, added, shape):
    values = np.arange(2 * np.prod(shape)).reshape(shape[1], 2 * shape[0]).T[::2] % 100
    inputs = {f"in_{kind}": values.astype(dtype)[:, ::-1] for kind, dtype in TYPES.items()}
    inputs["in_string"] = np.char.add("猫 é ", values.astype(str))
    inputs["in_uint64"] += np.uint64(2**63)
    outputs = either.infer("echo", inputs | {"scalar": np.float32(2)}).result(60)
    for kind, dtype in TYPES.items():
        assert outputs[f"out_{kind}"].dtype == dtype
        np.testing.assert_array_equal(outputs[f"out_{kind}"], inputs[f"in_{kind}"])
    assert (outputs["negated"].shape, outputs["negated"].item()) == ((), -2)


@given(
    arrays.arrays(
        st.sampled_from([each for each in TYPES.values() if each is not object]),
        arrays.array_shapes(min_dims=0, min_side=0),
    )
)
def test_packing_keeps_any_array(array):
    back = tensors.unpack(tensors.pack(array.T))
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.T.shape, array.T.tobytes())


def test_many_jobs_are_batched_and_each_gets_its_own_rows(either):
    inputs = [pair(seed, rows=1 + seed % 3) for seed in range(600)]
    jobs = either.infer_many("add-sub", inputs)
    for job, each in zip(jobs, inputs, strict=True):
        outputs = job.result(60)
        np.testing.assert_array_equal(outputs["sum"], each["a"] + each["b"])
        np.testing.assert_array_equal(outputs["difference"], each["a"] - each["b"])
    assert max(job.status().batch_size for job in jobs) > 3


def test_a_model_that_is_not_declared_batchable_runs_each_job_alone(q, added):
    jobs = q.infer_many("large", [{"x": np.ones((1, 3, 2, 2), "f4")}] * 30)
    assert {job.wait(30).batch_size for job in jobs} == {1}


def test_only_the_guilty_job_of_a_batch_fails(q, added):
    q.infer("lookup", {"index": [[1]]}).result(30)
    jobs = q.infer_many("lookup", [{"index": [[5000 if n == 17 else n]]} for n in range(60)])
    with pytest.raises(JobFailed, match="out of data bounds") as caught:
        jobs.pop(17).result(30)
    assert caught.value.code == "model_failed"
    assert [job.result(30)["value"].item() for job in jobs] == [2 * n for n in range(60) if n != 17]


def test_alike_jobs_run_as_one_and_each_keeps_its_own_answer(q, added):
    q.infer("add-sub", pair(0)).result(30)
    inputs = [pair(seed, rows=1 + seed % 3) for seed in range(900)]
    jobs = q.infer_many("add-sub", inputs[:600]) + q.infer_many("add-sub", inputs[600:], outputs=["difference"])
    for index, (job, sent) in enumerate(zip(jobs, inputs, strict=True)):
        result = job.result(30)
        assert list(result) == ["sum", "difference"][index >= 600 :]
        np.testing.assert_array_equal(result["difference"], sent["a"] - sent["b"], strict=True)
    # Jobs that each took their own way would each have a time of their own.
    assert len({job.status().finished_at for job in jobs}) < len(jobs) / 2


def test_large_tensors_travel_through_s3_and_leave_with_their_record(q, added, stack):
    x = np.random.default_rng(0).random((1, 3, 1200, 1200), np.float32)
    job = q.infer("large", {"x": x})
    np.testing.assert_array_equal(job.result(60)["y"], -x)
    assert redis_of(stack).strlen(f"celery-task-meta-{job.id}") < 1000
    assert len(bucket_keys(stack, f"staging/{job.id}/")) == 2
    job.forget()
    until(lambda: not bucket_keys(stack, f"staging/{job.id}/"), every=0.2)


def test_outputs_can_be_chosen_and_ranked(q, added):
    assert list(q.infer("add-sub", pair(0), outputs=["difference"]).result(30)) == ["difference"]
    top = q.infer("ranker", {"x": [[0.1, 0.2, 0.9, 0.5], [3, 2, 1, 4]]}, top_k=2).result(30)
    np.testing.assert_allclose(top["logits_scores"], [[0.9, 0.5], [4, 3]])
    assert top["logits_indices"].tolist() == [[2, 3], [3, 0]]
    assert top["logits_labels"].tolist() == [["émeu", "fox"], ["fox", "cat"]]


@pytest.mark.parametrize(
    ("model", "inputs", "options", "words"),
    [
        ("add-sub", {"a": pair(0)["a"]}, {}, "expects the inputs a, b; given: a."),
        ("add-sub", pair(0) | {"c": [1]}, {}, "given: a, b, c."),
        ("add-sub", pair(0) | {"a": np.zeros((1, 16))}, {}, r"expects FP32 \[-1, 16\]; given: FP64 \[1, 16\]"),
        ("add-sub", pair(0) | {"a": np.zeros(16, "f4")}, {}, r"given: FP32 \[16\]"),
        ("add-sub", pair(0) | {"a": pair(0, 2)["a"]}, {}, "one batch size"),
        ("add-sub", pair(0, 257), {}, "at most 256"),
        ("add-sub", pair(0), {"outputs": ["product"]}, "has the outputs sum, difference; given: 'product'"),
        ("add-sub", pair(0), {"top_k": -1}, "top_k"),
        ("lookup", {"index": [[1.5]]}, {}, "expects INT64"),
        ("lookup", {"index": [[2**63]]}, {}, "expects INT64"),
        ("lookup", {"index": [[1], [1, 2]]}, {}, "expects INT64"),
        ("lookup", [[1]], {}, "dict of name to array"),
    ],
)
def test_wrong_inputs_are_refused_at_submit(q, added, model, inputs, options, words):
    with pytest.raises(InferqError, match=words) as caught:
        q.infer(model, inputs, **options)
    assert caught.value.code == "bad_input"


def test_a_request_past_the_limit_is_refused_without_being_copied(q, added):
    with pytest.raises(InferqError) as caught:
        q.infer("large", {"x": np.broadcast_to(np.float32(0), (1, 3, 100_000, 100_000))})
    assert caught.value.code == "too_large"


def test_the_command_reads_and_writes_numpy_files(cli, tmp_path):
    for name, array in pair(1).items():
        np.save(tmp_path / f"{name}.npy", array)
    cli("infer", "add-sub", "a=a.npy", "b=b.npy", "-o", "out.npz", cwd=tmp_path)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npz")["sum"], pair(1)["a"] + pair(1)["b"])
    np.savez(tmp_path / "both.npz", **pair(1))
    printed = json.loads(cli("infer", "add-sub", "both.npz", "--output", "sum", "--json", cwd=tmp_path).stdout)
    assert [(each["name"], len(each["data"])) for each in printed] == [("sum", 16)]
    np.save(tmp_path / "pickled.npy", np.array([{}]))
    assert "Pickled objects are not read" in cli("infer", "add-sub", "a=pickled.npy", cwd=tmp_path, status=1).stderr
    assert "expects the inputs a, b" in cli("infer", "add-sub", "a=a.npy", cwd=tmp_path, status=1).stderr
    cli("infer", "add-sub", "a.npy", cwd=tmp_path, status=2)


def test_jobs_that_go_as_a_group_get_their_own_answers_and_errors(q, tmp_path):
    text = "pick (int64[N,1] index) => (float[N,1,width] row) { row = Gather(table, index) }"
    # The wide model's answers are too large for records.
    for name, width in (("narrow-table", 3), ("wide-table", 5000)):
        table = np.arange(8 * width, dtype=np.float32).reshape(8, width)
        q.models.upload(name, graphs.save(tmp_path / f"{name}.onnx", text, table=table), max_batch=64).result(60)
        for indices in ([n % 8 for n in range(60)], [n % 8 for n in range(60)], [1, 2, 99, 3, 4, -99, 5]):
            for index, job in zip(indices, q.infer_many(name, [{"index": [[n]] * 2} for n in indices]), strict=True):
                if abs(index) == 99:
                    assert "out of data bounds" in job.wait(60).error.message
                else:
                    np.testing.assert_array_equal(job.result(60)["row"], [[table[index]]] * 2)
