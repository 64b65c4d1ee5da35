"""`python -m inferq_models.upload JOB.json`: from an upload's staged files to checked versions.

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
from inferq.host.home import write_whole
from inferq.specs import TOWER, Frozen, ModelSpec
from inferq.uploads import PREPROCESS_FILE, SAMPLES_FOLDER, SOURCE_FOLDER, UploadOptions
from inferq_models.faults import writing
from inferq_models.formats.declared import SAMPLES, Candidate, Prepared
from inferq_models.formats.files import list_files, place, read_json, refuse, too_large
from inferq_models.pipelines.python import forbidden
from inferq_models.runtime.backend import Device
from inferq_models.upload import embedding_output, gather, precision, recognise, text_samples
from inferq_models.upload.assemble import assemble, with_options
from inferq_models.upload.pipeline_assemble import assemble as assemble_pipeline
from inferq_models.upload.pipeline_candidate import PipelineCandidate, in_order
from inferq_models.upload.rehearsal import Rehearsal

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
        candidates = _numbered(_candidates(job, scratch), job.options.version)
        for candidate in candidates:
            if isinstance(candidate, PipelineCandidate) and candidate.platform == "python" and not job.allow_python:
                raise forbidden(candidate.name)
        rehearsal = Rehearsal(candidates, job.catalog, scratch, Device(threads=job.threads))
        prepared = {}
        for index in in_order(candidates):
            candidate, folder = candidates[index], job.out.resolve() / str(index)
            try:
                spec = _prepare_one(job, candidate, folder, scratch / str(index), rehearsal)
            except InferqError as error:
                which = f"{candidate.name}/{candidate.version}: " if len(candidates) > 1 and candidate.version else ""
                raise InferqError(error.code, which + error.message) from None
            rehearsal.add(index, spec, folder)
            prepared[index] = Prepared(folder=folder, version=candidate.version, spec=spec)
    return [prepared[index] for index in sorted(prepared)]


def _candidates(job: Job, scratch: Path) -> list[Candidate]:
    source = job.staging / SOURCE_FOLDER
    if job.hub:
        source = scratch / SOURCE_FOLDER
        for name, path in gather.from_hub(job.hub, None).items():
            place(path, source / name)
    if sum((source / name).stat().st_size for name in list_files(source)) > job.max_bytes:
        raise too_large(f"The source of {job.name}", job.max_bytes)
    given = job.staging / PREPROCESS_FILE
    return recognise.candidates(job.name, source, read_json(given) if given.is_file() else None, scratch, job.max_bytes)


def _numbered(candidates: list[Candidate], version: int | None) -> list[Candidate]:
    if version is None:
        return candidates
    name, count = Counter(each.name for each in candidates).most_common(1)[0]
    if count > 1:
        raise refuse(f"--version gives one number, and the version_policy of {name} picks {count} versions. Drop one.")
    return [replace(each, version=version) for each in candidates]


def _prepare_one(job: Job, candidate: Candidate, folder: Path, scratch: Path, rehearsal: Rehearsal) -> ModelSpec:
    options = UploadOptions(pool=job.options.pool) if candidate.companion else job.options
    samples = None if candidate.companion else job.staging / SAMPLES_FOLDER
    if isinstance(candidate, PipelineCandidate):
        return assemble_pipeline(candidate, options, folder, samples, rehearsal)
    return _prepare_graph(candidate, options, samples, folder, scratch, Device(threads=job.threads))


def _prepare_graph(
    candidate: Candidate, options: UploadOptions, given: Path | None, folder: Path, scratch: Path, device: Device
) -> ModelSpec:
    tower = None
    if candidate.tower:
        shared = UploadOptions(**options.model_dump(include={"precision", "max_batch", "normalize"}))
        tower = _prepare_graph(candidate.tower, shared, given, folder / TOWER, scratch / TOWER, device)
    own = candidate.graph.parent / SAMPLES  # A version that was downloaded brings them.
    candidate = embedding_output.add_output(with_options(candidate, options), scratch / "pooled")
    candidate = text_samples.with_samples(candidate, given)
    samples = given if given and not candidate.declared.parameters.text else None
    if list_files(own) and not (given and list_files(given)):
        samples = own
    if options.precision:
        candidate = precision.reduce(candidate, options, samples, scratch, device)
    return assemble(candidate, folder, samples, device, tower)[0]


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
