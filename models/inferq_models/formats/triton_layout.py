"""Triton's layout: a model is a folder with a config.pbtxt and numbered versions, and a repository holds models."""

import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from inferq.storage.layout import CONFIG

_VERSION = re.compile(r"[1-9][0-9]{0,17}")
_MODEL_FILE = re.compile(r"model\.\w+|.*\.onnx")


def model_folders(names: Sequence[str]) -> list[str]:
    """The model folders among a list of relative file names: `.` alone, or those of a repository."""
    found = set()
    for path in map(PurePosixPath, names):
        if path.name == CONFIG:
            found.add(path.parent)
        elif _VERSION.fullmatch(path.parent.name) and _MODEL_FILE.fullmatch(path.name):
            found.add(path.parent.parent)
    return sorted(str(each) for each in found if not found.intersection(each.parents))


def versions(folder: Path) -> list[int]:
    return sorted(int(each.name) for each in folder.iterdir() if each.is_dir() and _VERSION.fullmatch(each.name))
