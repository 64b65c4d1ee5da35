"""Bulk runs over a column of texts."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import inferq
from tests.support.texts import MOST_TOKENS, assert_embeds, sentence, tokenizer

pytestmark = pytest.mark.usefixtures("text_models")
TITLES = ['a "red", cat', "two\nlines", "007", "=1+1", "猫", "http://cat/dog", "../cat.jpg", "dog " * 99 + "a", "NA"]


def write(path, titles):
    rows = [{"sku": f"{index:03}", "title": title} for index, title in enumerate(titles)]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, ["sku", "title"], delimiter="," if path.suffix == ".csv" else "\t")
            writer.writeheader()
            writer.writerows(rows)
    return path


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".jsonl", ".parquet"])
def test_texts_stay_as_they_are(q, tmp_path, out, suffix):
    progress = q.bulk(write(tmp_path / f"rows{suffix}", TITLES), out, "words", text_column="title").wait(60)
    vectors, table = inferq.load_run(out)
    assert table["source"].to_pylist() == TITLES
    assert table["sku"].to_pylist() == [f"{index:03}" for index in range(len(TITLES))]
    assert_embeds(vectors, TITLES)
    assert progress.truncated == 1


def test_the_command_with_a_prompt_over_many_parts(cli, tmp_path, out):
    titles = [sentence(seed) for seed in range(3000)]
    options = (write(tmp_path / "rows.csv", titles), "--text-column", "title", "-m", "words", "-o", out)
    done = cli("embed", *options, "--prompt", "document")
    vectors, _ = inferq.load_run(out)
    assert_embeds(vectors[::37], titles[::37], "passage: ")
    cut = sum(
        len(tokenizer().encode(f"passage: {each} .").ids) == MOST_TOKENS
        and bool(tokenizer().encode(f"passage: {each}").overflowing)
        for each in titles
    )
    assert f"{cut:,}" in done.stdout + done.stderr
    assert json.loads((out / "run.json").read_text())["counts"]["truncated"] == cut
    assert "prompt" in cli("embed", *options, "--prompt", "query", status=None).stderr
    cli("runs", "report", out)
    assert titles[0][:20] in (out / "report.html").read_text()


def test_rows_without_a_usable_text_fail_alone(q, tmp_path, out):
    path = tmp_path / "rows.jsonl"
    rows = [
        {"title": "cat"},
        {"title": ""},
        {"title": None},
        {"other": 1},
        {"title": "a" * 1_000_001},
        {"title": "dog"},
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    q.bulk(path, out, "words", text_column="title").wait(60)
    assert_embeds(inferq.load_run(out)[0], ["cat", "dog"])
    with (out / "failures.csv").open(newline="") as file:
        failures = [(each["row"], each["code"]) for each in csv.DictReader(file)]
    assert failures == [("1", "bad_input"), ("2", "bad_input"), ("3", "bad_input"), ("4", "too_large")]


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ("words", {"text_column": "name"}, "sku, title"),
        ("words", {"column": "title"}, "--text-column"),
        ("words", {"text_column": "title", "column": "sku"}, "--column"),
        ("light", {"text_column": "title"}, "does not take text"),
        ("light", {"column": "title", "prompt": "query"}, "--text-column"),
        ("judge", {"text_column": "title"}, "cross-encoder"),
    ],
)
def test_refusals(q, tmp_path, out, model, options, words):
    with pytest.raises(inferq.InferqError, match=words):
        q.bulk(write(tmp_path / "rows.csv", ["cat"]), out, model, **options)
