"""What the protocol's calls mean in inferq. Answers are dicts that serve as JSON and as protobuf fields alike."""

import functools
import json
import math
from collections import Counter, defaultdict
from collections.abc import Awaitable, Collection, Mapping
from importlib.metadata import version as package_version
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2

from inferq.errors import InferqError
from inferq.jobstore import keys
from inferq.jobstore.leases import ModelCounts
from inferq.specs import ModelSpec, TensorSpec, split_ref
from inferq.storage.layout import CONFIG
from inferq.submission.submit import LONGEST_ABOUT
from inferq.tensors import Array, Tensors, datatype_of, ranking
from inferq_gateway import tensor_codec
from inferq_gateway.memory import costs
from inferq_gateway.service import Inferred, Service

NO_SHARED_MEMORY = (
    "inferq does not support shared memory: a queue lies between the caller and the model, "
    "which may be on another machine. Send the tensors in the request."
)
NO_SETTINGS = "inferq has no trace or log settings that change while it runs. Its figures are at /metrics."
_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "statistics",
)
_RESERVED = ("binary_data_output", "headers", "priority", "sequence_end", "sequence_start", "timeout")
_PLATFORMS = {"onnx": "onnxruntime_onnx"}


class Wanted(NamedTuple):
    """A requested output. With `classes`, it is answered as that many of its highest values."""

    name: str
    classes: int = 0
    binary: bool = True


class Call(NamedTuple):
    """An infer request. With no `outputs` it gets them all, as bytes if `binary`."""

    id: str
    inputs: Tensors
    outputs: tuple[Wanted, ...]
    binary: bool = True
    parameters: str = ""


@functools.lru_cache(maxsize=256)
def reference(name: str, version: str | None) -> str:
    ref = f"{name}:{version}" if version else name
    split_ref(ref)
    return ref


def check_parameters(parameters: Collection[str]) -> None:
    """Refuses those whose neglect would give a wrong answer. Others, such as `priority`, are hints."""
    if not parameters:
        return
    if "shared_memory_region" in parameters:
        raise tensor_codec.bad(NO_SHARED_MEMORY)
    if "sequence_id" in parameters:
        raise tensor_codec.bad("inferq does not support sequences: its models keep no state between requests.")


def own_parameters(parameters: Mapping[str, object]) -> str:
    """The caller's own parameters as JSON, or nothing.

    They are held while the caller waits, so those over the limit are cut: a model that reads them refuses them anyway.
    """
    own = {
        name: value for name, value in parameters.items() if name not in _RESERVED and not name.startswith("triton_")
    }
    for name, value in own.items():
        if not isinstance(value, str | int | float):
            raise tensor_codec.bad(f"The parameter {tensor_codec.shown(name)} is no string, number or boolean.")
    return json.dumps(own)[: LONGEST_ABOUT + 1] if own else ""


def wanted(name: str, classes: object, binary: bool) -> Wanted:
    if type(classes) is not int or classes < 0:
        raise tensor_codec.bad(
            f"The classification of output {tensor_codec.shown(name)} is a count; given: {tensor_codec.shown(classes)}."
        )
    return Wanted(name, classes, binary)


def server_metadata() -> dict[str, Any]:
    return {"name": "inferq", "version": package_version("inferq"), "extensions": _EXTENSIONS}


