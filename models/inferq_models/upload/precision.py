"""Makes an fp16 or int8 model from an fp32 one, and measures how well the two agree."""

from dataclasses import replace
from pathlib import Path

from inferq.errors import InferqError, WorkerFault
from inferq.specs import Agreement, ModelSpec
from inferq.tensors import Tensors
from inferq.uploads import UploadOptions
from inferq_models import samples
from inferq_models.formats import onnxfile, weights
from inferq_models.formats.declared import ENTRY, Candidate
from inferq_models.formats.files import list_files, refuse
from inferq_models.runtime import agreement, fp16
from inferq_models.runtime.backend import Device
from inferq_models.runtime.runner import OnnxRunner
from inferq_models.upload import quantise
from inferq_models.upload.assemble import assemble

LOWEST_COSINE = 0.99
_STORED_IN_FP32 = ("fp32", "auto")
_MADE_UP = 12
_CALIBRATION = 6
_BUDGET_SECONDS = 20


def reduce(
    candidate: Candidate, options: UploadOptions, samples_folder: Path | None, scratch: Path, device: Device
) -> Candidate:
    """The candidate at the precision that `options` asks for, under the name that goes with it."""
    wanted, present = options.precision, candidate.declared.parameters.precision
    stays = wanted in _STORED_IN_FP32
    name = candidate.name if stays or candidate.name.endswith(f"-{wanted}") else f"{candidate.name}-{wanted}"
    if wanted == present:
        return replace(candidate, name=name)
    if present not in _STORED_IN_FP32:
        raise refuse(f"The source of {candidate.name} is {present} already. Make {wanted} from the fp32 model.")
    if stays:
        parameters = candidate.declared.parameters.but(precision=wanted)
        return replace(candidate, declared=candidate.declared.but(parameters=parameters))
    if wanted == "int8" and (options.max_batch or 0) > 1:
        raise refuse("An int8 model takes one row at a time, since rows would affect each other. Drop --max-batch.")

    full, reduced = scratch / "full", scratch / "reduced"
    spec, trial = assemble(candidate, full, samples_folder, device)
    # A slow model gets fewer samples, so that its upload ends within a job's time limit.
    affordable = max(2, int(_BUDGET_SECONDS / max(trial.seconds, 1e-6)))
    if wanted == "int8" and spec.text:  # It will take one row at a time.
        trial = replace(trial, samples=[{name: a[:1] for name, a in each.items()} for each in trial.samples])
    made_up = not candidate.samples and not (samples_folder and list_files(samples_folder))
    inputs = _more_like(spec, trial.samples[0], min(_MADE_UP, affordable)) if made_up else list(trial.samples)
    inputs = inputs[:affordable]

    model = onnxfile.load(full / ENTRY)
    if wanted == "int8":
        # Pictures are drawn for this, so that those on which the result is judged have had no part in it.
        count = min(_CALIBRATION, affordable // 2)
        calibration = next(samples.made_up(spec, count, seed=1000)) if spec.image else inputs[:count]
        quantise.to_int8(model, spec, calibration, scratch / "probe", device)
    else:
        model = fp16.convert(model, spec.name)
    weights.save(model, reduced / ENTRY)
    del model

    agreed = _compare(spec, full, reduced, inputs, device)
    if not agreed.lowest >= LOWEST_COSINE:
        raise refuse(
            f"In {wanted}, {candidate.name} agrees with fp32 only to cosine {agreed.lowest:.4f} (the lowest of "
            f"{agreed.samples} samples; mean {agreed.mean:.4f}), and {LOWEST_COSINE} is required. Keep fp32"
            + (", or give real inputs with --samples: these were made up." if made_up else ".")
        )
    declared = candidate.declared.but(
        max_batch=min(spec.max_batch, 1) if wanted == "int8" else spec.max_batch,
        parameters=candidate.declared.parameters.but(precision=wanted, agreement=agreed),
    )
    return replace(candidate, name=name, graph=reduced / ENTRY, declared=declared)


def _more_like(spec: ModelSpec, sample: Tensors, count: int) -> list[Tensors]:
    """Made-up samples with the shapes that worked in the trial."""
    sets = samples.made_up(spec, count)
    return next(each for each in sets if all(each[0][name].shape == sample[name].shape for name in sample))


def _compare(spec: ModelSpec, full: Path, reduced: Path, inputs: list[Tensors], device: Device) -> Agreement:
    """By the embedding if there is one, and otherwise by every float output."""
    outputs = [spec.embedding.output] if spec.embedding and spec.embedding.output else agreement.float_outputs(spec)
    expected = agreement.reference(spec, OnnxRunner(spec, full, device), inputs, outputs)
    try:
        return agreement.measure(spec, OnnxRunner(spec, reduced, device), expected)
    except WorkerFault:
        raise
    except InferqError as error:
        raise refuse(f"At the lower precision, {error} Keep fp32.") from None
