"""Turns a candidate into a checked version: its folder of files and its spec."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from inferq.errors import InferqError, WorkerFault
from inferq.specs import TOWER, EmbeddingSpec, FileSpec, ModelSpec, Shape, check_name
from inferq.storage.layout import CONFIG, SPEC, TOMBSTONE
from inferq.tensors import Tensors, show_shape, to_npz
from inferq.uploads import PREPROCESS_FILE, UploadOptions
from inferq_models import samples
from inferq_models.formats import hf_processor, onnxfile, signature, triton_config
from inferq_models.formats.declared import ENTRY, SAMPLES, Candidate, Declared, Parameters
from inferq_models.formats.files import inside, place, refuse
from inferq_models.runtime.backend import Device
from inferq_models.runtime.pooling import extract, pooled_shape
from inferq_models.runtime.runner import OnnxRunner
from inferq_models.text.tokens import TOKENIZER
from inferq_models.upload import trial

USUAL_BATCH = 256
_RESERVED = (ENTRY, CONFIG, PREPROCESS_FILE, SPEC, TOMBSTONE)


def with_options(candidate: Candidate, options: UploadOptions) -> Candidate:
    declared = triton_config.override(candidate.declared, options.config) if options.config else candidate.declared
    chosen = options.model_dump(include={"embedding_output", "pooling", "normalize", "pool"}, exclude_none=True)
    max_batch = declared.max_batch if options.max_batch is None else options.max_batch
    return replace(candidate, declared=declared.but(max_batch=max_batch, parameters=declared.parameters.but(**chosen)))


def assemble(
    candidate: Candidate, folder: Path, samples_folder: Path | None, device: Device, tower: ModelSpec | None = None
) -> tuple[ModelSpec, trial.Trial]:
    """Checks the candidate, makes the trial run and fills `folder`, in which any `tower` lies already."""
    declared, parameters = candidate.declared, candidate.declared.parameters
    weights = _place_graph(candidate.graph, folder)
    spec = _describe(candidate)
    try:
        runner = OnnxRunner(spec, folder, device)
    except WorkerFault:
        raise
    except InferqError as error:
        raise refuse(error.message) from None

    spec = spec.but(max_batch=_batch_size(spec, declared))
    given = (samples.given(spec, samples_folder) if samples_folder else []) or candidate.samples
    result = trial.run(spec, runner.run, [given] if given else samples.made_up(spec, trial.ROWS), made_up=not given)
    if spec.max_batch and (mixing := trial.row_mixing(spec, runner.run, result)):
        if declared.max_batch:
            raise not_batchable(spec, mixing)
        spec = spec.but(max_batch=0)
    if spec.max_batch:
        spec = spec.but(
            inputs=signature.with_batch_axis(spec.inputs),
            outputs=signature.with_batch_axis(spec.outputs),
            queue_delay=declared.queue_delay,
        )
    if spec.image:
        spec = spec.but(embedding=embedding(spec, result.first, parameters))
    elif spec.text and not spec.text.reranks:
        output = spec.text.output
        spec = spec.but(embedding=EmbeddingSpec(output=output, shapes={output: result.first[output].shape[1:]}))

    spec = spec.but(trial_seconds=result.seconds, tower=tower)
    return _write(spec, candidate, folder, weights, given), result


def _place_graph(graph: Path, folder: Path) -> list[str]:
    files = onnxfile.with_external_data(graph)
    del files[graph.name]
    if taken := [name for name in files if name in _RESERVED]:
        raise refuse(f"{graph.name} keeps weights in {taken[0]}, a name that inferq needs. Save it under another.")
    for name, path in {ENTRY: graph, **files}.items():
        place(path, folder / name)
    return [ENTRY, *files]


def _describe(candidate: Candidate) -> ModelSpec:
    declared, parameters = candidate.declared, candidate.declared.parameters
    inputs, outputs = signature.read(onnxfile.outline(candidate.graph), declared)
    image = None
    if candidate.processor is not None:
        image = signature.image_input(inputs, hf_processor.parse(candidate.processor), parameters.image_input)
        inputs = tuple(each for each in inputs if declared.inputs or not each.optional)
    return ModelSpec(
        name=check_name(candidate.name),
        version=0,
        precision="fp32" if parameters.precision == "auto" else parameters.precision,
        auto_precision=parameters.precision == "auto",
        agreement=parameters.agreement,
        pool=parameters.pool,
        inputs=inputs,
        outputs=with_labels(outputs, declared),
        image=image,
        text=parameters.text if candidate.tokenizer else None,
    )


def _batch_size(spec: ModelSpec, declared: Declared) -> int:
    """The batch size to put to the trial."""
    wanted = declared.max_batch
    if wanted is None:
        has_rows = spec.text or (spec.image and all(len(each.shape or ()) > 3 for each in spec.inputs[:1]))
        wanted = USUAL_BATCH if has_rows else 0
    if wanted and (obstacle := signature.batch_obstacle(spec.inputs, spec.outputs, wanted)):
        if declared.max_batch:
            raise not_batchable(spec, obstacle)
        return 0
    return wanted


def not_batchable(spec: ModelSpec, reason: str) -> InferqError:
    return refuse(f"{spec.name} is declared to take batches, but {reason}. Set max_batch_size or --max-batch to 0.")


def embedding(spec: ModelSpec, first: Tensors, parameters: Parameters) -> EmbeddingSpec:
    """`first` has the outputs for one sample."""
    shapes = _output_shapes(spec, first)
    choices = ", ".join(f"{name} {show_shape(shape)}" for name, shape in shapes.items())
    output = parameters.embedding_output or (next(iter(shapes)) if len(shapes) == 1 else None)
    if not shapes:
        raise refuse(f"{spec.name} has no numeric output to embed with. Add it without a preprocessor config.")
    if output is not None and output not in shapes:
        raise refuse(f"{spec.name} has no output {output!r}. Choose --embedding-output from {choices}.")
    if output and len(shapes[output]) == 2 and parameters.pooling is None:
        raise refuse(
            f"Output {output} of {spec.name} has {show_shape(shapes[output])} for each image: one vector per token. "
            "Choose --pooling cls (the first token), mean (their average) or none (all of them)"
            + (f", or another --embedding-output from {choices}." if len(shapes) > 1 else ".")
        )
    if output and parameters.pooling == "cls" and len(shapes[output]) > 2:
        raise refuse(
            f"Output {output} has {show_shape(shapes[output])} and no class token. Use --pooling mean or none."
        )

    settings = EmbeddingSpec(
        output=output,
        pooling=parameters.pooling or "none",
        normalize=parameters.normalize,
        keep_batch_axis=parameters.keep_batch_axis,
    )
    pooled = {
        name: (1,) * settings.keep_batch_axis + pooled_shape(shape, settings.pooling) for name, shape in shapes.items()
    }
    settings = settings.but(shapes={name: None if -1 in shape else shape for name, shape in pooled.items()})
    if output:
        try:
            extract(spec.but(embedding=settings), output, first[output][: 1 if spec.max_batch else None])
        except InferqError:
            raise refuse(
                f"Output {output} of {spec.name} held NaN or infinity in the trial run. "
                "Check the model and its preprocessing."
            ) from None
    return settings


def _output_shapes(spec: ModelSpec, first: Tensors) -> dict[str, Shape]:
    """Each numeric output's shape for one image. A free length is taken from the trial if the input's size is fixed."""
    fixed = bool(spec.image and spec.image.preprocess and spec.image.preprocess.fixed_size)
    shapes = {}
    for tensor in spec.outputs:
        seen = first[tensor.name].shape
        declared = (-1,) * len(seen) if tensor.shape is None else tensor.shape
        # Without a batch axis, a free length may count what the model found in the picture.
        shape = seen if fixed and spec.max_batch else declared
        if tensor.datatype != "BYTES":
            shapes[tensor.name] = shape[1:] if spec.max_batch or seen[:1] == (1,) else shape
    return shapes


def with_labels(outputs: signature.Specs, declared: Declared) -> signature.Specs:
    return tuple(
        each.but(labels=inside(each.labels or f"labels-{index}.txt", CONFIG) if each.name in declared.labels else None)
        for index, each in enumerate(outputs)
    )


def label_files(spec: ModelSpec, declared: Declared) -> dict[str, str]:
    return {
        tensor.labels: "".join(" ".join(label.splitlines()).strip() + "\n" for label in declared.labels[tensor.name])
        for tensor in spec.outputs
        if tensor.labels
    }


def processor_text(settings: Mapping[str, Any]) -> str:
    return json.dumps(settings, indent=2, sort_keys=True) + "\n"


def _write(
    spec: ModelSpec, candidate: Candidate, folder: Path, weights: list[str], given: Sequence[Tensors]
) -> ModelSpec:
    texts = label_files(spec, candidate.declared)
    for tensor in spec.outputs:
        if tensor.labels in (*_RESERVED, *weights):
            raise refuse(f"The labels of {tensor.name} are in {tensor.labels}, a name that is taken. Rename it.")
    if spec.text and candidate.tokenizer:
        place(candidate.tokenizer, folder / TOKENIZER)
        weights = [*weights, TOKENIZER]
    texts[CONFIG] = triton_config.render(spec, candidate.declared.parameters.but(text=spec.text))
    if candidate.processor is not None:
        texts[PREPROCESS_FILE] = processor_text(candidate.processor)
    for name, text in texts.items():
        write_text(folder / name, text)
    kept = _keep_samples(spec, given, folder) if spec.auto_precision else []
    files = {name: file_spec(folder / name) for name in sorted([*weights, *texts, *kept])}
    files |= {f"{TOWER}/{name}": file for name, file in (spec.tower.files if spec.tower else {}).items()}
    return spec.but(files=files, fingerprint=fingerprint(spec, [files[name].sha256 for name in weights]))


def _keep_samples(spec: ModelSpec, given: Sequence[Tensors], folder: Path) -> list[str]:
    chosen = given[:: -(-len(given) // samples.for_auto(spec)) or 1]
    names = [f"{SAMPLES}/{index}.npz" for index in range(len(chosen))]
    for name, sample in zip(names, chosen, strict=True):
        (folder / SAMPLES).mkdir(exist_ok=True)
        (folder / name).write_bytes(to_npz(sample))
    return names


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # It may be a link to the source's file.
    path.write_text(text, "utf-8")


def fingerprint(spec: ModelSpec, weights: object) -> str:
    """What a version does not use is left out, so that its fingerprint is the same in every release."""
    image = spec.image and spec.image.model_dump(exclude={"preprocess": {"round_crop"}})
    later = {
        "round_crop": spec.image and spec.image.preprocess and spec.image.preprocess.round_crop,
        "text": spec.text and spec.text.model_dump(),
        "tower": spec.tower and spec.tower.fingerprint,
    }
    identity = {name: value for name, value in later.items() if value} | {
        "weights": weights,
        "image": image,
        "embedding": spec.embedding and spec.embedding.model_dump(exclude={"shapes"}),
        "precision": spec.precision,
    }
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()


def file_spec(path: Path) -> FileSpec:
    with path.open("rb") as file:
        return FileSpec(sha256=hashlib.file_digest(file, "sha256").hexdigest(), size=path.stat().st_size)
