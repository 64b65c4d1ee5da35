"""Two of Triton's encodings, which both the gateway and Python models use."""

import struct
from collections.abc import Iterable, Mapping
from typing import Any

_LENGTH = struct.Struct("<I")


def join_strings(elements: Iterable[bytes]) -> bytes:
    """A BYTES tensor's data: each element after its length."""
    return b"".join(_LENGTH.pack(len(each)) + each for each in elements)


def split_strings(data: bytes | memoryview, most: float = float("inf")) -> tuple[list[bytes], int]:
    """The elements, and how many bytes their lengths say that they take."""
    elements: list[bytes] = []
    end = 0
    while len(elements) < most and end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        elements.append(bytes(data[start:end]))
    return elements, end


def config_fields(message: Any) -> dict[str, Any]:
    """Protobuf's own JSON has 64-bit numbers, such as dims, as strings. Triton's has them as numbers."""

    def convert(field: Any, value: Any) -> Any:
        if field.enum_type:
            return field.enum_type.values_by_number[value].name
        return config_fields(value) if field.message_type else value

    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if isinstance(value, Mapping):
            fields[field.name] = {key: convert(field.message_type.fields[1], each) for key, each in value.items()}
        elif hasattr(value, "extend"):
            fields[field.name] = [convert(field, each) for each in value]
        elif not field.has_presence or message.HasField(field.name):
            fields[field.name] = convert(field, value)
    return fields
