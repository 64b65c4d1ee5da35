"""The client's calls on models: upload, look up, download, alias and remove."""

import asyncio
import hashlib
import os
import shutil
import tarfile
import tempfile
from collections.abc import Mapping
from importlib.metadata import entry_points
from pathlib import Path

from pydantic import ValidationError

from inferq import messages, uploads
from inferq.deployment import Connect, Deployment
from inferq.display import printable, size
from inferq.errors import InferqError
from inferq.jobs import AsyncJob, Uploaded
from inferq.jobstore.submitter import NewJob
from inferq.specs import ModelSpec, Pooling, PrecisionChoice, check_name
from inferq.storage.layout import Layout
from inferq.storage.s3 import Storage
from inferq.submission.submit import STAGING_SECONDS
from inferq.tensors import Array
from inferq.uploads import ModelConfig, UploadOptions

Location = str | os.PathLike[str]


class AsyncModels:
    def __init__(self, connect: Connect) -> None:
        self._connect = connect

    async def upload(
        self,
        name: str,
        source: Location,
        *,
        version: int | None = None,
        config: ModelConfig | None = None,
        preprocess: Location | None = None,
        precision: PrecisionChoice | None = None,
        samples: Location | None = None,
        max_batch: int | None = None,
        embedding_output: str | None = None,
        pooling: Pooling | None = None,
        normalize: bool | None = None,
        pool: str | None = None,
        trust_pickle: bool = False,
        example_inputs: Mapping[str, Array] | None = None,
    ) -> AsyncJob[Uploaded]:
        """Stages a file, a folder or `hf:REPO`. A worker then checks it, makes a trial run and commits the version."""
        deployment = self._connect()
        try:
            options = UploadOptions(
                version=version,
                config=config,
                precision=precision,
                max_batch=max_batch,
                embedding_output=embedding_output,
                pooling=pooling,
                normalize=normalize,
                pool=pool,
            )
        except ValidationError as error:
            problem = error.errors()[0]
            raise InferqError("bad_input", f"The option {problem['loc'][0]} is wrong: {problem['msg']}.") from None
        limit = deployment.settings.max_model_bytes
        check_name(name)
        with tempfile.TemporaryDirectory(prefix="inferq-") as scratch:

            def gather() -> tuple[dict[str, Path], str | None]:
                own = _source_files(source, Path(scratch), trust_pickle, example_inputs)
                files = {f"{uploads.SOURCE_FOLDER}/{each}": path for each, path in own.items()}
                if preprocess is not None:
                    files[uploads.PREPROCESS_FILE] = _existing(preprocess)
                if samples is not None:
                    files |= {f"{uploads.SAMPLES_FOLDER}/{each}": path for each, path in _walk(samples).items()}
                if (total := sum(path.stat().st_size for path in files.values())) > limit:
                    raise InferqError(
                        "too_large",
                        f"{source} takes {size(total)}; the limit is {size(limit)} (INFERQ_MAX_MODEL_BYTES).",
                    )
                return files, None if own else str(source).removeprefix("hf:")

            files, hub = await asyncio.to_thread(gather)
            job_id = await submit_upload(deployment, name, files, hub, options, printable(str(source), 300))
        return AsyncJob(self._connect, job_id)

    async def get(self, model: str) -> ModelSpec:
        """The version that a name, NAME:VERSION or an alias means now."""
        return await self._connect().catalog.resolve(model)

    async def labels(self, model: str) -> dict[str, list[str]]:
        """The names of the classes, for each output that has them."""
        catalog, spec = self._connect().catalog, await self.get(model)
        return {each.name: found for each in spec.outputs if (found := await catalog.labels(spec, each.name))}

    async def aliases(self) -> dict[str, str]:
        """Each alias with its target."""
        return (await self._connect().catalog.contents())[1]

    async def alias(self, name: str, target: str) -> None:
        """Makes `name` mean `target`, for jobs submitted from now on."""
        await self._connect().catalog.alias(name, target)

    async def remove(self, model: str) -> None:
        """Removes an alias, NAME:VERSION, or all versions of NAME. Raises `conflict` while anything needs them."""
        await self._connect().catalog.remove(model)

    async def download(self, model: str, folder: Location = ".", *, extract: bool = False) -> Path:
        """Writes `NAME.tar.gz` in `folder` or, with `extract`, the Triton model folder `NAME` that it holds."""
        deployment, spec = self._connect(), await self.get(model)
        target = Path(folder, spec.name if extract else f"{spec.name}.tar.gz")
        if extract and (target / str(spec.version)).exists():
            raise InferqError("conflict", f"{target / str(spec.version)} exists already. Choose another folder.")
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".inferq-", dir=target.parent) as scratch:
            root = Path(scratch, spec.name)
            for name in spec.files:
                await fetch_file(deployment.storage, deployment.layout, spec, name, root / spec.path_of(name))
            (root / str(spec.version)).mkdir(exist_ok=True)
            await asyncio.to_thread(_move if extract else _archive, root, target)
        return target

    async def list(self) -> list[ModelSpec]:
        """Every version of every model."""
        return (await self._connect().catalog.contents())[0]


