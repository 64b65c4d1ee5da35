"""Reads sources as a run does, with no stack."""

from inferq.runs.input.rows import join
from inferq.runs.input.sources import Sources
from inferq.runs.options import Options
from inferq.settings import Settings


def sources(*names, column=None, key=None, encoding=None, out="/nowhere", read_local=True, **settings):
    options = Options(column=column, key=key, encoding=encoding)
    return Sources(list(map(str, names)), options, str(out), Settings(**settings), None, read_local)


def entries(*names, **options):
    return [entry for chunk in sources(*names, **options).chunks() for entry in chunk.entries]


def table(*names, **options):
    """The rows as dicts of `source` and the columns that pass through."""
    chunks = list(sources(*names, **options).chunks())
    found = [entry.source for chunk in chunks for entry in chunk.entries]
    tables = [chunk.columns for chunk in chunks if chunk.columns is not None]
    others = join(tables).to_pylist() if tables else [{}] * len(found)
    return [{"source": source, **row} for source, row in zip(found, others, strict=True)]
