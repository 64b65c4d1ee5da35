"""Turns the candidate of a Python model or an ensemble into a checked version."""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from inferq.errors import InferqError, WorkerFault
from inferq.specs import BESIDE, ImageInput, ModelSpec, Step, TensorSpec, check_name
from inferq.storage.layout import CONFIG
from inferq.tensors import Tensors, fits
from inferq.uploads import PREPROCESS_FILE, UploadOptions
from inferq_models import samples
from inferq_models.formats import hf_processor, onnxfile, signature, triton_config
from inferq_models.formats.declared import Declared, Parameters
from inferq_models.formats.files import list_files, place, read_json, refuse
from inferq_models.pipelines import configs, graphs
from inferq_models.pipelines.ensemble import Ensemble
from inferq_models.pipelines.python import Instance
from inferq_models.upload import assemble as common
from inferq_models.upload import trial
from inferq_models.upload.pipeline_candidate import PipelineCandidate
from inferq_models.upload.rehearsal import Rehearsal

_MADE_UP_TRIES = 3


def assemble(
    candidate: PipelineCandidate,
    options: UploadOptions,
    folder: Path,
    samples_folder: Path | None,
    rehearsal: Rehearsal,
) -> ModelSpec:
    """Checks the candidate, makes the trial run and fills `folder`."""
    if options.precision not in (None, "fp32"):
        raise refuse(
            f"--precision applies to a single graph, and {candidate.name} is not one. Convert its graphs first."
        )
    with _rehearsing(rehearsal):
        spec = ModelSpec(
            name=check_name(candidate.name),
            version=0,
            platform=candidate.platform,
            entry=candidate.entry,
            inputs=(),
            outputs=(),
        )
        _place_files(candidate, folder)
        message = candidate.message
        if candidate.platform == "python":
            message.name = spec.name
            common.write_text(folder / CONFIG, str(message))
            with contextlib.closing(Instance(rehearsal.program(spec, folder))) as instance:
                message = instance.complete_config()
        declared = triton_config.declare(message, (folder, folder / BESIDE), ragged=True)
        declared = common.with_options(replace(candidate, declared=declared), options).declared
        spec = _describe(spec, declared)
        models = [rehearsal.step(ref) for ref in candidate.step_refs]
        spec = spec.but(steps=tuple(map(_step, message.ensemble_scheduling.step, models, strict=False)))
        for name, text in common.label_files(spec, declared).items():
            if name not in candidate.files:
                common.write_text(folder / name, text)
        common.write_text(folder / CONFIG, configs.render(spec, declared.parameters, message))
        if candidate.platform == "python":
            rehearsal.start(spec.but(version=candidate.version or 0), folder)
        else:
            Ensemble(spec, models).check()

        spec = spec.but(image=_image(spec, declared.parameters, candidate, folder))
        spec = _tried(spec, declared.parameters, folder, samples_folder, rehearsal)
        files = {name: common.file_spec(folder / name) for name in list_files(folder)}
        # Names and version numbers do not bear on results, but a Python model may read all the rest of its config.
        settings = triton_config.read(folder / CONFIG)
        settings.name = ""
        for entry in settings.input:
            entry.ClearField("format")
        for entry, model in zip(settings.ensemble_scheduling.step, models, strict=True):
            entry.model_name, entry.model_version = model.fingerprint, 0
        content = {name: file.sha256 for name, file in files.items()} | {CONFIG: json.loads(configs.to_json(settings))}
        return spec.but(files=files, fingerprint=common.fingerprint(spec, content))


@contextlib.contextmanager
def _rehearsing(rehearsal: Rehearsal) -> Iterator[None]:
    """A model that fails in here is refused. Afterwards the rehearsal is ready for the next."""
    try:
        yield
    except InferqError as error:
        raise refuse(error.message) if error.code == "model_failed" else error from None
    finally:
        rehearsal.reset()


def _place_files(candidate: PipelineCandidate, folder: Path) -> None:
    folder.mkdir(parents=True)
    for name, path in candidate.files.items():
        if name.endswith(graphs.SUFFIX) and not name.startswith(BESIDE):
            onnxfile.with_external_data(path)
        place(path, folder / name)
    if candidate.processor is not None:
        common.write_text(folder / PREPROCESS_FILE, common.processor_text(candidate.processor))