async def submit_upload(
    deployment: Deployment, name: str, files: Mapping[str, Path], hub: str | None, options: UploadOptions, source: str
) -> str:
    """Stages `files` as they are, and answers the id of the job that adds them."""
    job_id, route = deployment.new_id(), deployment.upload_route(name, options.pool)
    await deployment.jobs.note_staging([job_id], STAGING_SECONDS)
    for each, path in files.items():
        await deployment.storage.upload(deployment.layout.staging(job_id) + each, path)
    request = messages.UploadRequest(name, list(files), hub, options.as_json())
    await deployment.submitter.submit([NewJob(job_id, route, messages.encode(request), source)])
    return job_id


def is_whole(spec: ModelSpec, name: str, path: Path) -> bool:
    """Whether `path` holds exactly that file of the version."""
    expected = spec.files[name]
    if not path.is_file() or path.stat().st_size != expected.size:
        return False
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == expected.sha256


async def fetch_file(storage: Storage, layout: Layout, spec: ModelSpec, name: str, path: Path) -> None:
    """Downloads one file of a version. It appears only once its hash has been checked."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InferqError("bad_model", f"{spec.ref} lists the file {name!r}, which lies outside its folder.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with partial.open("wb") as file:
            await storage.download(layout.model(spec.ref) + name, file)
        if not await asyncio.to_thread(is_whole, spec, name, partial):
            raise InferqError("bad_model", f"{name} of {spec.ref} is damaged in S3. Upload the model as a new version.")
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _move(root: Path, target: Path) -> None:
    shutil.copytree(root, target, copy_function=os.replace, dirs_exist_ok=True)


def _archive(root: Path, target: Path) -> None:
    partial = root.with_name(target.name)
    with tarfile.open(partial, "w:gz", compresslevel=1) as archive:  # weights barely compress at any level
        archive.add(root, root.name)
    partial.replace(target)


def _source_files(
    source: Location, scratch: Path, trust_pickle: bool, example_inputs: Mapping[str, Array] | None
) -> dict[str, Path]:
    """The files to stage; none for a hub repository that is left to the worker."""
    for plugin in entry_points(group="inferq.models", name="localise"):
        found: dict[str, Path] = plugin.load()(
            os.fspath(source), scratch, trust_pickle=trust_pickle, example_inputs=example_inputs
        )
        return found
    return {} if str(source).startswith("hf:") else _walk(source)


def _existing(location: Location) -> Path:
    if not Path(location).exists():
        raise InferqError("bad_input", f"{printable(str(location))} does not exist.")
    return Path(location)


def _walk(location: Location) -> dict[str, Path]:
    root = _existing(location)
    if not root.is_dir():
        return {root.name: root}
    files = {path.relative_to(root).as_posix(): path for path in sorted(root.rglob("*")) if path.is_file()}
    if not (visible := {name: path for name, path in files.items() if "/." not in f"/{name}"}):
        raise InferqError("bad_input", f"{printable(str(location))} is an empty folder.")
    return visible
