"""Decides what an output already holds, and whether a call may add to it."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping

from inferq.display import printable
from inferq.errors import InferqError
from inferq.runs import sharding
from inferq.runs.input.rows import CHUNK_BYTES
from inferq.runs.input.sources import Sources
from inferq.runs.options import Options
from inferq.runs.output import failures
from inferq.runs.output.folder import EMBEDDINGS, METADATA, Folder
from inferq.runs.output.state import Finished, RunFile, finished_parts
from inferq.runs.sharding import Shard, Sharder
from inferq.specs import ModelSpec, split_ref
from inferq.texts import prompt_for

Resolve = Callable[[str | None], Awaitable[ModelSpec]]


def refusal(folder: Folder, difference: str) -> InferqError:
    return InferqError(
        "conflict",
        f"{printable(folder.where, 300)} holds {difference}. Nothing was changed: choose another output, or remove it.",
    )


def _prompt(spec: ModelSpec, options: Options) -> str | None:
    if options.text_column is None:
        if spec.text and not spec.image:
            raise InferqError("bad_input", f"{spec.ref} takes text, not images. Name the texts with --text-column.")
        return None
    return prompt_for(spec.text_half(), options.prompt)


def new_run(run_id: str, sources: Sources, spec: ModelSpec, options: Options) -> RunFile:
    prompt = _prompt(spec, options)
    half = spec if prompt is None else spec.text_half()
    output = spec.image_output(options.output) if prompt is None else half.embedding_output(options.output)
    shape = half.embedding_shape(output)
    if not options.per_image and (shape is None or -1 in shape):
        raise InferqError(
            "bad_input", f"The embeddings of {spec.ref} vary in shape, so they cannot share a file. Use --per-image."
        )
    first, most = sharding.part_rows(half, shape)
    return RunFile(
        id=run_id,
        model=spec.name,
        version=spec.version,
        fingerprint=spec.fingerprint,
        output=output,
        prompt=prompt,
        per_image=options.per_image,
        shape=shape,
        sources=sources.label,
        manifest_folders=tuple(sources.manifest_folders),
        first_part_rows=first,
        max_part_rows=most,
        chunk_bytes=CHUNK_BYTES,
        created=time.time(),
    )


async def check_unused(folder: Folder) -> None:
    if await folder.names(EMBEDDINGS) or await folder.names(METADATA) or await finished_parts(folder):
        raise refusal(folder, f"files in {EMBEDDINGS}/ or {METADATA}/, but no run.json that says what they are")
    await failures.check_replaceable(folder, has_run=False)


async def same_model(folder: Folder, run: RunFile, options: Options, resolve: Resolve) -> ModelSpec:
    """The version that began the run, even if a newer one has been added since."""
    if (options.text_column is None) != (run.prompt is None):
        raise refusal(folder, f"a run of {run.noun}s")
    if options.model not in (None, run.model, run.ref):
        asked = await resolve(options.model)
        if asked.name != run.model or (split_ref(options.model or "")[1] and asked.version != run.version):
            raise refusal(folder, f"a run of {run.ref}, not of {asked.ref}")
    try:
        spec = await resolve(run.ref)
    except InferqError as error:
        raise (
            refusal(folder, f"a run of {run.ref}, which this deployment lacks")
            if error.code == "unknown_model"
            else error
        ) from None
    if spec.fingerprint != run.fingerprint:
        raise refusal(folder, f"a run of another {run.ref}, with other weights, preprocessing or precision")
    if options.output not in (None, run.output):
        raise refusal(folder, f"a run of the model's output {run.output}")
    if _prompt(spec, options) != run.prompt:
        raise refusal(folder, f"a run with the prompt {printable(run.prompt or '', 200)!r}")
    if options.per_image != run.per_image:
        raise refusal(folder, f"a run made {'with' if run.per_image else 'without'} --per-image")
    return spec


def check_shard(folder: Folder, run: RunFile, shard: Shard, finished: Mapping[int, Finished]) -> None:
    if shard.part in finished and not shard.matches(finished[shard.part]):
        last = shard.first + max(len(shard.entries), finished[shard.part].rows) - 1
        raise refusal(
            folder, f"a run of other input ({run.sources}): something in rows {shard.first:,} to {last:,} differs"
        )


async def check_input(
    folder: Folder, run: RunFile, sources: Sources, finished: Mapping[int, Finished]
) -> dict[int, int]:
    """Reads the input as far as the output has a record of it, and raises unless they agree.

    Answers the parts that must be written again, each with the number of its vectors that still hold.
    """
    shards, last = Sharder(sources.chunks(run.chunk_bytes), run, finished), max(finished, default=-1)
    outdated = {}
    while (run.input_digest or shards.parts <= last) and (shard := await asyncio.to_thread(shards.next)):
        check_shard(folder, run, shard, finished)
        if (own := finished.get(shard.part)) and shard.outdates(own, run):
            outdated[shard.part] = len(shard.unchanged_rows(own, run))
    if shards.parts <= last or run.input_digest not in (None, shards.digest):
        count = f"{run.counts.rows:,} rows" if run.counts.rows else "more rows"
        difference = "other rows" if run.counts.rows == shards.rows else f"{count}, and this input has {shards.rows:,}"
        raise refusal(folder, f"a run of other input ({run.sources}): it had {difference}")
    return outdated
