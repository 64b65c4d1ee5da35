"""Replies that hold arrays: NumPy's files, or JSON."""

from typing import Annotated, Any, Literal

from fastapi import Depends, Query
from starlette.requests import Request
from starlette.responses import Response

from inferq import tensors
from inferq.tensors import Array, Tensors
from inferq_gateway import bodies, tensor_codec
from inferq_gateway.kserve import codec
from inferq_gateway.memory.budget import Budget
from inferq_gateway.web import result_reply

RESPONSES: dict[int | str, dict[str, Any]] = {200: {"content": {bodies.BINARY: {"schema": bodies.FILE}}}}


async def _wants_json(
    request: Request,
    format: Annotated[Literal["npy", "npz", "json"] | None, Query(description="By default, as `Accept` says.")] = None,
) -> bool:
    return format == "json" if format else request.headers.get("accept", "").startswith(bodies.JSON)


WantsJson = Annotated[bool, Depends(_wants_json)]


def _as_json(value: Array | Tensors) -> bytes:
    def entry(name: str, array: Array) -> dict[str, Any]:
        return codec.describe(name, array) | {"data": tensor_codec.to_values(array)}

    if isinstance(value, dict):
        return tensor_codec.dumps({"outputs": [entry(name, array) for name, array in value.items()]})
    return tensor_codec.dumps(entry("embedding", value))


async def reply(budget: Budget, value: Array | Tensors, as_json: bool) -> Response:
    """One array is an .npy, and several by name are an .npz."""
    several = isinstance(value, dict)
    size = tensor_codec.weight(value) if isinstance(value, dict) else value.nbytes
    if as_json:
        return result_reply(budget, await tensor_codec.sized(size, _as_json, value), bodies.JSON)
    data = await tensor_codec.sized(size, tensors.to_npz if several else tensors.to_npy, value)
    name = "outputs.npz" if several else "embedding.npy"
    return result_reply(budget, data, bodies.BINARY, {"Content-Disposition": f'attachment; filename="{name}"'})
