"""failures.csv and stale.csv, and how to tell them from a user's files of those names."""

import asyncio
import csv
import re
import tempfile
from collections.abc import AsyncIterator, Sequence
from pathlib import Path

from inferq.display import printable, redact
from inferq.errors import InferqError
from inferq.runs import passwords, temporary
from inferq.runs.output.folder import FAILURES, Folder
from inferq.runs.output.state import Failure

_HEADER, _FIRST_HEADER = b"source,row,code,message,key\r\n", b"source,row,code,message\r\n"
_TEXT = rb'"(?:[^"]|"")*+"'
_LINE = re.compile(_TEXT + rb',\d+,"\w+",' + _TEXT + rb"(?:," + _TEXT + rb")?\r")
_CHECKED_BYTES = 8 << 20


async def write(folder: Folder, failures: AsyncIterator[Sequence[Failure]], name: str = FAILURES) -> None:
    await check_replaceable(folder, name=name)
    with temporary.writing(name), tempfile.TemporaryDirectory(prefix="inferq-") as scratch:
        with Path(scratch, name).open("w", encoding="utf-8", newline="") as file:
            file.write(_HEADER.decode())
            writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
            async for some in failures:
                if some:
                    lines = (
                        (inert(each.source), each.row, each.code, inert(each.message), inert(key_of(each)))
                        for each in map(without_passwords, some)
                    )
                    await asyncio.to_thread(writer.writerows, lines)
        await folder.upload(name, Path(file.name))


def key_of(failure: Failure) -> str:
    return failure.source.strip() if failure.key is None else failure.key


async def check_replaceable(
    folder: Folder, *, name: str = FAILURES, has_run: bool = True, has_rows: bool = True
) -> None:
    """Raises if there is such a file that the run in `folder` cannot have written, whole or cut short."""
    data = await folder.start(name, _CHECKED_BYTES)
    if data is None or (has_run and any(_is_as_written(data, each, has_rows) for each in (_HEADER, _FIRST_HEADER))):
        return
    raise InferqError(
        "conflict",
        f"{printable(folder.where, 300)} holds a {name} that this run did not write, and would replace. "
        "Move or rename that file, or choose another output.",
    )


def _is_as_written(data: bytes, header: bytes, has_rows: bool) -> bool:
    *lines, rest = data.removeprefix(header).split(b"\n")
    is_whole = data.startswith(header) and all(map(_LINE.fullmatch, lines)) and rest[:1] in (b"", b'"')
    return header.startswith(data) or (has_rows and is_whole)


def inert(text: str) -> str:
    """A cell that a spreadsheet shows as text, and that keeps to one line."""
    text = printable(text, 30_000)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def without_passwords(failure: Failure) -> Failure:
    source = passwords.from_text(failure.source)
    if source == failure.source:
        return failure
    message = failure.message.replace(redact(failure.source), redact(source))
    return failure._replace(source=source, message=passwords.from_text(message))
