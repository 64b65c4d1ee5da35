"""Reads an .onnx file's structure while stepping over its weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import onnx
from google.protobuf.message import DecodeError

from inferq_models.formats.files import inside, refuse

_SMALL = 1024
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}


def outline(path: Path) -> onnx.ModelProto:
    """The model without the values of its larger tensors."""
    model = onnx.ModelProto()
    try:
        with path.open("rb") as file:
            model.ParseFromString(_skim(file, path.stat().st_size, model.DESCRIPTOR))
    except DecodeError, RecursionError:
        model.Clear()
    if not model.graph.output:
        with path.open("rb") as file:
            head = file.read(32)
        if head.startswith(b"version https://git-lfs"):
            raise refuse(f"{path.name} is a Git LFS pointer, not an ONNX model. Run `git lfs pull`.")
        if head[4:8] == b"ORTM":
            raise refuse(f"{path.name} is in ONNX Runtime's own ORT format. Add the .onnx file that it was made from.")
        raise refuse(f"{path.name} is not an ONNX model, or is cut short. Export or download it again.")
    return model


def external_files(model: onnx.ModelProto, name: str) -> list[str]:
    """The files that hold the model's external data, relative to its folder."""
    entries = (entry for tensor in tensors(model) for entry in tensor.external_data)
    return sorted({inside(entry.value, name) for entry in entries if entry.key == "location"})


def with_external_data(path: Path) -> dict[str, Path]:
    """The file and its external data, each under its name relative to the file's folder."""
    found = {path.name: path}
    # A hub cache links all of a model's files into one other folder.
    homes = (path.parent.resolve(), *([path.resolve().parent] if path.is_symlink() else []))
    for name in external_files(outline(path), path.name):
        found[name] = path.parent / name
        if not found[name].is_file():
            raise refuse(f"{path.name} keeps weights in {name}, which is missing. Put that file beside it.")
        if not any(found[name].resolve().is_relative_to(home) for home in homes):
            raise refuse(f"{path.name} keeps weights in {name}, a link out of the model's folder. Copy the file in.")
    return found


def load(path: Path) -> onnx.ModelProto:
    """The whole model. `onnx.load` is no use here: it refuses external data that has several hard links."""
    model: onnx.ModelProto = onnx.ModelProto.FromString(path.read_bytes())
    for tensor in tensors(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            where = {entry.key: entry.value for entry in tensor.external_data}
            with (path.parent / inside(where["location"], path.name)).open("rb") as file:
                file.seek(int(where.get("offset", 0)))
                tensor.raw_data = content = file.read(length := int(where.get("length", -1)))
            if len(content) < length:
                raise refuse(f"{where['location']}, which holds weights of {path.name}, is cut short. Copy it again.")
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    return model


def tensors(message: Any) -> Iterator[onnx.TensorProto]:
    """Every tensor, also those in attributes, subgraphs and functions."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.message_type.name != "ValueInfoProto":
            for each in [value] if hasattr(value, "ListFields") else value:
                yield from tensors(each)


def _skim(file: BinaryIO, end: int, descriptor: Any) -> bytes:
    kept = bytearray()
    while file.tell() < end:
        key = _read_varint(file)
        number, wire_type = key >> 3, key & 7
        if wire_type == _VARINT:
            value = _varint(_read_varint(file))
        elif wire_type in _FIXED_WIDTHS:
            value = file.read(_FIXED_WIDTHS[wire_type])
        elif wire_type == _LENGTH_DELIMITED:
            length = _read_varint(file)
            stop, field = file.tell() + length, descriptor.fields_by_number.get(number)
            if stop > end:
                raise DecodeError
            if length > _SMALL and (field is None or (descriptor.name == "TensorProto" and not field.message_type)):
                file.seek(stop)
                continue
            nested = length > _SMALL and field.message_type
            body = _skim(file, stop, field.message_type) if nested else file.read(length)
            value = _varint(len(body)) + body
        else:
            raise DecodeError
        if not number:
            raise DecodeError
        kept += _varint(key) + value
    return bytes(kept)


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
