"""What a part's files hold: from the rows' results to arrays and metadata, and back."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from inferq import tensors
from inferq.errors import InferqError
from inferq.runs import passwords
from inferq.runs.output.folder import (
    EMBEDDINGS,
    embeddings_file,
    metadata_file,
)
from inferq.runs.output.parts import Embedded, ShardInput
from inferq.tensors import Array

FILE_COLUMN = "embedding_file"
_HISTORY = b"inferq"
_ORIGINS = ("content_sha256", "fetched_from")
_LABELS, _SCORES = pa.list_(pa.string()), pa.list_(pa.float32())
_PREDICTIONS = {"top_labels": _LABELS, "top_scores": _SCORES}
_PREDICTIONS |= {"detected_labels": _LABELS, "detected_scores": _SCORES, "detected_boxes": pa.list_(_SCORES)}

Files = Mapping[str, bytes]


def encode(
    part: int, shard: ShardInput, results: Mapping[int, Embedded], per_image: bool, is_text: bool = False
) -> Files:
    if not results:
        return {}
    rows = sorted(results)
    at, found = [row - shard.first for row in rows], [results[row] for row in rows]
    sources = [passwords.from_text(shard.tasks[index].source) for index in at]
    columns: dict[str, Any] = {"source": pa.array(sources, pa.string()), "row": pa.array(rows, pa.int64())}
    if per_image:
        arrays = {image_file(row, source): _array([results[row]])[0] for row, source in zip(rows, sources, strict=True)}
        columns[FILE_COLUMN] = pa.array(list(arrays), pa.string())
    else:
        arrays = {embeddings_file(part): _array(found)}
    if shard.columns is not None:
        kept = shard.columns if len(at) == len(shard.tasks) else pa.concat_tables(shard.columns[i : i + 1] for i in at)
        columns.update(zip(kept.column_names, kept.columns, strict=True))
    for name in found[0].predictions or ():
        columns[name] = pa.array([(each.predictions or {})[name] for each in found], _PREDICTIONS[name])
    columns["content_sha256"] = pa.array([each.sha256 for each in found], pa.string())
    if not is_text:
        columns["fetched_from"] = pa.array([each.fetched_from for each in found], pa.string())
    table, sink = pa.table(columns), pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata(
            {_HISTORY: orjson.dumps([(e.generation, e.validator, e.truncated) for e in found])}
        )
    files = {name: tensors.to_npy(array) for name, array in arrays.items()}
    return {**files, metadata_file(part): sink.getvalue().to_pybytes()}


def _array(results: Sequence[Embedded]) -> Array:
    return np.frombuffer(b"".join(each.data for each in results), np.float32).reshape(len(results), *results[0].shape)


def _history(metadata: pa.Table) -> list[tuple[int, str, bool]]:
    """Each row's generation, validator and whether it was truncated. A part of format 1 has none."""
    stored = (metadata.schema.metadata or {}).get(_HISTORY)
    return orjson.loads(stored) if stored else [(1, "", False)] * len(metadata)


def generations(metadata: pa.Table) -> list[int]:
    return [generation for generation, _, _ in _history(metadata)]


def results(vectors: Array | list[Array], metadata: pa.Table) -> list[Embedded]:
    """The reverse of `encode`."""
    count, stored = len(metadata), (metadata.schema.metadata or {}).get(_HISTORY)
    own = metadata.column_names if stored else []  # In format 1, these names were the user's to take.
    hashes, redirects = (metadata[name].to_pylist() if name in own else [None] * count for name in _ORIGINS)
    predicted = [name for name in _PREDICTIONS if name in own]
    predictions = metadata.select(predicted).to_pylist() if predicted else [None] * count
    return [
        Embedded(vector.shape, vector.tobytes(), generation, sha256, validator, redirect, truncated, answers)
        for vector, (generation, validator, truncated), sha256, redirect, answers in zip(
            vectors, _history(metadata), hashes, redirects, predictions, strict=True
        )
    ]


def stacked(vectors: Array | list[Array]) -> Array:
    if isinstance(vectors, list) and len({each.shape for each in vectors}) > 1:
        raise differing_shapes()
    return np.asarray(vectors)


def differing_shapes() -> InferqError:
    return InferqError(
        "bad_input", "This run's embeddings differ in shape. Load the files that its metadata names one by one."
    )


def image_file(row: int, source: str) -> str:
    name = PurePosixPath(re.split(r"\?|(?<=\.tar)#", source)[-1 if ".tar#" in source else 0]).stem
    return f"{EMBEDDINGS}/{row:09}-{re.sub(r'[^A-Za-z0-9_-]+', '_', name)[:80]}.npy"


def parse_metadata(data: bytes | None) -> pa.Table | None:
    try:
        file = pq.ParquetFile(pa.BufferReader(data or b""))
        table = file.read(use_threads=False)
        history = (file.metadata.metadata or {}).get(_HISTORY)
    except pa.ArrowException, OSError:
        return None
    table = table.replace_schema_metadata(history and {_HISTORY: history})
    return table if len(table) and "row" in table.column_names else None
