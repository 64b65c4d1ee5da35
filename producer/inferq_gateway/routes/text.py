"""Text for callers who wait: OpenAI's embeddings, and reranking as Cohere and Jina have it."""

import base64
from collections.abc import Sequence
from typing import Any, Literal

from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter
from starlette.requests import Request
from starlette.responses import Response

from inferq.specs import DEFAULT_RERANKER, DEFAULT_TEXT_MODEL
from inferq.submission import texts
from inferq.tensors import Array, ranking
from inferq_gateway import bodies, tensor_codec
from inferq_gateway.web import ServiceDep, WhileConnected, result_reply

router = APIRouter(tags=["Text"])


class _Foreign(BaseModel):
    """Other services' clients send fields that mean nothing here, such as `user`."""

    model_config = ConfigDict(strict=True)


class Embeddings(_Foreign):
    input: Any = Field(
        json_schema_extra={"anyOf": [{"type": "string"}, {"type": "array", "items": {"type": "string"}}]}
    )
    model: str | None = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, description="Only the model's own number.")
    prompt: str | None = Field(
        None, description="The name of one of the model's prompts, or a text to put before each."
    )


class Rerank(_Foreign):
    query: str
    documents: list[Any] = Field(description='Texts, or objects with a "text".')
    model: str | None = None
    top_n: int | None = Field(None, ge=1)
    return_documents: bool | None = Field(None, description="By default, true except on /v2/rerank.")
    rank_fields: tuple[Literal["text"]] | None = Field(None, strict=False)


_EMBEDDINGS, _RERANK = TypeAdapter(Embeddings), TypeAdapter(Rerank)


@router.post("/v1/embeddings", openapi_extra=bodies.described({bodies.JSON: Embeddings.model_json_schema()}))
async def embeddings(service: ServiceDep, request: Request) -> Response:
    """Embeds texts and waits. Nothing is stored."""
    call = bodies.checked(_EMBEDDINGS, await bodies.read_json(request))
    given = [call.input] if isinstance(call.input, str) else call.input
    if isinstance(given, list) and given and isinstance(given[0], int | list):
        raise tensor_codec.bad(
            "The input is token ids, which belong to another tokenizer. Send the texts. "
            "In LangChain, set check_embedding_ctx_length=False."
        )
    job = texts.embedding(given, call.prompt, None, reuse=False, store=False)
    with WhileConnected(request.receive):
        vectors, status = await service.text(call.model or DEFAULT_TEXT_MODEL, job)
    if call.dimensions not in (None, vectors.shape[1]):
        raise tensor_codec.bad(f"{status.model} gives {vectors.shape[1]} dimensions. Leave `dimensions` out.")

    def encode() -> bytes:
        as_text = call.encoding_format == "base64"
        rows: Any = (base64.b64encode(each.tobytes()).decode() for each in vectors) if as_text else vectors
        data = [{"object": "embedding", "index": index, "embedding": each} for index, each in enumerate(rows)]
        usage = {"prompt_tokens": status.tokens, "total_tokens": status.tokens}
        fields = {"object": "list", "data": data, "model": status.model, "usage": usage, "truncated": status.truncated}
        return tensor_codec.dumps(fields)

    return result_reply(service.budget, await tensor_codec.sized(vectors.nbytes, encode), bodies.JSON)


@router.post("/v1/rerank", openapi_extra=bodies.described({bodies.JSON: Rerank.model_json_schema()}))
@router.post("/v2/rerank", include_in_schema=False)
async def rerank(service: ServiceDep, request: Request) -> Response:
    """Scores documents against a query and waits. The best come first."""
    call = bodies.checked(_RERANK, await bodies.read_json(request))
    documents: list[Any] = [each.get("text") if isinstance(each, dict) else each for each in call.documents]
    job = texts.reranking(call.query, documents)
    with WhileConnected(request.receive):
        scores, status = await service.text(call.model or DEFAULT_RERANKER, job)
    if scores.ndim > 1:
        raise tensor_codec.bad(f"{status.model} has {scores.shape[1]} labels, so no one score. Use /v1/jobs/rerank.")
    echoes = request.scope["path"].startswith("/v1") if call.return_documents is None else call.return_documents
    fields = {
        "id": status.id,
        "model": status.model,
        "results": _results(scores, call.top_n or len(scores), job.texts if echoes else None),
        "usage": {"total_tokens": status.tokens},
        "truncated": status.truncated,
    }
    return result_reply(service.budget, tensor_codec.dumps(fields), bodies.JSON)


def _results(scores: Array, count: int, documents: Sequence[str] | None) -> list[dict[str, Any]]:
    return [
        {"index": index, "relevance_score": scores[index]}
        | ({"document": {"text": documents[index]}} if documents else {})
        for index in ranking(scores, count).tolist()
    ]
