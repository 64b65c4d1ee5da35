"""kombu's Redis transport, made to pop and lease a message in one step. All use of kombu's internals is here.

Stock kombu blocks in BRPOP on the queue and notes the message afterwards, so a kill in between loses it. Here BRPOP
waits only for a bell, and lua/take.lua does the popping. Acknowledging and redelivering belong to the leases.
"""

import os
import time
from typing import Any, Protocol

import kombu.transport
import orjson
from kombu.transport import redis as stock
from redis import exceptions

from inferq.jobstore import keys
from inferq.jobstore.connection import arguments, script
from inferq_worker.work.backlog import Room
from inferq_worker.work.delivery import Taken

TAKEN = "inferq_taken"
"""The property under which a delivered message carries its `Taken`."""
_ATTENTIVE_SECONDS = 3600
"""Stock Celery apps ring no bell, so for this long after one of their tasks the worker looks more often."""
_HEAD_START = 0.0005
"""Seconds in which the event loop has Python's lock to itself for what was just taken, and further messages gather."""


class Intake(Protocol):
    """The worker, as the transport sees it."""

    name: str
    pools: tuple[str, ...]
    lease_seconds: float
    record_fields: str

    def room(self) -> Room: ...

    def check(self, message: Any) -> None: ...

    def refuse(self, taken: Taken, error: Exception) -> None: ...
    def adopt(self, taken: Taken, text: bytes) -> None: ...


class _Unacknowledged(stock.QoS):  # type: ignore[misc]
    def append(self, message: Any, delivery_tag: str) -> None:
        """The message is leased already."""

    def ack(self, delivery_tag: str) -> None:
        """The lease ends with the message's jobs."""

    def reject(self, delivery_tag: str, requeue: bool = False) -> None:
        """A lease that nobody renews runs out."""

    def restore_visible(self, *args: Any, **kwargs: Any) -> None:
        """Heartbeats do this. Stock kombu would also requeue the messages of other apps that share this Redis."""


class _Leasing(stock.Channel):  # type: ignore[misc]
    QoS = _Unacknowledged
    _intake: Intake
    _primed = False
    _deaf_until = _attentive_until = 0.0

    def _brpop_start(self, timeout: float | None = None) -> None:
        """Sends the wait for a bell and, behind it, the take, which Redis runs the moment that the wait ends."""
        intake, code, connection = self._intake, script("take"), self.client.connection
        room = intake.room()._asdict()
        bells = [
            f"worker:{intake.name}",
            *(f"{kind}:{pool}" for kind in ("jobs", "express", "shards") if room[kind] for pool in intake.pools),
        ]
        packed = arguments(
            lease=f"{intake.name}/{os.urandom(8).hex()}-",
            pools=intake.pools,
            seconds=intake.lease_seconds,
            worker=intake.record_fields,
            **room,
        )
        # A new connection may find the script unknown, and the bells of waiting messages expired.
        seconds = 0.1 if time.monotonic() < self._attentive_until else 1
        wait = ("BRPOP", *(keys.BELL + bell for bell in bells), seconds) if self._primed else ("PING",)
        take = ("EVALSHA", code.sha) if self._primed else ("EVAL", code.text)
        self._in_poll, self._brpop_sent_at, self._primed = connection, time.monotonic(), True
        connection.send_packed_command(connection.pack_commands([wait, (*take, 0, packed)]))

    def _brpop_read(self, **options: Any) -> bool:
        connection = self.client.connection
        try:
            connection.read_response()
            now, edition, leased = connection.read_response()
        except exceptions.ResponseError as error:
            # A master that became a replica says so only in its replies. Connecting again finds the new one.
            connection.disconnect()
            raise exceptions.ConnectionError(str(error)) from error
        except self.connection_errors:
            connection.disconnect()
            raise
        finally:
            self._in_poll = None
        for lease, pool, text, *headers in leased:
            jobs, part, history, how = (each.decode(errors="replace") for each in headers)
            about = history.split(), edition.decode(), pool.decode(), how != "turn"
            taken = Taken(lease.decode(), float(now), jobs.split(), part, len(text), *about)
            if how == "foreign":
                self._attentive_until = time.monotonic() + _ATTENTIVE_SECONDS
                self._intake.adopt(taken, text)
            else:
                self._hand_over(taken, text)
        if leased:
            time.sleep(_HEAD_START)
        return True

    def _hand_over(self, taken: Taken, text: bytes) -> None:
        try:
            message = orjson.loads(text)
            self._intake.check(message)
            message["properties"][TAKEN] = taken
            deliver = self.connection._callbacks.get(keys.QUEUE + taken.pool)
            if deliver:  # If the consumer has just stopped, the lease runs out by itself.
                deliver(message)
        except Exception as error:
            self._intake.refuse(taken, error)

    def _subscribe(self) -> None:
        if time.monotonic() > self._deaf_until:
            super()._subscribe()

    def _receive(self) -> bool:
        try:
            return bool(super()._receive())
        except exceptions.OutOfMemoryError:
            # A full Redis refuses new subscriptions. Remote control can wait; draining the queue cannot.
            self._in_listen, self._deaf_until = None, time.monotonic() + 5
            return False

    def _queue_bind(self, *args: Any) -> None:
        try:
            super()._queue_bind(*args)
        except exceptions.OutOfMemoryError:
            # Nothing here reads the bindings back, and a worker must be able to start on a Redis that is full.
            return


def install(intake: Intake) -> None:
    """Makes this process's Redis transports feed the worker.

    They are replaced by scheme, since kombu looks the scheme up again whenever it fails over to another sentinel.
    """
    kinds = {
        ("redis", "rediss"): (stock.Transport, (_Leasing,)),
        ("sentinel",): (stock.SentinelTransport, (_Leasing, stock.SentinelChannel)),
    }
    for schemes, (base, channels) in kinds.items():
        leasing = type("Transport", (base,), {"Channel": type("Channel", channels, {"_intake": intake})})
        kombu.transport._transport_cache.update(dict.fromkeys(schemes, leasing))
