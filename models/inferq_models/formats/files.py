"""Small rules about a model's files."""

import json
import os
import shutil
from pathlib import Path, PurePosixPath
from typing import Any

from inferq.display import printable, size
from inferq.errors import InferqError

HUB_CONFIG = "config.json"


def refuse(message: str) -> InferqError:
    return InferqError("bad_model", printable(message))


def too_large(what: str, max_bytes: int) -> InferqError:
    return InferqError("too_large", f"{what} holds more than {size(max_bytes)}, the limit for one model.")


def inside(name: str, what: str) -> str:
    """`name` as a plain relative path, provided that it cannot leave its folder."""
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or "\0" in name:
        raise refuse(f"{what} names the path {name!r}, which is not inside the model's folder. Use a relative path.")
    return str(path)


def is_junk(name: str) -> bool:
    """What file managers, archivers and version control leave beside a model."""
    return any(part.startswith(".") or part in ("__MACOSX", "__pycache__") for part in PurePosixPath(name).parts)


def list_files(folder: Path) -> list[str]:
    names = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not is_junk(name)]
        names += [(Path(parent) / name).relative_to(folder).as_posix() for name in files if not is_junk(name)]
    return sorted(names)


def place(source: Path, target: Path) -> None:
    """Links the file, or copies it where the file system cannot."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(source.resolve())
    except OSError:
        shutil.copyfile(source, target)


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise refuse(f"{path.name} is not UTF-8 text. Save it as UTF-8.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path))
    except ValueError as error:
        raise refuse(f"{path.name} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise refuse(f"{path.name} must hold one JSON object.")
    return value
