"""Gathers what a run's report shows: its figures, nearest neighbours and thumbnails."""

import asyncio
import contextlib
import functools
import io
import re
import tarfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

from PIL import Image

from inferq.display import printable, redact
from inferq.errors import InferqError
from inferq.host.home import write_whole
from inferq.policy import Policy
from inferq.runs.input.rows import cell_entry, unreadable
from inferq.runs.input.s3_reader import S3Reader
from inferq.runs.output.folder import Folder
from inferq.runs.output.generations import Snapshot
from inferq.runs.output.state import RunFile
from inferq.runs.output.summary import summarise
from inferq.settings import Settings
from inferq.specs import Preprocess
from inferq.storage.s3 import Storage
from inferq_models.images.pixels import to_pixels
from inferq_ops.report.neighbours import contact_sheet
from inferq_ops.report.page import TITLE, Thumbnails, render
from inferq_worker.fetching.downloads import denied
from inferq_worker.fetching.fetcher import Fetcher

_THUMBNAIL = Preprocess(shortest_edge=224, crop=(224, 224), resample=3)
_IN_TAR = re.compile(r"(.+?\.(?:tar|tar\.gz|tgz))#(.+)", re.IGNORECASE | re.DOTALL)
_DOWNLOAD_SECONDS = 15


def check_replaceable(page: Path) -> None:
    """Raises if a file other than a report is there."""
    with contextlib.suppress(OSError), page.open("rb") as file:
        if f"<title>{TITLE}".encode() not in file.read(1000):
            raise InferqError(
                "conflict", f"{printable(str(page))} is not a report of inferq's. Move it, or name a file with -o."
            )


async def write_report(folder: Folder, storage: Storage, page: Path, allow_fetch: Sequence[str]) -> list[InferqError]:
    """Answers why each image that the page lacks could not be read."""
    given = storage.settings
    changes = {"fetch_allow": (*given.fetch_allow, *allow_fetch), "download_seconds": _DOWNLOAD_SECONDS}
    snapshot = await Snapshot.open(folder)
    sheet, run = await snapshot.read(functools.partial(contact_sheet, run=snapshot.run)), await snapshot.read(summarise)
    sources = {match.source for line in sheet.lines for match in line}
    pictures = _Pictures(run, given.model_copy(update=changes), storage)
    thumbnails = await pictures.thumbnails(sources if run.prompt is None else set())
    try:
        write_whole(page, render(run, folder.where, sheet, thumbnails).encode())
    except OSError as error:
        raise InferqError(
            "bad_input", f"{printable(str(page))} cannot be written: {error.strerror}. Name another file with -o."
        ) from None
    return [each for each in thumbnails.values() if isinstance(each, InferqError)]


class _Pictures:
    """Reads images again from where a run found them."""

    def __init__(self, run: RunFile, settings: Settings, storage: Storage) -> None:
        self._bases = [each if each.startswith("s3://") else Path(each) for each in run.manifest_folders] or [Path()]
        self._settings = settings
        self._fetcher = Fetcher(settings, storage)
        self._s3 = S3Reader(storage)
        self._slots = asyncio.Semaphore(8)

    async def thumbnails(self, sources: set[str]) -> Thumbnails:
        async def one(source: str) -> bytes | InferqError:
            try:
                async with self._slots:
                    return await asyncio.to_thread(self._shrink, source, await self._read(source))
            except InferqError as error:
                return error
            except (OSError, EOFError, tarfile.TarError) as error:
                return unreadable(redact(source), error)

        async with contextlib.aclosing(self):
            return dict(zip(sources, await asyncio.gather(*map(one, sources)), strict=True))

    async def _read(self, source: str) -> bytes:
        if (in_tar := _IN_TAR.fullmatch(source)) and source.startswith(("/", "s3://")):
            return await asyncio.to_thread(self._member, in_tar[1], in_tar[2])
        entries = [cell_entry(source, base, read_local=True) for base in self._bases]
        found = {entry for entry in entries if not entry.problem}
        if not found and entries[0].problem:
            raise InferqError(*entries[0].problem)
        if len(found) > 1:
            raise unreadable(redact(source), "it may lie beside more than one of the run's manifests")
        entry = found.pop()
        return await (asyncio.to_thread(entry.path.read_bytes) if entry.path else self._fetcher.read(entry.location))

    def _member(self, tar: str, name: str) -> bytes:
        with self._open(tar) as file, tarfile.open(fileobj=file) as archive:
            members: Iterable[tarfile.TarInfo] = archive
            member = next((each for each in members if each.name.removeprefix("./") == name), None)
            content = member and archive.extractfile(member)
            if not content:
                raise unreadable(tar, f"it no longer holds {name}")
            return content.read(self._settings.max_image_bytes)

    def _open(self, tar: str) -> IO[bytes]:
        if not tar.startswith("s3://"):
            return Path(tar).open("rb")
        if not Policy(self._settings.fetch_allow).allows_s3(tar):
            raise denied(redact(tar), "it is outside the allowed prefixes")
        if stored := self._s3.head(tar):
            return self._s3.open(stored)
        raise unreadable(tar, "it does not exist")

    def _shrink(self, source: str, data: bytes) -> bytes:
        pixels = to_pixels(data, _THUMBNAIL, max_pixels=self._settings.max_image_pixels, name=redact(source))
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "JPEG", quality=80)
        return buffer.getvalue()

    async def aclose(self) -> None:
        await self._fetcher.close()
