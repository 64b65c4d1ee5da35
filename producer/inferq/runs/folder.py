"""A run's output, on disk or in S3: the names of its files, and access to them."""

import asyncio
import os
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Protocol

from inferq.errors import InferqError
from inferq.home import write_whole
from inferq.storage.layout import Layout, split_uri
from inferq.storage.s3 import Storage
from inferq.text import printable

RUN_FILE = "run.json"
FAILURES = "failures.csv"
EMBEDDINGS = "embeddings"
METADATA = "metadata"
MARKERS = ".parts"

Put = Callable[[str, bytes], Awaitable[None]]


def embeddings_file(part: int) -> str:
    return f"{EMBEDDINGS}/part-{part:06}.npy"


def metadata_file(part: int) -> str:
    return f"{METADATA}/part-{part:06}.parquet"


def marker_file(part: int) -> str:
    return f"{MARKERS}/{part:06}.json"


class Staging:
    """A run's files in the deployment's bucket, which go when the run ends."""

    def __init__(self, layout: Layout, run: str) -> None:
        self.root = layout.staging(run)
        self.out = f"{self.root}out/"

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
    async def names(self, subfolder: str) -> list[str]: ...


class S3Folder:
    def __init__(self, storage: Storage, where: str, put: Put | None = None) -> None:
        self.where = where
        self._storage = storage
        self._put = put or storage.put

    async def get(self, name: str) -> bytes | None:
        return await self._storage.get(self.where + name)

    async def put(self, name: str, data: bytes) -> None:
        await self._put(self.where + name, data)

    async def upload(self, name: str, path: Path) -> None:
        await self._storage.upload(self.where + name, path)

    async def delete(self, name: str) -> None:
        await self._storage.delete(self.where + name)

    async def names(self, subfolder: str) -> list[str]:
        return await self._storage.children(f"{self.where}{subfolder}/")


class LocalFolder:
    def __init__(self, where: str) -> None:
        self.where = where
        self.path = Path(where)

    async def get(self, name: str) -> bytes | None:
        try:
            return await asyncio.to_thread((self.path / name).read_bytes)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise self.failure(error) from None

    async def put(self, name: str, data: bytes) -> None:
        await self._change(lambda: write_whole(self.path / name, data))

    async def upload(self, name: str, path: Path) -> None:
        await self._change(lambda: Path(shutil.copyfile(path, self.path / MARKERS / name)).replace(self.path / name))

    async def delete(self, name: str) -> None:
        await self._change(lambda: (self.path / name).unlink(missing_ok=True))

    async def names(self, subfolder: str) -> list[str]:
        folder = self.path / subfolder
        return await asyncio.to_thread(lambda: [each.name for each in folder.iterdir()] if folder.is_dir() else [])

    async def _change(self, action: Callable[[], object]) -> None:
        try:
            await asyncio.to_thread(action)
        except OSError as error:
            raise self.failure(error) from None

    def failure(self, error: OSError) -> InferqError:
        return InferqError("bad_input", f"The folder {printable(self.where, 300)} cannot be used: {error.strerror}.")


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
