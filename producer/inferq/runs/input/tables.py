"""Manifests whose columns have types: Parquet and Arrow."""

from collections.abc import Iterable, Iterator
from typing import IO

import pyarrow as pa

from inferq.runs.input import columns
from inferq.runs.input.cells import Cells
from inferq.runs.input.rows import CHUNK_BYTES, CHUNK_ROWS, Chunk, batches, distinct

FEW_ROWS = 40
"""A file's own figures say little of its rows' size in memory, so this many are read at a time."""


def parquet(name: str, file: IO[bytes], cells: Cells) -> Iterator[Chunk]:
    import pyarrow.parquet as pq

    # Without these options a whole row group is read at once, and a file may be one row group.
    reader = pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
    return _chunks(name, reader.iter_batches(FEW_ROWS, use_threads=False), cells)


def arrow(name: str, file: IO[bytes], cells: Cells, *, is_stream: bool) -> Iterator[Chunk]:
    reader = pa.ipc.open_stream(file) if is_stream else pa.ipc.open_file(file)
    whole = reader if is_stream else map(reader.get_batch, range(reader.num_record_batches))
    return _chunks(name, (each.slice(at, FEW_ROWS) for each in whole for at in range(0, len(each), FEW_ROWS)), cells)


def _chunks(name: str, read: Iterable[pa.RecordBatch], cells: Cells) -> Iterator[Chunk]:
    image = None
    for some, _ in batches(read, _batch_bytes, CHUNK_ROWS // FEW_ROWS, CHUNK_BYTES):
        table = pa.Table.from_batches(some)
        if image is None:
            samples = [cells.sample(_values(each)) for each in table.columns]
            image = columns.choose(name, table.column_names, samples, cells)
        column, others = table[image], table.remove_column(image).combine_chunks()
        if pa.types.is_struct(column.type) and {"bytes", "path"} <= {field.name for field in column.type}:
            others = others.append_column("path", column.flatten()[column.type.get_field_index("path")])
        others = others.rename_columns(distinct(others.column_names)).replace_schema_metadata()
        # An image's bytes reach no metadata, and count for themselves.
        row_bytes = sum(map(_cell_bytes, others.columns)) + ("binary" not in str(column.type)) * _cell_bytes(column)
        yield cells.chunk(_values(column), others if others.num_columns else None, row_bytes, table.column_names[image])


def _values(column: pa.ChunkedArray) -> list[object]:
    return [None] * len(column) if pa.types.is_temporal(column.type) else list(column.to_pylist())


def _batch_bytes(batch: pa.RecordBatch) -> int:
    return int(batch.nbytes)


def _cell_bytes(column: pa.ChunkedArray) -> int:
    """The mean. A dictionary comes whole with every batch, however few of its values are used there."""
    values = column.chunk(0).dictionary if pa.types.is_dictionary(column.type) else column
    return int(values.nbytes // max(1, len(values)))
