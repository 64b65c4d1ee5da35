"""The connection to Redis: plain, TLS or through Sentinel, with retries and the Lua scripts."""

import asyncio
import functools
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

import msgpack
import redis.asyncio
from redis import exceptions
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from inferq.concurrency.backoff import Backoff
from inferq.display import redact
from inferq.errors import InferqError, Unavailable
from inferq.jobstore import keys
from inferq.settings import Settings

SOCKET_SECONDS = 4
_PASSING = (exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ReadOnlyError, OSError)
_PASSING_REPLIES = ("MISCONF", "NOREPLICAS", "BUSY", "MASTERDOWN", "Link with MASTER", "Can't run script with write")
_TOUCH = f"#!lua flags=allow-oom\nredis.call('SET', '{keys.BELL}replica', '', 'PX', 1000)"
RIGHTS = "~* &* +@all -@dangerous +info"
"""An ACL rule that is enough for every part of inferq."""
# One command for each way in which an ACL commonly falls short.
_NEEDED = (
    ("INFO",),
    ("TIME",),
    ("WAIT", "1", "1"),
    ("SUBSCRIBE", keys.NEWS + "*"),
    *(("PUBLISH", channel + "*", "") for channel in (keys.NEWS, keys.RECORD)),
    *(("SET", key + "*", "") for key in (keys.RECORD, keys.QUEUE, keys.LEASE)),
)


@dataclass(frozen=True)
class Script:
    text: str
    sha: str


@functools.cache
def script(name: str) -> Script:
    folder = Path(__file__).with_name("lua")
    names = "".join(f"local {key} = {value!r}\n" for key, value in vars(keys).items() if key.isupper())
    # A full Redis must still drain, so scripts may write past the limit. Those that add work check it themselves.
    text = (
        f"#!lua flags=allow-oom\n{names}{(folder / 'common.lua').read_text()}"
        f"local function main()\n{(folder / f'{name}.lua').read_text()}end\n"
        "if a.durable then return {main(), has_replica()} end\nreturn main()"
    )
    return Script(text, hashlib.sha1(text.encode(), usedforsecurity=False).hexdigest())


def arguments(**values: object) -> bytes:
    packed: bytes = msgpack.packb(values, use_bin_type=False)  # Redis's msgpack predates the binary type
    return packed


def connect(settings: Settings) -> redis.asyncio.Redis:
    url = settings.redis_url or ""
    options: dict[str, Any] = {
        "socket_timeout": None,  # Commands are timed below.
        "socket_connect_timeout": SOCKET_SECONDS / 2,
        "socket_keepalive": True,
        "retry": Retry(NoBackoff(), 0),
        "protocol": 2,
    }
    if not url.startswith("sentinel://"):
        client: redis.asyncio.Redis = redis.asyncio.Redis.from_url(url, max_connections=10_000, **options)
        return client
    nodes = [urlsplit(each) for each in url.split(";")]
    sentinel = redis.asyncio.Sentinel(
        [(node.hostname or "", node.port or 26379) for node in nodes],
        sentinel_kwargs={**options, "socket_timeout": 1, "password": settings.sentinel_password},
        username=unquote(nodes[0].username or "") or None,
        password=unquote(nodes[0].password or "") or None,
        db=int(nodes[0].path.strip("/") or 0),
        **options,
    )
    client = sentinel.master_for(settings.redis_master, max_connections=10_000)
    return client


class RedisConnection:
    """Retries each command for `patience` seconds, so every command sent through it must be safe to repeat."""

    def __init__(self, settings: Settings, patience: float) -> None:
        self.settings = settings
        self.client = connect(settings)
        self.database = int(self.client.connection_pool.connection_kwargs.get("db") or 0)
        self.unchecked_rights: tuple[tuple[str, ...], ...] = _NEEDED
        """The commands that the next script makes sure of before it does anything."""
        # A master that Sentinel watches can be replaced at any time, so there a replica is a must.
        self._needs_replica = self._has_replica = (settings.redis_url or "").startswith("sentinel://")
        self._backoff = Backoff(0.005, 0.5, seconds=patience)

    async def do(self, *command: object) -> Any:
        return await self._retrying(lambda: self.client.execute_command(*command))  # type: ignore[no-untyped-call]

    async def run(self, script_name: str, /, *, durable: bool = False, **values: object) -> Any:
        """Runs a script. Where Redis has a replica, a `durable` one returns only once that has its writes."""
        code, packed = script(script_name), arguments(durable=durable, rights=self.unchecked_rights, **values)

        async def send(*command: object) -> Any:
            if not durable:
                return await self.client.execute_command(*command)  # type: ignore[no-untyped-call]
            if not self._has_replica:
                answer, self._has_replica = await self.client.execute_command(*command)  # type: ignore[no-untyped-call]
                if not self._has_replica:
                    return answer
            pipe = self.client.pipeline(transaction=False)
            pipe.execute_command(*command)
            # WAIT covers only this connection's writes, and a repeated script makes none.
            pipe.eval(_TOUCH, 0)
            pipe.wait(1, 1500)
            (answer, has_replica), _, confirmations = await pipe.execute()
            self._has_replica = self._needs_replica or has_replica
            if self._has_replica and not confirmations:
                raise exceptions.ConnectionError("no replica confirmed the write")
            return answer

        async def attempt() -> Any:
            try:
                return await send("EVALSHA", code.sha, 0, packed)
            except exceptions.NoScriptError:
                return await send("EVAL", code.text, 0, packed)

        answer = await self._retrying(attempt)
        self.unchecked_rights = ()
        return answer

    async def _retrying[T](self, command: Callable[[], Awaitable[T]]) -> T:
        task = asyncio.current_task()
        cancels = task.cancelling() if task else 0

        async def attempt() -> T:
            try:
                async with asyncio.timeout(SOCKET_SECONDS):
                    answer = await command()
            except (exceptions.RedisError, OSError) as cause:
                error = self._explained(cause)
                if isinstance(error, Unavailable) and isinstance(cause, exceptions.ResponseError):
                    await self.client.connection_pool.disconnect(inuse_connections=False)
                raise error from None
            if task and task.cancelling() > cancels:  # Asking a sentinel can swallow a cancellation.
                raise asyncio.CancelledError
            return answer

        return await self._backoff.retry(attempt)

    def _explained(self, cause: Exception) -> InferqError:
        where, text = ";".join(map(redact, (self.settings.redis_url or "").split(";"))), str(cause).strip()
        if isinstance(cause, exceptions.NoPermissionError) or "ACL failure in script" in text:
            return InferqError("forbidden", f"Redis at {where} refuses: {text}. Give the user the rights {RIGHTS}")
        message = f"Redis at {where} is unavailable: {text.rstrip('.') or 'no answer'}."
        passing = isinstance(cause, _PASSING) or any(reply in text for reply in _PASSING_REPLIES)
        if passing and not isinstance(cause, exceptions.AuthenticationError):
            return Unavailable(message)
        return InferqError("unavailable", message)

    async def close(self) -> None:
        await self.client.aclose()
        manager = getattr(self.client.connection_pool, "sentinel_manager", None)
        for sentinel in manager.sentinels if manager else ():
            await sentinel.aclose()
