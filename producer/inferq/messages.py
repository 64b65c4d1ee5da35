"""What travels in the queue: Celery messages (protocol 2) that each carry one or more requests."""

import base64
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import msgpack
import orjson

from inferq.errors import TooNew
from inferq.specs import TOWER

FORMAT = 1
INLINE_INPUT_BYTES = 256 * 1024
INLINE_UNSTORED_BYTES = 8 << 20
"""For the image of a job that is to write nothing to S3."""
CONTENT_TYPE = "application/x-msgpack"

Kind = Literal["embed", "text", "rerank", "infer", "upload", "shard", "callback", "link"]
Packed = tuple[str, Sequence[int], bytes | list[str | bytes]]
"""A tensor's type, shape and data: little-endian bytes in row-major order, or a flat list for strings."""


class EmbedRequest(NamedTuple):
    """The image is at `url`, in `data`, or staged in S3 under the name `staged`. Messages call it `name`.

    If it is `packed` with others, that has the job under which they are staged, and its offset and length there.
    `store` is None unless it is False, so that workers which lack it take the other jobs.
    """

    url: str | None = None
    data: bytes | None = None
    staged: str | None = None
    key: str | None = None
    stamp: int = 0
    reuse: bool = True
    output: str | None = None
    name: str | None = None
    store: Literal[False] | None = None
    packed: tuple[str, int, int] | None = None


class TextRequest(NamedTuple):
    """A `single` text gives a vector, not a row of one. With a `query`, the texts are documents to score."""

    texts: Sequence[str]
    single: bool = False
    query: str | None = None
    prompt: str | None = None
    key: str | None = None
    stamp: int = 0
    reuse: bool = True
    store: bool = True


class InferRequest(NamedTuple):
    """The tensors are in `inputs`, or staged in S3 under the name `staged`, or made from the `image`.

    That has the fields of an EmbedRequest. `about` is for Python models: the caller's id, and parameters as JSON.
    """

    inputs: dict[str, Packed] | None = None
    staged: str | None = None
    outputs: Sequence[str] = ()
    top_k: int = 0
    image: Mapping[str, Any] | None = None
    about: tuple[str, str] | None = None


class UploadRequest(NamedTuple):
    """The model is the staged `files`, or the repository `hub`, which the worker downloads."""

    name: str
    files: Sequence[str] = ()
    hub: str | None = None
    options: Mapping[str, Any] = {}


class Target(NamedTuple):
    """What one model makes of a bulk run's rows, and where that goes. With a `prompt`, if only an empty one, they
    are texts. An `update` goes to a hidden folder in `out`.
    """

    model: str
    out: str
    output: str | None = None
    per_image: bool = False
    generation: int = 1
    update: bool = False
    prompt: str | None = None
    tower: bool = False
    top_k: int | None = None
    detect: float | None = None
    embeds: bool = True


class ShardRequest(NamedTuple):
    """One part of a bulk run. With no `part`, it asks to close the run. Format 1 has its one target's fields here."""

    run: str
    attempt: str
    out: str
    part: int | None = None
    digest: str = ""
    output: str | None = None
    per_image: bool = False
    targets: Sequence[Mapping[str, Any]] | None = None

    def each_target(self, model: str) -> list[Target]:
        try:
            return [Target(**each) for each in self.targets or ()] or [
                Target(model, self.out, self.output, self.per_image)
            ]
        except TypeError:
            raise TooNew("The run has an option that this inferq does not know.") from None


class CallbackRequest(NamedTuple):
    """Asks that `url` be told how `job` ended, in a POST that is signed with `key`."""

    job: str
    url: str
    key: bytes | None = None


class LinkRequest(NamedTuple):
    """Asks that the outcome of `job` go to the Celery tasks in `following`, which is JSON."""

    job: str
    following: str


Request = EmbedRequest | TextRequest | InferRequest | UploadRequest | ShardRequest | CallbackRequest | LinkRequest
REQUESTS: dict[Kind, type[Request]] = {
    "embed": EmbedRequest,
    "text": TextRequest,
    "rerank": TextRequest,
    "infer": InferRequest,
    "upload": UploadRequest,
    "shard": ShardRequest,
    "callback": CallbackRequest,
    "link": LinkRequest,
}


def encode(request: Request) -> bytes:
    fields = {name: value for name, value in zip(request._fields, request, strict=True) if value is not None}
    encoded: bytes = msgpack.packb(fields, buf_size=512)
    return encoded


def decode(kind: Kind, encoded: bytes) -> Request:
    fields = msgpack.unpackb(encoded)
    try:
        return REQUESTS[kind](**fields)
    except TypeError:
        if unknown := fields.keys() - REQUESTS[kind]._fields:
            raise TooNew(f"The job has the field {min(unknown)!r}, which this inferq does not know.") from None
        raise


def task_name(kind: Kind) -> str:
    return f"inferq.{kind}"


def envelope(
    kind: Kind,
    model: str,
    requests: Sequence[bytes],
    *,
    jobs: Sequence[str] = (),
    part: str = "",
    tower: bool = False,
    app: str | None = None,
) -> str:
    """A message as kombu keeps it in Redis. With `tower`, it is for the text half of its model.

    The `inferq_` headers are what the Lua scripts read, by pattern, to settle jobs whatever the body holds.
    """
    task_id = jobs[0] if len(jobs) == 1 else str(uuid.uuid4())
    options = {name: value for name, value in (("model", model), ("tower", tower), ("app", app)) if value}
    body = msgpack.packb([[list(requests)], options, {}])
    headers = {
        "inferq_jobs": " ".join(jobs),
        "inferq_part": part,
        "inferq_history": "",
        "inferq_format": FORMAT,
        "inferq_owner": f"{model}{f'/{TOWER}' * tower} {app or ''}",
        "lang": "py",
        "task": task_name(kind),
        "id": task_id,
    }
    message = {
        "headers": headers,
        "properties": {"correlation_id": task_id, "body_encoding": "base64", "delivery_tag": task_id},
        "content-type": CONTENT_TYPE,
        "content-encoding": "binary",
        "body": base64.b64encode(body).decode(),
    }
    return orjson.dumps(message).decode()
