"""The most memory that a body takes from its arrival until its job is queued, and a result until it is sent."""

import sys
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

from inferq.tensors import Array, Tensors

Form = Literal["json", "npz", "binary"]
type Rates = Mapping[int, int | Rates]
"""By the number of a protobuf field: what each of its bytes costs, or the rates of the message in it."""

# A value is a node of orjson's tree, a Python object, a slot in a list, and an element of two arrays.
# A key may be a misspelt field, for which pydantic makes an error.
_JSON_MARKS = {b",": 64, b"[": 128, b"{": 256, b'"': 32, b'":': 1024}
_VARINT_RATE = 64
_FIELD_BYTES = 256
_MOST_FIELDS = 10_000
_STRING_BYTES = 128

RAW_RATE, STRING_RATE, FP64_RATE, FP32_RATE = 4, 6, 10, 16
RESULT_RATE = 5


class Format(NamedTuple):
    """A body is read under a share of `rate` times its length, and then has the share that `cost` finds in it.

    Its first `json_bytes` are JSON.
    """

    rate: int
    cost: Callable[[bytes], int]
    json_bytes: int = 0


def of_json(data: bytes) -> int:
    # One wide character makes Python keep four bytes for each of a string's.
    copies = 3 if data.isascii() and b"\\u" not in data else 10
    return copies * len(data) + sum(each * data.count(mark) for mark, each in _JSON_MARKS.items())


def of_strings(data: bytes) -> int:
    """What BYTES elements add. The length before a short one, which costs the most, has three zeros."""
    return 3 * len(data) + _STRING_BYTES // 2 * data.count(b"\0\0\0")


IMAGE = Format(1, len)
JSON = Format(8, of_json, sys.maxsize)


def json_then_binary(json_bytes: int) -> Format:
    def cost(data: bytes) -> int:
        head = data[:json_bytes]
        binary = (3 if b"BOOL" in head else 2) * (len(data) - len(head))
        return of_json(head) + binary + (of_strings(data) if b"BYTES" in head else 0)

    return Format(2, cost, json_bytes)


def of_protobuf(data: bytes, rates: Rates) -> int:
    """Walks the fields without parsing them, since parsing is what may take too much."""
    cost, messages, fields = 0, [(0, len(data), rates)], 0
    while messages:
        at, end, known = messages.pop()
        while at < end and (fields := fields + 1) < _MOST_FIELDS:
            tag, start = _varint(data, at)
            length, start = _varint(data, start)
            if tag & 7 not in (0, 2) or (stop := start + (length if tag & 7 else 0)) > end:
                break
            rate = known.get(tag >> 3, _VARINT_RATE) if tag & 7 else 0
            if isinstance(rate, int):
                cost += rate * (stop - start)
            else:
                messages.append((start, stop, rate))
            cost, at = cost + _FIELD_BYTES, stop
        cost += _VARINT_RATE * (end - at)
    return cost


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * index
        if byte < 128:
            return value, at + index + 1
    return 0, len(data) + 1


def of_result(value: Array | Tensors, form: Form) -> int:
    if isinstance(value, dict):
        return sum(of_result(array, form) for array in value.values())
    cost = RESULT_RATE * value.nbytes + (_JSON_MARKS[b","] * value.size if form == "json" else 0)
    if value.dtype.hasobject:
        # An .npz pads each string to the longest, at four bytes for a character.
        padded = 4 * value.size * max(map(len, value.flat), default=0)
        cost += _STRING_BYTES * value.size + RESULT_RATE * (padded if form == "npz" else sum(map(len, value.flat)))
    return cost
