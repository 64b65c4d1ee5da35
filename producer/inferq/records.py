"""A job's record: the JSON that Celery's result backend holds under the job's id.

A record is a head, which changes with the state, and a tail from `"task_id"` on, which is fixed at submit.
The Lua scripts swap heads without parsing anything.
"""

from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

import orjson

from inferq.display import storable
from inferq.errors import InferqError, JobFailed
from inferq.messages import Kind
from inferq.settings import DEFAULT_POOL
from inferq.specs import check_format

FORMAT = 1
INLINE_OUTPUT_BYTES = 16 * 1024

State = Literal["queued", "running", "succeeded", "failed", "cancelled"]
FINAL_STATES: tuple[State, ...] = ("succeeded", "failed", "cancelled")
_STATES: dict[str, State] = {
    "PENDING": "queued",
    "STARTED": "running",
    "SUCCESS": "succeeded",
    "FAILURE": "failed",
    "REVOKED": "cancelled",
}
_STATUSES = {state: status for status, state in _STATES.items()}
_STOCK_REVOKED = b'{"status": "REVOKED"'
"""Begins what a stock Celery worker on the same Redis writes over a job's record when it hears of a revoke."""
_REVOKED = {"exc_message": ["cancelled", "The job was revoked."]}
_FINAL_HEADS = tuple(f'{{"status":"{_STATUSES[state]}"'.encode() for state in FINAL_STATES)


@dataclass(frozen=True)
class JobStatus:
    """Where a job stands. Times are seconds since the epoch, by Redis's clock; `timings` are seconds per stage."""

    id: str
    kind: Kind
    state: State
    model: str
    pool: str = DEFAULT_POOL
    source: str | None = None
    uri: str | None = None
    error: JobFailed | None = None
    note: str | None = None
    submitted_at: float | None = None
    started_at: float | None = None
    finished_at: float | None = None
    timings: Mapping[str, float] = field(default_factory=dict)
    attempts: int = 0
    reused: bool = False
    batch_size: int | None = None
    worker: str | None = None
    device: str | None = None
    provider: str | None = None
    precision: str | None = None
    tokens: int = 0
    truncated: int = 0
    """How many of its texts were longer than the model takes, and were cut."""
    app: str | None = None

    @property
    def done(self) -> bool:
        return self.state in FINAL_STATES

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "error": self.error and {"code": self.error.code, "message": self.error.message}}


class Record:
    """A record as read from Redis."""

    def __init__(self, raw: bytes) -> None:
        self._fields: dict[str, Any] = orjson.loads(raw)
        if raw.startswith(_STOCK_REVOKED):
            self._fields |= {"format": FORMAT, "kind": "embed", "model": "", "result": _REVOKED}
        check_format(self._fields.get("format"), "The job's record", FORMAT)
        self.state = _STATES[self._fields["status"]]
        self.kind: Kind = self._fields["kind"]
        self.digest: str | None = self._fields.get("digest")

    @property
    def error(self) -> JobFailed | None:
        return JobFailed(*self._fields["result"]["exc_message"]) if self.state in ("failed", "cancelled") else None

    def result(self) -> dict[str, Any]:
        if error := self.error:
            raise error
        result: dict[str, Any] = self._fields["result"]
        return result

    def status(self) -> JobStatus:
        fields = self._fields
        return JobStatus(
            id=fields["task_id"],
            state=self.state,
            uri=self.result().get("uri") if self.state == "succeeded" else None,
            error=self.error,
            **{name: fields[name] for name in _PLAIN_FIELDS if name in fields},
        )


_PLAIN_FIELDS = JobStatus.__dataclass_fields__.keys() - {"id", "state", "uri", "error"}


def _tag_bytes(value: object) -> dict[str, str]:
    # kombu's JSON form for bytes, so that a plain Celery app gets bytes back.
    if not isinstance(value, bytes):
        raise TypeError(f"a record cannot hold {type(value).__name__}")
    return {"__type__": "base64", "__value__": b2a_base64(value, newline=False).decode()}


def untag(value: Any) -> Any:
    """Restores the bytes in a value taken from a record's result."""
    if isinstance(value, dict):
        return a2b_base64(value["__value__"])
    return [untag(each) for each in value] if isinstance(value, list) else value


def _encode(value: object) -> str:
    return orjson.dumps(value, _tag_bytes).decode()


def is_final(raw: bytes) -> bool:
    return raw.startswith(_FINAL_HEADS) or raw.startswith(_STOCK_REVOKED)


def tail(
    job_id: str, kind: Kind, model: str, pool: str | None, app: str | None, source: str | None, digest: str | None
) -> str:
    """The fixed fields. The submit script adds the time and the closing brace."""
    extra = ""
    for name, value in (("pool", pool), ("app", app), ("source", source), ("digest", digest)):
        if value:
            extra += f',"{name}":{_encode(value)}'
    return f',"task_id":{_encode(job_id)},"format":{FORMAT},"kind":"{kind}","model":"{model}"{extra}'


def final_heads(outcomes: Sequence[Mapping[str, Any]] | InferqError, **details: Any) -> tuple[State, list[str]]:
    """The state, and a head for each job that ended with a result, or one for an error. Empty details are left out."""
    state: State = "succeeded"
    if isinstance(outcomes, InferqError):
        state = "cancelled" if outcomes.code == "cancelled" else "failed"
        arguments = [outcomes.code, storable(outcomes.message[:4000])]
        outcomes = [{"exc_type": JobFailed.__name__, "exc_module": JobFailed.__module__, "exc_message": arguments}]
    shared = {"traceback": None, "date_done": datetime.now(UTC), **{k: v for k, v in details.items() if v}}
    status, fields = _STATUSES[state], _encode(shared).removeprefix("{").removesuffix("}")
    return state, [f'{{"status":"{status}","result":{_encode(each)},{fields}' for each in outcomes]
