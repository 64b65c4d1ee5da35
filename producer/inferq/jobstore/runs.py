"""The live state of bulk runs. Their lasting state lies with their output."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, Literal

from inferq.display import printable
from inferq.errors import InferqError
from inferq.jobstore import keys
from inferq.jobstore.connection import RedisConnection

RunState = Literal["running", "succeeded", "failed", "cancelled", "interrupted"]
CLIENT_PATIENCE = 20.0


@dataclass(frozen=True)
class Progress:
    """Where a run stands. `rows` grows until `planned`; `resumed` rows were finished by earlier attempts.

    `failed` counts rows as they fail. `saved` rows are embedded, but not yet `done`: their parts wait for a few slow
    ones. `note` says why some of the run waits.
    """

    id: str
    attempt: str
    state: RunState
    out: str
    model: str
    pool: str
    rows: int
    planned: bool
    embedded: int
    failed: int
    truncated: int
    stale: int
    resumed: int
    saved: int
    started_at: float
    finished_at: float | None
    error: InferqError | None
    note: str | None = None
    subfolders: tuple[str, ...] = ()
    """With several models, where in `out` each has its run. `model` then names them all."""

    @property
    def done(self) -> int:
        return self.embedded + self.failed

    def as_json(self) -> dict[str, Any]:
        return {**vars(self), "error": self.error and {"code": self.error.code, "message": self.error.message}}


def _by_part(fields: dict[str, Any], prefix: str) -> dict[str, int]:
    return {name.removeprefix(prefix): int(value) for name, value in fields.items() if name.startswith(prefix)}


class RunStore:
    def __init__(self, redis: RedisConnection) -> None:
        self._redis = redis

    async def step(self, step: str, run: str, attempt: str | None, **values: Any) -> int:
        """One of the steps in lua/run.lua. Answers 0 if the attempt is over."""
        settings = self._redis.settings
        answer: int = await self._redis.run(
            "run",
            step=step,
            run=run,
            attempt=attempt,
            patience=CLIENT_PATIENCE,
            seconds=settings.record_seconds,
            share=settings.max_redis_share,
            **values,
        )
        return answer

    async def start(self, run: str, attempt: str, **fields: str | int) -> None:
        flat = [each for pair in {"attempt": attempt, **fields}.items() for each in pair]
        await self.step("start", run, attempt, fields=flat)

    async def stop(self, run: str, attempt: str | None, state: RunState, error: InferqError | None = None) -> bool:
        fields = ["code", error.code, "message", error.message] if error else None
        return bool(await self.step("stop", run, attempt, state=state, fields=fields))

    @contextlib.asynccontextmanager
    async def attending(self, run: str, attempt: str) -> AsyncIterator[None]:
        """Keeps the run from counting as abandoned by its client."""

        async def attend() -> None:
            while True:
                with contextlib.suppress(InferqError):
                    await self.step("attend", run, attempt)
                await asyncio.sleep(CLIENT_PATIENCE / 8)

        task = asyncio.create_task(attend())
        try:
            yield
        finally:
            task.cancel()

    async def progress(self, run: str) -> Progress:
        found = await self._redis.do("HGETALL", (keys.RUN + run).encode(errors="replace"))
        if not found:
            raise InferqError("unknown_job", f"There is no run {printable(run, 80)}. Its record may have expired.")
        fields: dict[str, Any] = {name.decode(): value.decode() for name, value in found.items()}
        note = await self._redis.do("GET", keys.RUN_NOTE + fields["attempt"]) if fields["state"] == "running" else None
        failing = _by_part(fields, "failing:") if fields["state"] == "running" else {}
        fields["failed"] = int(fields.get("failed", 0)) + sum(failing.values())
        return Progress(
            note=note and note.decode(),
            id=run,
            subfolders=tuple(fields.get("subfolders", "").split()),
            planned="planned" in fields,
            saved=sum(max(0, rows - failing.get(part, 0)) for part, rows in _by_part(fields, "saved:").items()),
            started_at=float(fields["started_at"]),
            finished_at=float(fields.get("finished_at", 0)) or None,
            error=InferqError(fields["code"], fields["message"]) if "code" in fields else None,
            **{name: fields[name] for name in ("attempt", "state", "out", "model", "pool")},
            **{
                name: int(fields.get(name, 0))
                for name in ("rows", "embedded", "failed", "truncated", "stale", "resumed")
            },  # type: ignore[arg-type]
        )

    async def finished_parts(self, run: str, start: int) -> list[int]:
        return list(map(int, await self._redis.do("LRANGE", keys.FINISHED + run, start, -1)))

    async def open_parts(self, attempt: str) -> int:
        return int(await self._redis.do("SCARD", keys.PARTS + attempt))

    async def latest(self, limit: int) -> list[Progress]:
        return await self._each(await self._redis.do("ZREVRANGE", keys.RUNS, 0, limit - 1))

    async def active(self) -> list[Progress]:
        return await self._each(await self._redis.do("ZRANGE", keys.ACTIVE, 0, -1))

    async def _each(self, runs: list[bytes]) -> list[Progress]:
        found = []
        for run in runs:
            try:
                found.append(await self.progress(run.decode()))
            except InferqError as error:
                if error.code != "unknown_job":
                    raise
        return found
