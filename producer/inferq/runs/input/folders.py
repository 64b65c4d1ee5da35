"""Decides whether a folder is one of pictures, of archives or of tables, and which of its files count."""

import re
from collections.abc import Iterable
from typing import Literal
from urllib.parse import unquote

from inferq.locations import has_image_name, unread_format
from inferq.runs.input import archives, manifests
from inferq.runs.input.files import File
from inferq.runs.input.rows import unreadable

Content = Literal["pictures", "archives", "tables", "json"]

_HUB_SHARD = re.compile(r"-\d{5}-of-\d{5}[^/]*\.(parquet|arrow)$")
_SPARK_PART = re.compile(r"/part-(\w-)?\d+[^/]*$")
_OF_THE_WRITER = re.compile(r"(^|/)_[^/=]*(/|$)")  # such as _SUCCESS, _metadata and _temporary/
_ILLUSTRATIONS = 100  # the most pictures that a repository of tables may have


def content_of(folder: str, files: Iterable[File], *, of_text: bool) -> Content:
    """Tables beside pictures describe them, and archives beside pictures are their copies, so pictures come first.

    Hugging Face's shards are the exception. A `.json` file beside other tables is a note on them.
    """
    pictures, has_archives, has_tables = 0, False, False
    for file in files:
        name = file.name[len(folder) :]
        if "_delta_log/" in name:
            raise unreadable(folder, "it is a Delta table, whose files hold removed rows too. Export it as Parquet")
        if _HUB_SHARD.search(name):
            return "tables"
        if is_table(file, folder, "tables"):
            has_tables = True
        elif not of_text and archives.is_archive(name):
            has_archives = True
        elif not of_text and manifests.suffix(name) not in manifests.SUFFIXES and is_picture(file):
            pictures += 1
            if pictures > _ILLUSTRATIONS:
                break
    return "pictures" if pictures else "archives" if has_archives else "tables" if has_tables else "json"


def is_picture(file: File) -> bool:
    name = file.name
    return has_image_name(name) or bool(unread_format(name)) or (not name.endswith("/_SUCCESS") and file.may_be_image())


def is_archive(file: File, content: Content) -> bool:
    if content == "pictures":
        return file.name[-4:].lower() == ".tar"
    return content == "archives" and archives.is_archive(file.name)


def is_table(file: File, folder: str, content: Content) -> bool:
    name, suffix = file.name, manifests.suffix(file.name)
    if content in ("pictures", "archives") or _OF_THE_WRITER.search(name[len(folder) :]):
        return False
    if suffix in ("", ".txt", ".json"):
        return bool(_SPARK_PART.search(name)) or (suffix, content) == (".json", "json")
    return suffix in manifests.SUFFIXES


def partition(file: File, folder: str) -> dict[str, str | None]:
    """The columns that Hive and Spark keep in folders' names, such as `year=2026`."""
    pairs = (each.partition("=") for each in file.name[len(folder) :].split("/")[:-1])
    return {
        unquote(name): None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for name, equals, value in pairs
        if name and equals
    }
