"""A run's output, on disk or in S3: the names of its files, and access to them."""

import asyncio
import contextlib
import errno
import itertools
import os
import re
import shutil
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Protocol

from inferq.display import printable
from inferq.errors import InferqError
from inferq.host.home import write_whole
from inferq.storage.layout import Layout, split_uri
from inferq.storage.s3 import Storage

RUN_FILE = "run.json"
FAILURES = "failures.csv"
EMBEDDINGS = "embeddings"
METADATA = "metadata"
MARKERS = ".parts"
STALE_FILE = "stale.csv"
REMOVED = "removed"
UPDATE = ".update"

Put = Callable[[str, bytes], Awaitable[None]]


def embeddings_file(part: int) -> str:
    return f"{EMBEDDINGS}/part-{part:06}.npy"


def metadata_file(part: int) -> str:
    return f"{METADATA}/part-{part:06}.parquet"


def marker_file(part: int) -> str:
    return f"{MARKERS}/{part:06}.json"


def journal_file(part: int, name: str) -> str:
    return f"{MARKERS}/{part:06}-{name}.journal"


def part_of(name: str) -> int | None:
    """The number in the name of a part's embeddings or metadata."""
    found = re.search(r"part-(\d+)", name)
    return int(found[1]) if found and name in (embeddings_file(int(found[1])), metadata_file(int(found[1]))) else None


def row_of(name: str) -> int | None:
    """The row in the name of a single image's embedding."""
    found = re.fullmatch(rf"{EMBEDDINGS}/(\d{{9,}})-[\w-]*\.npy", name)
    return int(found[1]) if found else None


class Staging:
    """A run's files in the deployment's bucket, which go when the run ends."""

    def __init__(self, layout: Layout, run: str) -> None:
        self.root = layout.staging(run)

    def out_of(self, name: str) -> str:
        return f"{self.root}out/{name}"

    def rows(self, attempt: str, part: int) -> str:
        return f"{self.root}in/{attempt}/{part}.rows"

    def pack(self, attempt: str, part: int) -> str:
        return f"{self.root}in/{attempt}/{part}.pack"

    def checkpoint(self, part: int, digest: str) -> str:
        return f"{self.root}checkpoints/{part}-{digest}"


class Folder(Protocol):
    where: str

    async def get(self, name: str) -> bytes | None: ...
    async def put(self, name: str, data: bytes) -> None: ...
    async def upload(self, name: str, path: Path) -> None: ...
    async def delete(self, name: str) -> None: ...
    async def delete_folder(self, subfolder: str) -> None: ...
    async def copy(self, source: str, name: str) -> None: ...
    def sub(self, subfolder: str) -> Folder: ...
    async def names(self, subfolder: str) -> list[str]: ...
    async def start(self, name: str, length: int) -> bytes | None: ...
    def sizes(self, subfolder: str) -> AsyncIterator[tuple[str, int]]: ...