def _describe(spec: ModelSpec, declared: Declared) -> ModelSpec:
    if not declared.outputs:
        raise refuse(f"{spec.name} has no outputs. List its inputs and outputs in {CONFIG} or auto_complete_config.")
    for role, tensors in (("input", declared.inputs), ("output", declared.outputs)):
        for index, tensor in enumerate(tensors):
            what = f"The config's {role} {tensor.name}"
            if not tensor.datatype or tensor.name in [each.name for each in tensors[:index]]:
                raise refuse(f"{what} has to be listed once, with a data_type.")
            signature.check_lengths(what, tensor)
    max_batch = declared.max_batch or 0
    if max_batch and (obstacle := signature.batch_obstacle(declared.inputs, declared.outputs, max_batch)):
        raise common.not_batchable(spec, obstacle)
    return spec.but(
        inputs=declared.inputs,
        outputs=common.with_labels(declared.outputs, declared),
        max_batch=max_batch,
        queue_delay=declared.queue_delay,
        pool=declared.parameters.pool,
    )


def _step(entry: Any, model: ModelSpec) -> Step:
    return Step(
        model=model.ref if model.version else model.name,
        inputs=dict(sorted(entry.input_map.items())),
        outputs=dict(sorted(entry.output_map.items())),
    )


def _wants_images(parameters: Parameters) -> bool:
    return bool(parameters.image_input or parameters.embedding_output or parameters.pooling or parameters.normalize)


def _image(spec: ModelSpec, parameters: Parameters, candidate: PipelineCandidate, folder: Path) -> ImageInput | None:
    required = [each for each in spec.inputs if not each.optional]
    if candidate.processor is None and len(required) == 1 and _holds_a_file(required[0]):
        return ImageInput(name=required[0].name, preprocess=None)
    for path in (folder / PREPROCESS_FILE, folder / BESIDE / PREPROCESS_FILE):
        try:
            if path.is_file():
                return signature.image_input(spec.inputs, hf_processor.parse(read_json(path)), parameters.image_input)
        except InferqError:
            # Unless it was asked for, the file may be there only for the model's own code to read.
            if candidate.processor is not None or _wants_images(parameters):
                raise
    if _wants_images(parameters):
        raise refuse(
            f"The embedding options apply to image models, and {spec.name} has neither a {PREPROCESS_FILE} nor a "
            "single input for the bytes of a file. Give --preprocess, or leave them out and call it with infer."
        )
    return None


def _holds_a_file(tensor: TensorSpec) -> bool:
    if tensor.datatype == "BYTES":
        return all(length in (1, -1) for length in tensor.shape or ())
    return tensor.datatype == "UINT8" and tensor.shape in ((-1,), (1, -1), (-1, -1))


def _tried(
    spec: ModelSpec, parameters: Parameters, folder: Path, samples_folder: Path | None, rehearsal: Rehearsal
) -> ModelSpec:
    """The spec with what the trial shows. Code may rightly reject made-up inputs, so only real samples must pass."""
    given = samples.given(spec, samples_folder) if samples_folder else []
    runner = functools.partial(rehearsal.run, spec, folder)
    unshaped = spec.but(outputs=tuple(each.but(shape=None) for each in spec.outputs))

    def attempt(subject: ModelSpec) -> trial.Trial | None:
        candidates = [given] if given else itertools.islice(samples.made_up(subject, 1), _MADE_UP_TRIES)
        try:
            return trial.run(unshaped, runner, candidates, made_up=False)
        except WorkerFault:
            raise
        except InferqError:
            if rehearsal.missing or (given and not rehearsal.cut_short):
                raise
            return None

    result = attempt(spec)
    # Text comes as BYTES too. A model that takes text where it fails on a picture is not for images.
    guessed = spec.image is not None and spec.image.preprocess is None and not _wants_images(parameters)
    if guessed and result is None and (result := attempt(spec.but(image=None))):
        spec = spec.but(image=None)
    if spec.image:
        try:
            spec = spec.but(embedding=common.embedding(*_for_embedding(spec, result), parameters))
        except InferqError:
            if not guessed:
                raise
            spec = spec.but(image=None)
    return spec.but(trial_seconds=result.seconds if result else 0)


def _for_embedding(spec: ModelSpec, result: trial.Trial | None) -> tuple[ModelSpec, Tensors]:
    """The model and one image's outputs. Without a trial, the declared shapes have to do."""
    if result is None:
        zeros = {each.name: np.zeros([abs(length) for length in each.shape or ()]) for each in spec.outputs}
        return spec.but(image=None), zeros
    seen = {name: array.shape for name, array in result.first.items()}
    outputs = (each if fits(seen[each.name], each.shape) else each.but(shape=seen[each.name]) for each in spec.outputs)
    return spec.but(outputs=tuple(outputs)), result.first
