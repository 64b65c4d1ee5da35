"""Checks a model in a process of its own, then commits it to the catalog."""

import asyncio
import contextlib
import errno
import json
import os
import shutil
import sys
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any

from inferq.deployment import Deployment, default_upload
from inferq.display import exit_status, printable
from inferq.errors import InferqError, TooNew, WorkerFault
from inferq.messages import UploadRequest
from inferq.specs import check_name
from inferq.storage.failures import Missing
from inferq.uploads import UploadOptions
from inferq_models.formats.declared import Prepared
from inferq_worker.host.die_with_parent import tied
from inferq_worker.uploads.commit import commit

_BAD_NAME = (errno.ENAMETOOLONG, errno.EEXIST, errno.EISDIR, errno.ENOTDIR)


class Uploader:
    def __init__(self, deployment: Deployment, threads: int) -> None:
        self._deployment = deployment
        self._threads = threads
        self._scratch = deployment.settings.home / "cache" / "scratch"
        self._one_at_a_time = asyncio.Lock()

    async def add_default(self, name: str) -> None:
        async def check_absent() -> None:
            if await self._deployment.catalog.find(f"{name}:1"):
                raise InferqError("conflict", f"{name}:1 exists.")

        # Every worker builds the same files, so they may all claim the version under one name.
        await self.add(default_upload(name), name, check_absent)

    async def add(self, request: UploadRequest, owner: str, check: Callable[[], Awaitable[None]]) -> list[str]:
        """Answers each NAME:VERSION that it added. `check` raises once `owner` has no right to go on."""
        if unknown := sorted(request.options.keys() - UploadOptions.model_fields.keys()):
            raise TooNew(f"The upload has the option {unknown[0]!r}, which this inferq does not know.")
        async with self._one_at_a_time, self._workspace() as folder:
            await check()
            await self._download(request, owner, folder / "staging")
            return await commit(self._deployment, await self._prepare(request, folder), owner, check)

    @contextlib.asynccontextmanager
    async def _workspace(self) -> AsyncIterator[Path]:
        try:
            self._scratch.mkdir(parents=True, exist_ok=True)
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            try:
                yield folder
            finally:
                await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
        except OSError as error:
            raise WorkerFault(f"The worker cannot work in {self._scratch}: {error.strerror}.") from None

    def prune_scratch(self) -> None:
        """Removes what killed workers left."""
        for folder in self._scratch.glob("*"):
            if time.time() - folder.stat().st_mtime > 3600 + 2 * self._deployment.settings.job_seconds:
                shutil.rmtree(folder, ignore_errors=True)

    async def _download(self, request: UploadRequest, owner: str, folder: Path) -> None:
        folder.mkdir()
        for name in request.files:
            path = folder / name
            if not path.resolve().is_relative_to(folder.resolve()):
                raise InferqError("bad_model", f"The file {printable(name, 200)} lies outside the model's folder.")
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    await self._deployment.storage.download(self._deployment.layout.staging(owner) + name, file)
            except Missing:
                raise InferqError("bad_model", "The staged files are gone. Upload the model again.") from None
            except OSError as error:
                if error.errno not in _BAD_NAME:
                    raise
                raise InferqError(
                    "bad_model", f"{printable(name, 200)} cannot name a file: {error.strerror}."
                ) from None

    async def _catalog(self) -> dict[str, Any]:
        """Every version, under all that means it now."""
        specs, aliases = await self._deployment.catalog.contents()
        known = {
            ref: spec.model_dump(mode="json", exclude={"files"})
            for spec in sorted(specs, key=lambda each: each.version)
            for ref in (spec.name, spec.ref)
        }
        return known | {alias: known[target] for alias, target in aliases.items() if target in known}

    async def _prepare(self, request: UploadRequest, folder: Path) -> list[Prepared]:
        settings = self._deployment.settings
        job = {
            "name": check_name(request.name),
            "staging": str(folder / "staging"),
            "hub": request.hub,
            "options": request.options,
            "max_bytes": settings.max_model_bytes,
            "out": str(folder / "out"),
            "threads": self._threads,
            "allow_python": settings.allow_python_models,
            "catalog": {} if request.hub else await self._catalog(),
        }
        (folder / "out").mkdir()
        (folder / "job.json").write_text(json.dumps(job))
        with (folder / "log").open("wb") as output:
            process = await asyncio.create_subprocess_exec(
                *tied(sys.executable, "-P", "-m", "inferq_models.upload", folder / "job.json"),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "CUDA_VISIBLE_DEVICES": ""},
            )
        try:
            async with asyncio.timeout(max(settings.job_seconds, 120)):
                status = await process.wait()
        except TimeoutError:
            raise InferqError("timeout", "Checking the model took longer than INFERQ_JOB_SECONDS allows.") from None
        finally:
            if process.returncode is None:
                process.kill()
        if status == os.EX_TEMPFAIL:
            raise WorkerFault(f"The worker cannot write to {self._scratch}. Is its disk full?")
        if status:
            cause = exit_status(status)
            last = (folder / "log").read_text(errors="replace").strip().rpartition("\n")[2]
            raise InferqError("bad_model", f"Checking the model ended its process with {cause}. {printable(last, 500)}")
        result = json.loads((folder / "out" / "result.json").read_text())
        if "error" in result:
            code, message = result["error"]["code"], result["error"]["message"]
            raise WorkerFault(message) if code == "unavailable" else InferqError(code, message)
        return [Prepared.model_validate(each) for each in result["models"]]
