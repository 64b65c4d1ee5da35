"""Tensors as callers send them. Every shape, length and value is checked before an array is made."""

import asyncio
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import orjson

from inferq import tensors, triton
from inferq.display import printable
from inferq.errors import InferqError
from inferq.tensors import DTYPES, Array

Data = bytes | memoryview

_LARGE_BYTES = 64 * 1024
_MOST_AXES = 32
_MOST_ELEMENTS = 1 << 56  # times any element's size, still within NumPy's index type


def bad(message: str) -> InferqError:
    return InferqError("bad_input", message)


def shown(value: object) -> str:
    return printable(repr(value), 100)


async def sized[T](size: int, work: Callable[..., T], *arguments: Any) -> T:
    """Runs `work` on `size` bytes: at once if they are few, and otherwise off the event loop."""
    return work(*arguments) if size <= _LARGE_BYTES else await asyncio.to_thread(work, *arguments)


def weight(arrays: tensors.Tensors) -> int:
    return sum([array.nbytes for array in arrays.values()])


def _count(name: str, datatype: object, shape: object) -> int:
    if not isinstance(datatype, str) or datatype not in DTYPES:
        raise bad(f"Input {shown(name)} has the datatype {shown(datatype)}, which is none of {', '.join(DTYPES)}.")
    if (
        not isinstance(shape, list)
        or len(shape) > _MOST_AXES
        or not set(map(type, shape)) <= {int}
        or min(shape, default=0) < 0
        or math.prod(filter(None, shape)) > _MOST_ELEMENTS
    ):
        raise bad(f"Input {shown(name)} has the shape {shown(shape)}, which no tensor can have.")
    return int(math.prod(shape))


def from_bytes(name: str, datatype: Any, shape: Any, data: Data) -> Array:
    """Little-endian and row-major. Each element of BYTES follows its length, in four bytes."""
    count = _count(name, datatype, shape)
    if datatype == "BYTES":
        return from_values(name, datatype, shape, _split(name, data, count))
    dtype = DTYPES[datatype]
    if len(data) != count * dtype.itemsize:
        raise bad(
            f"Input {shown(name)} is {datatype} {shape}, which takes {count * dtype.itemsize:,} bytes; "
            f"given: {len(data):,}."
        )
    flat = np.frombuffer(data, np.uint8) != 0 if datatype == "BOOL" else np.frombuffer(data, dtype)
    return flat.reshape(shape)


def _split(name: str, data: Data, count: int) -> list[bytes]:
    elements, end = triton.split_strings(data, count)
    if end != len(data):
        raise bad(f"The lengths of the {count:,} elements of input {shown(name)} do not add up to {len(data):,} bytes.")
    return elements


def from_values(name: str, datatype: Any, shape: Any, values: object) -> Array:
    """A flat or a nested list, in row-major order."""
    count = _count(name, datatype, shape)
    if not isinstance(values, list):
        raise bad(f"Input {shown(name)} has no list of values.")
    try:
        array = tensors.from_python(values, datatype)
    except tensors.UNFIT as error:
        raise bad(f"Input {shown(name)} does not hold {datatype} values: {printable(str(error), 200)}") from None
    if array.size != count:
        raise bad(f"Input {shown(name)} has the shape {shape}, which takes {count:,} values; given: {array.size:,}.")
    return array.reshape(shape)


def add_input(inputs: tensors.Tensors, name: str, array: Array) -> None:
    if inputs.setdefault(name, array) is not array:
        raise bad(f"Input {shown(name)} is given twice.")


def strings(array: Array) -> list[bytes]:
    return [each.encode() if isinstance(each, str) else each for each in array.flat]


def to_bytes(array: Array) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    return triton.join_strings(strings(array))


def to_values(array: Array) -> object:
    """The array for `dumps`, flat."""
    if array.dtype == object:
        return tensors.to_json(array)
    if array.dtype.kind == "f" and np.count_nonzero(np.isfinite(array)) < array.size:
        # orjson would write null for all three of NaN, Infinity and -Infinity.
        return orjson.Fragment(json.dumps(tensors.to_json(array)))
    return array.ravel()


def dumps(value: object) -> bytes:
    return orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY)


def loads(data: Data) -> Any:
    """JSON, with the NaN and Infinity that Triton and Python write."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as refusal:
        try:
            value = json.loads(bytes(data).decode())
            orjson.dumps(value)  # Refuses the lone surrogates and the deep nesting that `json` lets through.
        except ValueError, TypeError, RecursionError:
            raise bad(f"The body is not JSON: {refusal}.") from None
        return value
