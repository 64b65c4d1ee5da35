"""Gathers what a run's report shows: its figures, nearest neighbours and thumbnails."""

import asyncio
import contextlib
import functools
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

from inferq.display import printable, redact
from inferq.errors import InferqError
from inferq.host.home import write_whole
from inferq.runs.input import archives, manifests
from inferq.runs.input.cells import location_entry
from inferq.runs.input.rows import unreadable
from inferq.runs.input.s3_reader import S3Reader
from inferq.runs.input.sources import Sources
from inferq.runs.options import Options
from inferq.runs.output.folder import Folder
from inferq.runs.output.generations import Snapshot
from inferq.runs.output.state import RunFile
from inferq.runs.output.summary import summarise
from inferq.runs.packer import content
from inferq.settings import Settings
from inferq.specs import Preprocess
from inferq.storage.s3 import Storage
from inferq.storage.source_stores import SourceStores
from inferq_models.images.pixels import to_pixels
from inferq_ops.report.neighbours import contact_sheet
from inferq_ops.report.page import TITLE, Thumbnails, render
from inferq_worker.fetching.fetcher import Fetcher

_THUMBNAIL = Preprocess(shortest_edge=224, crop=(224, 224), resample=3)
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
        self._options = Options(column=run.column)
        self._settings = settings
        self._stores = SourceStores(storage)
        self._fetcher = Fetcher(settings, self._stores)
        self._s3 = S3Reader(self._stores)
        self._slots = asyncio.Semaphore(8)

    async def thumbnails(self, sources: set[str]) -> Thumbnails:
        by_file = defaultdict(list)
        for source in sorted(sources):
            by_file[_container(source) or source].append(source)

        async def some(file: str, wanted: list[str]) -> Thumbnails:
            try:
                async with self._slots:
                    if file != wanted[0]:
                        return await asyncio.to_thread(self._inside, file, wanted)
                    return {file: await asyncio.to_thread(self._shrink, file, await self._read(file))}
            except InferqError as error:
                return dict.fromkeys(wanted, error)
            except OSError as error:
                return dict.fromkeys(wanted, unreadable(redact(file), error))

        async with contextlib.aclosing(self):
            found = await asyncio.gather(*itertools.starmap(some, by_file.items()))
        return {source: picture for each in found for source, picture in each.items()}

    async def _read(self, source: str) -> bytes:
        entries = [location_entry(source, base, read_local=True) for base in self._bases]
        found = {entry for entry in entries if not entry.problem}
        if not found and entries[0].problem:
            raise InferqError(*entries[0].problem)
        if len(found) > 1:
            raise unreadable(redact(source), "it may lie beside more than one of the run's manifests")
        entry = found.pop()
        return await (asyncio.to_thread(content, entry) if entry.path else self._fetcher.read(entry.location))

    def _inside(self, file: str, wanted: list[str]) -> Thumbnails:
        """Those that lie in an archive or a table, in one pass."""
        missing = {source: unreadable(file, f"it no longer holds {source[len(file) + 1 :]}") for source in wanted}
        found = {}
        for chunk in Sources([file], self._options, "", self._settings, self._s3, file.startswith("/")).chunks():
            for entry in chunk.entries:
                if entry.source in missing and not entry.problem:
                    found[entry.source] = self._shrink(entry.source, content(entry))
                    del missing[entry.source]
            if not missing:
                break
        return {**found, **missing}

    def _shrink(self, source: str, data: bytes) -> bytes:
        pixels = to_pixels(data, _THUMBNAIL, max_pixels=self._settings.max_image_pixels, name=redact(source))
        buffer = io.BytesIO()
        Image.fromarray(pixels).save(buffer, "JPEG", quality=80)
        return buffer.getvalue()

    async def aclose(self) -> None:
        await self._fetcher.close()
        self._stores.close()


def _container(source: str) -> str | None:
    """The FILE of a source in the form FILE#MEMBER or FILE#ROW."""
    files = (source[: found.start()] for found in re.finditer("#", source) if source.startswith(("/", "s3://")))
    return next(
        (each for each in files if archives.is_archive(each) or manifests.suffix(each) in manifests.SUFFIXES), None
    )
