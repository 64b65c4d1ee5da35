"""Compares results with what the light model must answer."""

import csv

from inferq import load_run
from tests.support.graphs import light_embedding
from tests.support.pictures import cosine, picture


def assert_right(jobs, seeds, seconds=60):
    for job, seed in zip(jobs, seeds, strict=True):
        assert cosine(job.result(seconds), light_embedding(picture(seed))) > 0.999


def assert_run_right(out, seeds):
    """The run holds the picture `seeds[row]` for each row that has one, and the others are listed as failed."""
    vectors, table = load_run(out)
    assert table["row"].to_pylist() == [row for row, seed in enumerate(seeds) if seed is not None]
    expected = {seed: light_embedding(picture(seed)) for seed in set(seeds) - {None}}
    for row, vector in zip(table["row"].to_pylist(), vectors, strict=True):
        assert cosine(vector, expected[seeds[row]]) > 0.999, row
    with (out / "failures.csv").open(newline="") as file:
        failures = list(csv.DictReader(file))
    assert [int(each["row"]) for each in failures] == [row for row, seed in enumerate(seeds) if seed is None]
    return failures
