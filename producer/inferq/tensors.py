"""Arrays: their types, their checks against a model, and their form in messages and records."""

import functools
import io
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import msgpack
import numpy as np
from numpy.typing import ArrayLike, NDArray

from inferq.errors import InferqError
from inferq.messages import Packed
from inferq.specs import ModelSpec, Shape, TensorSpec

Array = NDArray[Any]
Tensors = dict[str, Array]

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype(bool),
    **{f"{sign}INT{bits}": np.dtype(f"{sign.lower()}int{bits}") for sign in ("", "U") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    "BYTES": np.dtype(object),
}
UNFIT = (ValueError, TypeError, OverflowError, FloatingPointError, RuntimeError, MemoryError)
"""What `from_python` raises for values that make no array of the type."""
_NUMERIC = {name: dtype for name, dtype in DTYPES.items() if name != "BYTES"}
_MOST_AXES = 64
_BIN32, _BIN32_BYTES = b"\xc6", 1 << 16
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}


def datatype_of(array: Array) -> str:
    """The array's type under its Open Inference Protocol name."""
    if known := _DATATYPES.get(array.dtype):
        return known
    return "BYTES" if array.dtype.kind in "SUT" else _DATATYPES.get(array.dtype.newbyteorder("="), str(array.dtype))


@functools.lru_cache(maxsize=1024)
def fits(given: Shape, expected: Shape | None) -> bool:
    if expected is None:
        return True
    return len(given) == len(expected) and all(want in (-1, got) for got, want in zip(given, expected, strict=True))


def agree(one: Shape, other: Shape) -> bool:
    return len(one) == len(other) and all(a == b or -1 in (a, b) for a, b in zip(one, other, strict=True))


def reshape(array: Array, source: Shape | None, target: Shape | None) -> Array:
    """As in Triton, the free axes keep their lengths and their order."""
    free = iter([length for length, declared in zip(array.shape, source or (), strict=True) if declared == -1])
    return array.reshape([next(free) if length == -1 else length for length in target or ()])


def show_shape(shape: Sequence[int] | None) -> str:
    return "any shape" if shape is None else str(list(shape))


def check_inputs(model: ModelSpec, inputs: Mapping[str, ArrayLike]) -> Tensors:
    """The inputs as arrays that the model accepts, or an error that shows what was expected and what was given."""
    arrays = {spec.name: _conform(model, spec, inputs[spec.name]) for spec in model.inputs if spec.name in inputs}
    missing = len(arrays) < len(model.inputs) and any(not (s.optional or s.name in arrays) for s in model.inputs)
    if missing or len(arrays) != len(inputs):
        expected = ", ".join(spec.name + " (optional)" * spec.optional for spec in model.inputs)
        given = ", ".join(map(str, inputs)) or "none"
        raise InferqError("bad_input", f"{model.ref} expects the inputs {expected}; given: {given}.")
    if model.max_batch and arrays:
        rows = set(map(len, arrays.values()))
        if len(rows) > 1 or max(rows) > model.max_batch:
            raise InferqError(
                "bad_input",
                f"{model.ref} expects one batch size, at most {model.max_batch}, on the first axis of all inputs; "
                f"given: {', '.join(map(str, sorted(rows)))}.",
            )
    return arrays


def check_outputs(model: ModelSpec, outputs: Sequence[str], top_k: int) -> None:
    if not outputs and type(top_k) is int and not top_k:
        return
    names = [spec.name for spec in model.outputs]
    if unknown := [name for name in outputs if name not in names]:
        raise InferqError("bad_input", f"{model.ref} has the outputs {', '.join(names)}; given: {unknown[0]!r}.")
    if not isinstance(top_k, int) or not 0 <= top_k < 1 << 31:
        raise InferqError("bad_input", f"top_k is a count of classes; given: {top_k!r}.")
    for spec in model.outputs if top_k else ():
        if spec.datatype in ("BYTES", "BOOL") and spec.name in (outputs or names):
            raise InferqError("bad_input", f"top_k ranks numbers, but {spec.name} is {spec.datatype}. Choose outputs.")


def weight(array: Array) -> int:
    """About how many bytes the array takes when packed."""
    if not array.dtype.hasobject:
        return array.nbytes
    return sum(5 + len(each) * (1 if isinstance(each, bytes) or each.isascii() else 3) for each in array.flat)


def _conform(model: ModelSpec, spec: TensorSpec, value: ArrayLike) -> Array:
    if type(value) is np.ndarray and value.dtype is _NUMERIC.get(spec.datatype) and fits(value.shape, spec.shape):
        return value
    try:
        array = np.asarray(value) if isinstance(value, np.ndarray | np.generic) else from_python(value, spec.datatype)
    except UNFIT as error:
        raise InferqError("bad_input", f"Input {spec.name} of {model.ref} expects {spec.datatype}: {error}") from None
    if datatype_of(array) != spec.datatype or not fits(array.shape, spec.shape):
        raise InferqError(
            "bad_input",
            f"Input {spec.name} of {model.ref} expects {spec.datatype} {show_shape(spec.shape)}; "
            f"given: {datatype_of(array)} {show_shape(array.shape)}.",
        )
    array = array.astype(DTYPES[spec.datatype], copy=False)
    if spec.datatype == "BYTES" and not all(isinstance(each, str | bytes) for each in array.flat):
        raise InferqError("bad_input", f"Input {spec.name} of {model.ref} expects only str or bytes.")
    return array