class Protocol:
    def __init__(self, service: Service) -> None:
        self.service = service
        self._deployment = service.deployment
        self._catalog = service.deployment.catalog

    async def infer(self, ref: str, call: Call, after: Awaitable[None] | None = None) -> Inferred:
        as_text = any(each.classes or not each.binary for each in call.outputs) if call.outputs else not call.binary
        names = [each.name for each in call.outputs]
        if len(set(names)) < len(names):
            raise tensor_codec.bad(
                f"Output {tensor_codec.shown(Counter(names).most_common(1)[0][0])} is requested twice."
            )
        form: costs.Form = "json" if as_text else "binary"
        inferred = await self.service.infer(ref, call.inputs, names, form, after, (call.id, call.parameters))
        for name, count in {each.name: each.classes for each in call.outputs if each.classes}.items():
            spec, scores = await self._catalog.resolve(inferred.ref), inferred.outputs[name]
            labels = await self._catalog.labels(spec, name)
            inferred.outputs[name] = await tensor_codec.sized(
                scores.nbytes, _classes, scores, count, labels, spec.max_batch
            )
        return inferred

    async def is_ready(self) -> bool:
        return all((await self.service.readiness()).values())

    async def is_model_ready(self, name: str, version: str | None) -> bool:
        try:
            spec = await self._catalog.find(reference(name, version))
        except InferqError as error:
            if error.code != "unknown_model":
                raise
            return False
        return spec is not None and not (await self._obstacles([spec]))[0]

    async def _obstacles(self, specs: list[ModelSpec]) -> list[str]:
        """For each version, why it is not ready, or nothing."""
        unloaded = await self._deployment.redis.do("SMEMBERS", keys.UNLOADED)
        pools = {pool for each in await self._deployment.leases.workers() if each.health == "ok" for pool in each.pools}

        def obstacle(spec: ModelSpec) -> str:
            if spec.ref.encode() in unloaded:
                return "unloaded"
            return "" if (pool := self._deployment.pool_for(spec)) in pools else f"no worker serves the pool {pool}"

        return list(map(obstacle, specs))

    async def _versions(self, ref: str) -> list[str]:
        """Every NAME:VERSION that `ref` covers: all of a name's, and otherwise one."""
        spec = await self._catalog.resolve(ref)
        return (await self._catalog.entry(ref)).refs if ref == spec.name else [spec.ref]

    async def metadata(self, ref: str) -> dict[str, Any]:
        spec = await self._catalog.resolve(ref)
        return {
            "name": ref.partition(":")[0],
            "versions": [each.partition(":")[2] for each in await self._versions(ref)],
            "platform": _PLATFORMS.get(spec.platform, spec.platform),
            "inputs": list(map(_tensor_metadata, spec.inputs)),
            "outputs": list(map(_tensor_metadata, spec.outputs)),
        }

    async def config(self, ref: str) -> Any:
        text = await self._catalog.text(await self._catalog.resolve(ref), CONFIG)
        return text_format.Parse(text, model_config_pb2.ModelConfig())

    async def index(self, only_ready: bool) -> list[dict[str, str]]:
        specs = await self.service.q.models.list()
        return [
            {"name": spec.name, "version": str(spec.version), "state": "UNAVAILABLE" if reason else "READY"}
            | ({"reason": reason} if reason else {})
            for spec, reason in zip(specs, await self._obstacles(specs), strict=True)
            if not (only_ready and reason)
        ]

    async def load(self, name: str, parameters: Collection[str]) -> None:
        if any(each == "config" or each.startswith("file:") for each in parameters):
            raise tensor_codec.bad("A version's config and files never change. Upload them as a new version instead.")
        await self._deployment.redis.do("SREM", keys.UNLOADED, *await self._versions(name))

    async def unload(self, name: str) -> None:
        """Workers load and evict models as jobs need them, so this changes only what readiness reports."""
        await self._deployment.redis.do("SADD", keys.UNLOADED, *await self._versions(name))

    async def statistics(self, ref: str | None) -> dict[str, Any]:
        refs = await self._versions(ref) if ref else [spec.ref for spec in await self.service.q.models.list()]
        counts: Mapping[str, list[ModelCounts]] = defaultdict(list)
        for worker in await self._deployment.leases.workers():
            for model, each in worker.counts.items():
                counts[model].append(each)
        return {"model_stats": [_statistics(each, counts[each]) for each in refs]}


def _tensor_metadata(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "datatype": spec.datatype, "shape": [-1] if spec.shape is None else spec.shape}


def _statistics(ref: str, counts: list[ModelCounts]) -> dict[str, Any]:
    outcomes: Counter[str] = sum((Counter(each.outcomes) + Counter(each.calls) for each in counts), Counter())
    batches: Counter[int] = sum((Counter(each.batch_sizes) for each in counts), Counter())
    succeeded = outcomes["succeeded"]
    seconds = {
        "queue": sum(each.waited_seconds for each in counts),
        "compute_input": sum(each.stage_seconds.get("decode", 0) for each in counts),
        "compute_infer": sum(each.run_seconds or each.stage_seconds.get("model", 0) for each in counts),
        "compute_output": sum(each.stage_seconds.get("store", 0) for each in counts),
    }
    seconds["success"] = sum(seconds.values())
    name, _, version = ref.partition(":")
    return {
        "name": name,
        "version": version,
        "inference_count": succeeded,
        "execution_count": batches.total() or succeeded,  # An ensemble has no batches of its own.
        "inference_stats": {
            "fail": {"count": outcomes.total() - succeeded, "ns": 0},
            **{field: {"count": succeeded, "ns": round(spent * 1e9)} for field, spent in seconds.items()},
            **{field: {"count": 0, "ns": 0} for field in ("cache_hit", "cache_miss")},
        },
        "batch_stats": [
            {"batch_size": size, "compute_infer": {"count": count, "ns": 0}} for size, count in sorted(batches.items())
        ],
    }


def _classes(scores: Array, count: int, labels: list[str], batched: int) -> Array:
    """`SCORE:INDEX[:LABEL]` for the highest values of each row of a batch, or of the whole tensor."""
    if scores.dtype.kind not in "iuf":
        raise tensor_codec.bad(f"Classification ranks numbers, but the output is {datatype_of(scores)}.")
    lead = scores.shape[:1] if batched else ()
    rows = scores.reshape(math.prod(lead), math.prod(scores.shape[len(lead) :]))
    is_float = rows.dtype.kind == "f"
    order = ranking(rows, count)

    def line(score: float, index: int) -> str:
        label = f":{labels[index]}" if index < len(labels) and labels[index] else ""
        return f"{score:{'f' if is_float else 'd'}}:{index}{label}"

    lines = [line(row[index], index) for row, best in zip(rows, order, strict=True) for index in best]
    return np.array(lines, object).reshape(*lead, order.shape[1])
