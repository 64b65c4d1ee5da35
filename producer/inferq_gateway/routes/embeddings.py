"""Embeddings under the caller's keys, and the one route of the service that inferq replaces."""

import functools
from typing import Any

from fastapi import APIRouter
from pydantic import BaseModel, Field
from starlette.convertors import PathConvertor, register_url_convertor
from starlette.requests import Request
from starlette.responses import Response

from inferq import tensors
from inferq.display import printable
from inferq.errors import InferqError, JobFailed
from inferq.specs import split_ref
from inferq.storage.layout import file_name
from inferq_gateway import bodies, tensor_codec
from inferq_gateway.memory import costs
from inferq_gateway.routes import arrays
from inferq_gateway.service import Service
from inferq_gateway.web import Json, ServiceDep, WhileConnected, error_reply

router = APIRouter(tags=["Embeddings"])


class _AnyText(PathConvertor):
    regex = r"[\s\S]+"  # `path` would drop a line break from the end of a key, and so name another key.


register_url_convertor("text", _AnyText())

_BY_KEY = "/v1/embeddings/{model}/{key:text}"
_ARRAY = {bodies.JSON: {"type": "array", "items": {}}, bodies.BINARY: bodies.FILE}
_NPY_MARK = b"\x93NUMPY"
_NPY_RATE = 12  # one byte may become a float32, which is then copied
_IMAGE_FAULTS = ("fetch_denied", "fetch_failed", "timeout", "too_large")


@router.get(_BY_KEY, responses=arrays.RESPONSES)
async def get_embedding(
    service: ServiceDep, model: str, key: str, as_json: arrays.WantsJson, output: str | None = None
) -> Response:
    spec = await service.deployment.model(model)
    uri = service.deployment.layout.by_key(spec.ref, file_name(key), spec.other_output(output))
    load = functools.partial(service.q.embeddings.get, spec.ref, key, output=output)
    return await arrays.reply(service.budget, await service.fetch(uri, load, "json" if as_json else "npz"), as_json)


@router.put(_BY_KEY, openapi_extra=bodies.described(_ARRAY))
async def put_embedding(
    service: ServiceDep, request: Request, model: str, key: str, output: str | None = None
) -> Response:
    """Stores an .npy file, a JSON list, or the JSON that GET gives, in place of what was there."""

    def cost(body: bytes) -> int:
        if body.startswith(_NPY_MARK):
            return _NPY_RATE * len(body)
        bodies.check_json(service, len(body))
        return costs.of_json(body)

    json_bytes = costs.JSON.json_bytes if bodies.media_type(request) == bodies.JSON else 0
    form = costs.Format(_NPY_RATE, cost, json_bytes)
    body = await bodies.read(service, request, service.settings.max_request_bytes, form)
    array = await tensor_codec.sized(len(body), _array, body)
    return Json({"uri": await service.q.embeddings.put(model, key, array, output=output)})


def _array(body: bytes) -> Any:
    if body.startswith(_NPY_MARK):
        try:
            return tensors.from_npy(body)
        except Exception as error:  # NumPy's header parser lets through whatever Python's own raises.
            raise tensor_codec.bad(
                f"The body is not an .npy file of numbers: {tensor_codec.shown(str(error))}."
            ) from None
    value = tensor_codec.loads(body)
    if isinstance(value, dict):
        return tensor_codec.from_values("embedding", "FP32", value.get("shape"), value.get("data"))
    try:
        return tensors.from_python(value, "FP32")
    except tensors.UNFIT:
        raise tensor_codec.bad("An embedding is an array of real numbers that fit float32.") from None


@router.delete(_BY_KEY, status_code=204)
async def delete_embedding(
    service: ServiceDep, model: str, key: str, output: str | None = None, purge: bool = False
) -> None:
    """`purge` removes the key from every version, with its copies by hash and its jobs."""
    if not await service.q.embeddings.delete(model, key, output=output, purge=purge):
        raise InferqError("unknown_key", f"{model} has no embedding under the key '{printable(key, 200)}'.")


class OldCall(BaseModel):
    img_url: str
    onnx_name: str | None = Field(None, description="A model's name or alias, with or without `.onnx`.")


@router.post("/embedding", openapi_extra=bodies.described({bodies.JSON: OldCall.model_json_schema()}))
async def embed_and_wait(service: ServiceDep, request: Request) -> Response:
    """Embeds the image, and answers `{"msg": LINK}` with a signed link to its .npy."""
    call = bodies.checked(OldCall, await bodies.read_json(request))
    service.budget.release()
    try:
        with WhileConnected(request.receive):
            model = await _model(service, call.onnx_name) if call.onnx_name else None
            return Json({"msg": await service.embed(model, call.img_url)})
    except JobFailed as error:
        return error_reply(request.scope["path"], error, 400 if error.code in _IMAGE_FAULTS else None)


async def _model(service: Service, name: str) -> str:
    """Either spelling finds a model or an alias that has the other."""
    bare = name.removesuffix(".onnx")
    for each in (name, f"{split_ref(bare)[0]}.onnx") if ":" not in bare else ():
        if await service.deployment.catalog.find(each):
            return each
    return bare
