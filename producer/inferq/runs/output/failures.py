"""failures.csv, and how to tell it from a user's file of that name."""

import asyncio
import csv
import re
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from inferq.display import printable, redact
from inferq.errors import InferqError
from inferq.runs import passwords, temporary
from inferq.runs.output.folder import FAILURES, Folder
from inferq.runs.output.state import Failure, Marker

_HEADER = b"source,row,code,message\r\n"
_LINE = re.compile(rb'"(?:[^"]|"")*+",\d+,"\w+","(?:[^"]|"")*+"\r')
_CHECKED_BYTES = 8 << 20


async def write(folder: Folder, markers: AsyncIterator[Marker]) -> None:
    await check_replaceable(folder)
    with temporary.writing(FAILURES), tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="") as file:
        file.write(_HEADER.decode())
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        async for marker in markers:
            if marker.failures:
                found = map(without_passwords, marker.failures)
                lines = ((inert(each.source), each.row, each.code, inert(each.message)) for each in found)
                await asyncio.to_thread(writer.writerows, lines)
        file.flush()
        await folder.upload(FAILURES, Path(file.name))


async def check_replaceable(folder: Folder, *, has_run: bool = True, has_rows: bool = True) -> None:
    """Raises if there is a failures.csv that the run in `folder` cannot have written, whole or cut short."""
    data = await folder.start(FAILURES, _CHECKED_BYTES)
    if data is None or (has_run and (_HEADER.startswith(data) or (has_rows and _is_as_written(data)))):
        return
    raise InferqError(
        "conflict",
        f"{printable(folder.where, 300)} holds a {FAILURES} that this run did not write, and would replace. "
        "Move or rename that file, or choose another output.",
    )


def _is_as_written(data: bytes) -> bool:
    *lines, rest = data.removeprefix(_HEADER).split(b"\n")
    return data.startswith(_HEADER) and all(map(_LINE.fullmatch, lines)) and rest[:1] in (b"", b'"')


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
