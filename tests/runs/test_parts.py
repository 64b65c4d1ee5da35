import msgpack
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from inferq.errors import TooNew
from inferq.runs import sharding
from inferq.runs.input.rows import Chunk, InputRow
from inferq.runs.output import failures, parts, summary
from inferq.runs.output.parts import Checkpoint, Embedded, ShardInput, StagedRow
from inferq.runs.output.state import Effort, Failure, Finished, Marker, RunFile
from inferq.runs.sharding import Sharder
from inferq.specs import ModelSpec
from inferq_ops.cli import run_summary

RUN = RunFile.model_construct(first_part_rows=3, max_part_rows=7)
ONE = [Embedded((1,), bytes(4), 1)]
sizes = st.lists(
    st.sampled_from([0, 10, sharding.MAX_INPUT_BYTES // 2, sharding.MAX_INPUT_BYTES * 2]), min_size=1, max_size=150
)


def cut(sizes, chunk_rows, finished):
    whole = Chunk(
        [InputRow(f"{row}.jpg", size=size) for row, size in enumerate(sizes)], pa.table({"n": range(len(sizes))})
    )
    chunks = (whole.slice(start, start + chunk_rows) for start in range(0, len(sizes), chunk_rows))
    return list(iter(Sharder(chunks, RUN, finished).next, None))


def finished(shard):
    return Finished(
        shard.first, len(shard.entries), shard.digest, parts.digest([each.size for each in shard.entries]), ()
    )


@given(sizes, st.integers(1, 40))
def test_shards_hold_every_row_once_within_their_bounds(sizes, chunk_rows):
    shards = cut(sizes, chunk_rows, {})
    assert [n for shard in shards for n in shard.columns["n"].to_pylist()] == list(range(len(sizes)))
    assert [shard.digest for shard in shards] == [shard.digest for shard in cut(sizes, 1000, {})]
    for shard in shards:
        assert len(shard.entries) <= RUN.max_part_rows
        assert len(shard.entries) == 1 or sum(each.size for each in shard.entries) <= sharding.MAX_INPUT_BYTES


@given(sizes, st.randoms(use_true_random=False))
def test_finished_parts_keep_their_place_when_other_files_change_size(sizes, random):
    done = {shard.part: finished(shard) for shard in cut(sizes, 9, {}) if random.random() < 0.4}
    fixed = {row for each in done.values() for row in range(each.first, each.first + each.rows)}
    changed = [size if row in fixed else random.choice([0, sharding.MAX_INPUT_BYTES]) for row, size in enumerate(sizes)]
    shards = cut(changed, 9, done)
    assert all(shards[part].matches(each) for part, each in done.items())
    assert sum(len(shard.entries) for shard in shards) == len(sizes)
    assert max(len(shard.entries) for shard in shards) <= RUN.max_part_rows


def test_a_run_ends_in_small_parts():
    rows = [len(shard.entries) for shard in cut([10] * 600, 9, {})]
    assert (max(rows), rows[-4:]) == (RUN.max_part_rows, [1] * 4)


def test_sixteen_workers_finish_a_slow_run_together():
    run, ends = RunFile.model_construct(first_part_rows=36, max_part_rows=500), [0] * 16
    for shard in iter(Sharder(iter([Chunk([InputRow("a")] * 10_000)]), run, {}).next, None):
        ends[ends.index(min(ends))] += len(shard.entries)
    assert max(ends) < 1.05 * 10_000 / 16


def test_images_that_lie_in_memory_are_not_read_ahead():
    chunks = iter([Chunk([InputRow("a.tar#1.jpg", data=b"x", size=1)] * 3)] * 10)
    assert len(Sharder(chunks, RUN, {}).next().entries) == 3
    assert len(list(chunks)) == 9


def test_parts_are_bounded_in_bytes():
    spec = ModelSpec(name="sam", version=1, inputs=(), outputs=(), trial_seconds=0.01)
    assert sharding.part_rows(spec, (1, 256, 64, 64)) == (16, 16)
    assert sharding.part_rows(spec.but(trial_seconds=0.2), (384,)) == (10, 500)


def test_a_checkpoint_drops_old_failures_and_changed_files():
    shard = ShardInput(5, [StagedRow("a", 1), StagedRow("b", 2), StagedRow("c", 3)], None)
    saved = Checkpoint("first", {5: ONE, 6: ONE}, {7: Failure("c", 7, "timeout", "slow")}).encode(shard)
    assert Checkpoint.decode(saved, shard, "first").rows == {5, 6, 7}
    changed = ShardInput(5, [StagedRow("a", 1), StagedRow("b", 20), StagedRow("c", 3)], None)
    assert Checkpoint.decode(saved, changed, "second").rows == {5}


def test_a_checkpoint_drops_files_that_were_replaced_by_others_of_their_size():
    tasks, vectors = [StagedRow("a", 1), StagedRow("b", 1), StagedRow("url", 0)], dict.fromkeys(range(3), ONE)
    replaced = ShardInput.decode(ShardInput(0, tasks, None, ["x", "z", ""]).encode())
    for stamps, rows in ((["x", "y", ""], {0, 2}), ((), {2})):
        saved = Checkpoint("first", vectors).encode(ShardInput(0, tasks, None, stamps))
        assert Checkpoint.decode(saved, replaced, "second").rows == rows


def test_staged_input_of_the_first_release_is_read_and_a_later_one_is_named():
    task = ["a", 1, "", 0, 1, "", ""]
    assert ShardInput.decode(msgpack.packb([5, [task], b""])) == ShardInput(5, [StagedRow(*task)], None)
    for later in ([5, [task], b"", {"more": []}], [5, [task], b"", {}, {}], [5, [[*task, "more"]], b""], {"format": 2}):
        with pytest.raises(TooNew, match="Upgrade the workers"):
            ShardInput.decode(msgpack.packb(later))


def effort(**values):
    usual = {"worker": "w", "started": 0, "finished": 10, "cores": 2, "decode_threads": 2, "model_threads": 2}
    return Effort(**usual | {"rows": 100, "fetch": 0, "decode": 0, "model": 0} | values)


def test_the_limiting_stage_is_named():
    def stage(*efforts):
        found = run_summary.limit(summary.stages(efforts))
        return found and found.stage

    assert stage(effort(model=18, decode=1)) == "model"
    assert stage(effort(model=3, decode=14)) == "decode"
    assert stage(effort(model=3, decode=1, fetch=200)) == "fetch"
    assert stage(effort(model=18), effort(started=5000, finished=5010, model=18)) == "model"
    assert stage(effort(finished=1, model=2)) is None


def test_failures_are_grouped_by_cause_and_not_by_address():
    answers = [404, 404, 503, 404]
    failed = [
        Failure(
            f"https://h{row}.example/{row}.jpg?key=secret",
            row,
            "fetch_failed",
            f"https://h{row}.example/{row}.jpg?... answered {status}.",
        )
        for row, status in enumerate(answers)
    ]
    tally = summary.Tally()
    tally.add(Marker(part=0, first=0, rows=4, digest="", sizes="", failures=failed, effort=effort()))
    causes = tally.applied_to(RUN).causes
    assert [(cause.count, cause.message[-4:]) for cause in causes] == [(3, "404."), (1, "503.")]
    assert "secret" not in repr(causes)


@given(st.text())
def test_no_cell_starts_a_formula_or_a_new_line(text):
    cell = failures.inert(text)
    assert not cell.lstrip().startswith(("=", "+", "-", "@"))
    assert not {"\n", "\r", "\t"} & set(cell)