class S3Folder:
    """A worker gives its own `put`, and a `check` that raises once it may no longer change the folder."""

    def __init__(
        self, storage: Storage, where: str, put: Put | None = None, check: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        self.where = where
        self._storage = storage
        self._put = put or storage.put
        self._check = check or (lambda: asyncio.sleep(0))

    def sub(self, subfolder: str) -> S3Folder:
        return S3Folder(self._storage, f"{self.where}{subfolder}/", self._put, self._check)

    async def copy(self, source: str, name: str) -> None:
        await self._check()
        await self._storage.copy(self.where + source, self.where + name)

    async def delete_folder(self, subfolder: str) -> None:
        await self._check()
        await self._storage.delete_folder(f"{self.where}{subfolder}/")

    async def get(self, name: str) -> bytes | None:
        return await self._storage.get(self.where + name)

    async def put(self, name: str, data: bytes) -> None:
        await self._put(self.where + name, data)

    async def upload(self, name: str, path: Path) -> None:
        await self._storage.upload(self.where + name, path)

    async def delete(self, name: str) -> None:
        await self._check()
        await self._storage.delete(self.where + name)

    async def names(self, subfolder: str) -> list[str]:
        return await self._storage.children(f"{self.where}{subfolder}/")

    async def start(self, name: str, length: int) -> bytes | None:
        stored = await self._storage.head(self.where + name)
        if stored is None:
            return None
        return await self._storage.get_range(stored.uri, 0, min(length, stored.size)) if stored.size else b""

    async def sizes(self, subfolder: str) -> AsyncIterator[tuple[str, int]]:
        async for stored in self._storage.objects(f"{self.where}{subfolder}/"):
            yield stored.uri.removeprefix(self.where), stored.size


class LocalFolder:
    def __init__(self, where: str) -> None:
        self.where = where
        self.path = Path(where)

    def sub(self, subfolder: str) -> LocalFolder:
        return LocalFolder(str(self.path / subfolder))

    async def copy(self, source: str, name: str) -> None:
        """No file is ever changed in place, so a link will do where the file system has them."""

        def link() -> None:
            target = self.path / name
            target.parent.mkdir(exist_ok=True)
            (partial := target.with_name(f".writing-{target.name}")).unlink(missing_ok=True)
            try:
                partial.hardlink_to(self.path / source)
            except OSError:
                return write_whole(target, (self.path / source).read_bytes())
            partial.replace(target)
            return partial.unlink(missing_ok=True)  # It stays if the two were one file already.

        await self._do(link)

    async def delete_folder(self, subfolder: str) -> None:
        if (self.path / subfolder).is_dir():
            await self._do(lambda: shutil.rmtree(self.path / subfolder))

    async def get(self, name: str) -> bytes | None:
        return await self.start(name, -1)

    async def start(self, name: str, length: int) -> bytes | None:
        def read() -> bytes | None:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError), (self.path / name).open("rb") as file:
                return file.read(length)
            return None

        return await self._do(read)

    async def put(self, name: str, data: bytes) -> None:
        await self._do(lambda: write_whole(self.path / name, data))

    async def upload(self, name: str, path: Path) -> None:
        def copy() -> None:
            (self.path / MARKERS).mkdir(exist_ok=True)
            with path.open("rb") as source, (self.path / MARKERS / f".writing-{name}").open("wb") as file:
                shutil.copyfileobj(source, file)
                file.flush()
                os.fsync(file.fileno())
            Path(file.name).replace(self.path / name)

        await self._do(copy)

    async def delete(self, name: str) -> None:
        await self._do(lambda: (self.path / name).unlink(missing_ok=True))

    async def names(self, subfolder: str) -> list[str]:
        folder = self.path / subfolder
        return await self._do(lambda: [each.name for each in folder.iterdir()] if folder.is_dir() else [])

    async def sizes(self, subfolder: str) -> AsyncIterator[tuple[str, int]]:
        def size(name: str) -> int:
            with contextlib.suppress(FileNotFoundError):
                return (self.path / name).stat().st_size
            return 0

        found = ((name, size(name)) for name in map(f"{subfolder}/".__add__, await self.names(subfolder)))
        while some := await self._do(lambda: list(itertools.islice(found, 1000))):
            for each in some:
                yield each

    async def remove_partial_files(self) -> None:
        """Frees the room that writes took before a kill or a full disk ended them."""
        for subfolder in (".", EMBEDDINGS, METADATA, MARKERS):
            for name in await self.names(subfolder):
                if name.startswith(".writing-"):
                    await self.delete(f"{subfolder}/{name}")

    async def _do[T](self, action: Callable[[], T]) -> T:
        try:
            return await asyncio.to_thread(action)
        except OSError as error:
            raise self.failure(error) from None

    def failure(self, error: OSError) -> InferqError:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = " Make room there, then repeat the command." if full else ""
        return InferqError(
            "bad_input", f"The folder {printable(self.where, 300)} cannot be used: {error.strerror}.{remedy}"
        )


def locate(out: str | os.PathLike[str]) -> str:
    """The one spelling of an output: an `s3://` prefix that ends in a slash, or a real path."""
    text = os.fspath(out)
    if not text.startswith("s3://"):
        if not text or "://" in text or text.startswith("s3:/"):
            raise InferqError(
                "bad_input", f"The output is a folder or an s3:// prefix; given: {printable(text, 300)!r}."
            )
        return str(Path(text).expanduser().resolve())
    bucket, key = split_uri(text.rstrip("/"))
    if not bucket or (key and {"", ".", ".."} & set(key.split("/"))):
        raise InferqError("bad_input", f"{printable(text, 300)} is not of the form s3://bucket/folder.")
    return text.rstrip("/") + "/"


def open_folder(where: str, storage: Callable[[], Storage]) -> Folder:
    """`where` comes from `locate`."""
    return S3Folder(storage(), where) if where.startswith("s3://") else LocalFolder(where)


def check_writable(out: str, layout: Layout, output_allow: tuple[str, ...]) -> None:
    """Raises unless a worker with this INFERQ_OUTPUT_ALLOW may write a run to `out`."""
    allowed = [layout.runs, *(prefix.rstrip("/") + "/" for prefix in output_allow if prefix.startswith("s3://"))]
    if not locate(out).startswith(tuple(allowed)):
        raise InferqError(
            "forbidden",
            f"Workers may not write to {printable(out, 300)}. Choose a prefix under {' or '.join(allowed)}, "
            "or add it to the workers' INFERQ_OUTPUT_ALLOW.",
        )
