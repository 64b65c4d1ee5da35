"""`python -m inferq_models.prepare JOB.json`: from an upload's staged files to checked versions.

It runs in a process of its own, so that a model that crashes ONNX Runtime or fills the memory takes no worker with it.
"""

import os
import sys
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel

from inferq.errors import InferqError
from inferq.home import write_whole
from inferq.specs import Frozen, ModelSpec
from inferq.uploads import PREPROCESS_FILE, SAMPLES_FOLDER, SOURCE_FOLDER, UploadOptions
from inferq_models import localise, pooling, precision, sources
from inferq_models.assemble import assemble, with_options
from inferq_models.draft import Draft, Prepared
from inferq_models.faults import writing
from inferq_models.files import list_files, place, read_json, refuse, too_large
from inferq_models.pipelines.assemble import assemble as assemble_pipeline
from inferq_models.pipelines.drafts import PipelineDraft, in_order
from inferq_models.pipelines.python import forbidden
from inferq_models.pipelines.rehearsal import Rehearsal
from inferq_models.runner import Device

RESULT = "result.json"


class Job(Frozen):
    name: str
    staging: Path
    out: Path
    hub: str | None = None
    options: UploadOptions = UploadOptions()
    max_bytes: int = 32 * 2**30
    threads: int = 1
    allow_python: bool = False
    catalog: dict[str, ModelSpec] = {}
    """The stored versions, under every name, NAME:VERSION and alias, for the steps of ensembles."""


class _Success(BaseModel):
    models: list[Prepared]


class _Failure(BaseModel):
    error: dict[str, str]


def prepare(job: Job) -> list[Prepared]:
    """The versions to commit, the one that the caller named first. Their folders lie under `job.out`."""
    job.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=job.out, ignore_cleanup_errors=True) as temporary:
        scratch = Path(temporary)
        drafts = _numbered(_drafts(job, scratch), job.options.version)
        for draft in drafts:
            if isinstance(draft, PipelineDraft) and draft.platform == "python" and not job.allow_python:
                raise forbidden(draft.name)
        rehearsal = Rehearsal(drafts, job.catalog, scratch, Device(threads=job.threads))
        prepared = {}
        for index in in_order(drafts):
            draft, folder = drafts[index], job.out.resolve() / str(index)
            try:
                spec = _prepare_one(job, draft, folder, scratch / str(index), rehearsal)
            except InferqError as error:
                which = f"{draft.name}/{draft.version}: " if len(drafts) > 1 and draft.version else ""
                raise InferqError(error.code, which + error.message) from None
            rehearsal.add(index, spec, folder)
            prepared[index] = Prepared(folder=folder, version=draft.version, spec=spec)
    return [prepared[index] for index in sorted(prepared)]


def _drafts(job: Job, scratch: Path) -> list[Draft]:
    source = job.staging / SOURCE_FOLDER
    if job.hub:
        source = scratch / SOURCE_FOLDER
        for name, path in localise.from_hub(job.hub, None).items():
            place(path, source / name)
    if sum((source / name).stat().st_size for name in list_files(source)) > job.max_bytes:
        raise too_large(f"The source of {job.name}", job.max_bytes)
    given = job.staging / PREPROCESS_FILE
    return sources.drafts(job.name, source, read_json(given) if given.is_file() else None, scratch, job.max_bytes)


def _numbered(drafts: list[Draft], version: int | None) -> list[Draft]:
    if version is None:
        return drafts
    name, count = Counter(each.name for each in drafts).most_common(1)[0]
    if count > 1:
        raise refuse(f"--version gives one number, and the version_policy of {name} picks {count} versions. Drop one.")
    return [replace(each, version=version) for each in drafts]


def _prepare_one(job: Job, draft: Draft, folder: Path, scratch: Path, rehearsal: Rehearsal) -> ModelSpec:
    options = UploadOptions(pool=job.options.pool) if draft.companion else job.options
    samples = None if draft.companion else job.staging / SAMPLES_FOLDER
    if isinstance(draft, PipelineDraft):
        return assemble_pipeline(draft, options, folder, samples, rehearsal)
    draft = pooling.add_output(with_options(draft, options), scratch / "pooled")
    device = Device(threads=job.threads)
    if options.precision:
        draft = precision.reduce(draft, options, samples, scratch, device)
    return assemble(draft, folder, samples, device)[0]


def main(job_file: Path) -> int:
    """The exit status. A fault of this machine's is reported as `unavailable`, or else by EX_TEMPFAIL."""
    job = Job.model_validate_json(job_file.read_bytes())
    result: BaseModel
    try:
        with writing(job.out):
            result = _Success(models=prepare(job))
    except InferqError as error:
        result = _Failure(error={"code": error.code, "message": error.message})
    try:
        write_whole(job.out / RESULT, result.model_dump_json().encode())
    except OSError:
        return os.EX_TEMPFAIL
    return 0


if __name__ == "__main__":
    os._exit(main(Path(sys.argv[1])))  # A Python model may have left threads running.
