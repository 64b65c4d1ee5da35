"""Makes an fp16 or int8 model from an fp32 one, and measures how well the two agree."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from inferq.errors import InferqError, WorkerFault
from inferq.specs import Agreement, ModelSpec
from inferq.tensors import Array, Tensors
from inferq.uploads import UploadOptions
from inferq_models import samples
from inferq_models.formats import onnxfile, weights
from inferq_models.formats.declared import ENTRY, Candidate
from inferq_models.formats.files import list_files, refuse
from inferq_models.runtime.backend import Device
from inferq_models.runtime.pooling import extract
from inferq_models.runtime.runner import OnnxRunner
from inferq_models.upload import quantise
from inferq_models.upload.assemble import assemble

LOWEST_COSINE = 0.99
_MADE_UP = 12
_CALIBRATION = 6
_BUDGET_SECONDS = 20


def reduce(
    candidate: Candidate, options: UploadOptions, samples_folder: Path | None, scratch: Path, device: Device
) -> Candidate:
    """The candidate at the precision that `options` asks for, under the name that goes with it."""
    wanted, present = options.precision, candidate.declared.parameters.precision
    name = candidate.name if wanted == "fp32" or candidate.name.endswith(f"-{wanted}") else f"{candidate.name}-{wanted}"
    if wanted == present:
        return replace(candidate, name=name)
    if present != "fp32":
        raise refuse(f"The source of {candidate.name} is {present} already. Make {wanted} from the fp32 model.")
    if wanted == "int8" and (options.max_batch or 0) > 1:
        raise refuse("An int8 model takes one row at a time, since rows would affect each other. Drop --max-batch.")

    full, reduced = scratch / "full", scratch / "reduced"
    spec, trial = assemble(candidate, full, samples_folder, device)
    # A slow model gets fewer samples, so that its upload ends within a job's time limit.
    affordable = max(2, int(_BUDGET_SECONDS / max(trial.seconds, 1e-6)))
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
        model = _to_fp16(model, spec.name)
    weights.save(model, reduced / ENTRY)
    del model

    agreement = _compare(spec, full, reduced, inputs, device)
    if not agreement.lowest >= LOWEST_COSINE:
        raise refuse(
            f"In {wanted}, {candidate.name} agrees with fp32 only to cosine {agreement.lowest:.4f} (the lowest of "
            f"{agreement.samples} samples; mean {agreement.mean:.4f}), and {LOWEST_COSINE} is required. Keep fp32"
            + (", or give real inputs with --samples: these were made up." if made_up else ".")
        )
    declared = candidate.declared.but(
        max_batch=min(spec.max_batch, 1) if wanted == "int8" else spec.max_batch,
        parameters=candidate.declared.parameters.but(precision=wanted, agreement=agreement),
    )
    return replace(candidate, name=name, graph=reduced / ENTRY, declared=declared)


def _more_like(spec: ModelSpec, sample: Tensors, count: int) -> list[Tensors]:
    """Made-up samples with the shapes that worked in the trial."""
    sets = samples.made_up(spec, count)
    return next(each for each in sets if all(each[0][name].shape == sample[name].shape for name in sample))


def _to_fp16(model: onnx.ModelProto, name: str) -> onnx.ModelProto:
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    if not any(each.data_type == onnx.TensorProto.FLOAT for each in onnxfile.tensors(model)):
        raise refuse(f"{name} has no float32 weights to convert. Add it without --precision.")
    # Shape inference copies the model into one protobuf message, which cannot pass 2 GB.
    large = sum(len(each.raw_data) for each in model.graph.initializer) > 2**30
    try:
        converted: onnx.ModelProto = convert_float_to_float16(model, keep_io_types=True, disable_shape_infer=large)
        OnnxModel.graph_topological_sort(converted.graph, is_deterministic=True)
    except (ValueError, RuntimeError) as error:
        raise refuse(f"{name} does not convert to fp16 ({error}). Keep fp32.") from None
    return converted


def _compare(spec: ModelSpec, full: Path, reduced: Path, inputs: list[Tensors], device: Device) -> Agreement:
    expected = _results(spec, full, inputs, device)
    usable = [index for index, each in enumerate(expected) if not isinstance(each, InferqError)]
    actual = _results(spec, reduced, [inputs[index] for index in usable], device)
    cosines = []
    for index, result in zip(usable, actual, strict=True):
        reference = expected[index]
        if isinstance(result, InferqError) or isinstance(reference, InferqError):
            raise refuse(f"At the lower precision, {result} Keep fp32.")
        cosines.append(min(_cosine(reference[name], result[name]) for name in reference))
    return Agreement(mean=float(np.mean(cosines)), lowest=min(cosines), samples=len(cosines))


def _results(spec: ModelSpec, folder: Path, inputs: list[Tensors], device: Device) -> list[Tensors | InferqError]:
    """What callers would get for each sample: the embedding if there is one, and otherwise every float output."""
    try:
        runner = OnnxRunner(spec, folder, device)
    except WorkerFault:
        raise
    except InferqError as error:
        raise refuse(f"At the lower precision, {error.message} Keep fp32.") from None
    embedding = spec.embedding and spec.embedding.output
    names = [embedding] if embedding else [each.name for each in spec.outputs if each.datatype.startswith("FP")]
    results: list[Tensors | InferqError] = []
    for sample in inputs:
        try:
            outputs = runner.run(sample, names)
            results.append({embedding: extract(spec, embedding, outputs[embedding])} if embedding else outputs)
        except InferqError as error:
            results.append(error)
    return results


def _cosine(one: Array, other: Array) -> float:
    if np.array_equal(one, other, equal_nan=one.dtype.kind == "f"):
        return 1.0
    if one.shape != other.shape or one.dtype.kind != "f":
        return 0.0
    # An infinity that both share, such as a masked score, is agreement.
    counted = np.isfinite(one) | (one != other)
    a, b = one[counted].astype(np.float64), other[counted].astype(np.float64)
    with np.errstate(all="ignore"):
        cosine = a @ b / (np.linalg.norm(a) * np.linalg.norm(b))
    return min(float(cosine), 1.0) if np.isfinite(cosine) else 0.0