def from_python(values: object, datatype: str) -> Array:
    """Nested lists as `datatype`. They carry no type of their own, so any that loses no meaning is taken."""
    dtype = DTYPES[datatype]
    if datatype == "BYTES":
        return np.array(values, dtype)
    kinds = _kinds(values) if isinstance(values, list) else set()
    if kinds == {float} and dtype.kind == "f":
        with np.errstate(over="raise"):
            return np.array(values, dtype)
    if str in kinds or bytes in kinds:  # NumPy would pad every value to the longest, and turn kilobytes into gigabytes.
        raise ValueError("the values given are BYTES")
    natural = np.asarray(values)
    if dtype.kind in "iu" and natural.dtype.kind == "f":
        # NumPy reads a mix of small and very large integers as floats.
        whole = all(isinstance(each, int) for each in np.array(values, object).flat)
    else:
        whole = natural.dtype.kind in {"b": "b", "f": "iuf"}.get(dtype.kind, "iu")
    if natural.size and not whole:
        raise ValueError(f"the values given are {datatype_of(natural)}")
    with np.errstate(over="raise"):
        return natural.astype(dtype) if natural.dtype.kind == dtype.kind == "f" else np.array(values, dtype)


def _kinds(values: list[Any]) -> set[type]:
    """The types of the values in nested lists."""
    kinds = set(map(type, values))
    for _ in range(_MOST_AXES):
        if list not in kinds:
            break
        values = list(itertools.chain.from_iterable(each for each in values if type(each) is list))
        kinds = kinds - {list} | set(map(type, values))
    return kinds


def pack(array: Array) -> Packed:
    datatype = datatype_of(array)
    return datatype, array.shape, array.ravel().tolist() if datatype == "BYTES" else array.tobytes()


def unpack(packed: Packed) -> Array:
    datatype, shape, data = packed
    if isinstance(data, list):
        return np.array(data, object).reshape(shape)
    return np.frombuffer(bytearray(data), DTYPES[datatype]).reshape(shape)


def pack_all(arrays: Tensors) -> dict[str, Packed]:
    return {name: pack(array) for name, array in arrays.items()}


def unpack_all(packed: Mapping[str, Packed]) -> Tensors:
    return {name: unpack(each) for name, each in packed.items()}


def to_staged(arrays: Tensors) -> bytes:
    """Tensors as they are staged in S3: `pack_all` in msgpack, whose packer would copy each array three times."""
    packer = msgpack.Packer()
    parts = [packer.pack_map_header(len(arrays))]
    for name, array in arrays.items():
        parts.append(packer.pack(name))
        if (datatype := datatype_of(array)) == "BYTES" or not _BIN32_BYTES <= array.nbytes < 1 << 32:
            parts.append(packer.pack(pack(array)))
        else:
            parts += packer.pack_array_header(3), packer.pack(datatype), packer.pack(array.shape)
            parts += _BIN32, array.nbytes.to_bytes(4), array.ravel().data
    return b"".join(parts)


def from_staged(data: bytes) -> Tensors:
    return unpack_all(msgpack.unpackb(data))


def ranking(scores: Array, count: int) -> Array:
    """The indices of the `count` highest values along the last axis. Of equal ones, the first comes first."""
    order = np.argsort(~scores if scores.dtype.kind in "iu" else -scores, axis=-1, kind="stable")
    return order[..., : min(count, scores.shape[-1])]


def to_json(array: Array) -> list[Any]:
    """The values in row-major order. Bytes become text."""
    values: list[Any] = array.ravel().tolist()
    if array.dtype != object:
        return values
    try:
        return [each.decode() if isinstance(each, bytes) else each for each in values]
    except UnicodeDecodeError:
        raise InferqError(
            "bad_input", "An output has BYTES that are not UTF-8, which JSON cannot hold. Ask for it in binary."
        ) from None


def to_npy(array: Array) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()


def from_npy(data: bytes) -> Array:
    array: Array = np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)
    return array


def to_npz(tensors: Mapping[str, Array]) -> bytes:
    """An .npz that opens without pickle: strings become fixed-width arrays."""
    import zipfile

    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, array in tensors.items():
            plain = _fixed_width(name, array) if array.dtype == object else array
            archive.writestr(zipfile.ZipInfo(f"{name}.npy"), to_npy(plain.reshape(array.shape)))
    return buffer.getvalue()


def _fixed_width(name: str, array: Array) -> Array:
    values = array.ravel().tolist()
    if any(isinstance(each, bytes) for each in values):
        values = [each.encode() if isinstance(each, str) else each for each in values]
    if (plain := np.array(values)).tolist() != values:
        raise InferqError(
            "bad_input", f"A string in {name} ends in a zero byte, which .npz drops. Use the Python client or /v2."
        )
    return plain


def sigmoid(logits: Array) -> Array:
    """Without overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
