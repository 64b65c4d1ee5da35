"""Receives gRPC messages. grpc.aio tells a message's size only once it is whole, and cannot pause one that it reads."""

import asyncio
import functools
from typing import Any

import grpc
import psutil

from inferq.concurrency.slots import Slots
from inferq.errors import InferqError
from inferq.settings import Settings
from inferq_gateway import tensor_codec
from inferq_gateway.memory import costs, spool
from inferq_gateway.memory.budget import FREE_BYTES, Budget

_TURN_SECONDS = 0.1
_GROWTH_BYTES = 500_000
_DRIFT_BYTES = 64 << 20
_MOST_CREDIT = 256
_MOST_PEERS = 10_000
_WINDOW_BYTES = 256 * 1024
_CONTENTS = {6: costs.FP32_RATE, 7: costs.FP64_RATE, 8: costs.STRING_RATE}
_RATES: costs.Rates = {5: {5: _CONTENTS}, 7: costs.RAW_RATE}  # inputs.contents, and raw_input_contents


def _cost(data: bytes) -> int:
    return costs.of_protobuf(data, _RATES) + (costs.of_strings(data) if b"BYTES" in data else 0)


class Intake:
    """Infer calls take turns to be read. Each small one earns its connection a call more that may go without."""

    def __init__(self, budget: Budget, settings: Settings) -> None:
        self._budget, self._settings = budget, settings
        self.message_seconds = 4 * settings.gateway_stall_seconds
        self._turns = Slots(lambda: max(1, budget.total >> 30))
        self._with_turn: dict[object, asyncio.TimerHandle] = {}
        self._credit: dict[str, int] = {}
        self._reading: dict[asyncio.Task[Any] | None, float] = {}
        self._small_bytes = budget.largest_small // costs.RAW_RATE
        self._clock = 0.0
        self._process = psutil.Process()
        self._ample_rss = self._process.memory_info().rss + max(budget.total // 4, _DRIFT_BYTES)

    def options(self) -> dict[str, float]:
        stall_ms = 1000 * self._settings.gateway_stall_seconds
        return {
            "grpc.max_receive_message_length": min(
                self._settings.max_request_bytes, self._budget.total // 5, 2**31 - 1
            ),
            # Probing widens the window until calls that nobody reads yet have sent all that they have.
            "grpc.http2.bdp_probe": 0,
            "grpc.http2.lookahead_bytes": _WINDOW_BYTES,
            # Only the end of its connection frees a reply that a frozen client has stopped reading.
            "grpc.keepalive_time_ms": stall_ms,
            "grpc.keepalive_timeout_ms": stall_ms,
            "grpc.http2.ping_timeout_ms": stall_ms,
            "grpc.http2.max_pings_without_data": 0,
        }

    async def read(self, context: Any) -> bytes:
        """The one message of a call."""
        task = asyncio.current_task()
        self._reading[task] = self._clock
        try:
            data: bytes = await context.read()
        except asyncio.CancelledError:
            if task is None or task in self._reading:
                raise
            task.uncancel()
            message = f"The request did not arrive in {self.message_seconds:g} s (4 x INFERQ_GATEWAY_STALL_SECONDS)."
            raise InferqError("timeout", f"{message} Send less at once.") from None
        finally:
            self._reading.pop(task, None)
        if data is grpc.aio.EOF:
            raise tensor_codec.bad("The call has no request.")
        return data

    async def receive(self, context: Any, *, streamed: bool = False) -> list[bytes]:
        """An infer message, under this task's share if it needs one. At the end of a stream, the list is empty."""
        peer, task = context.peer(), None
        if credit := self._credit.get(peer):
            self._credit[peer] = credit - 1
        else:
            await self._turns.acquire()
            self._watch_turn(task := asyncio.current_task(), self._process.memory_info().rss, self._clock)
        try:
            # A stream may idle, and so has no deadline.
            held = [await (context.read() if streamed else self.read(context))]
            if held[0] is grpc.aio.EOF:
                return []
            count, earned = len(held[0]), self._credit.get(peer, 0) + (1 if task else 2)
            if count > self._small_bytes:
                self._credit[peer] = 0
            elif earned <= _MOST_CREDIT:
                self._credit[peer] = earned
            if count > FREE_BYTES:
                if task in self._with_turn:
                    self._with_turn[task].cancel()  # The turn lasts until the message is charged or on disk.
                await spool.admit(self._budget, held, _cost, functools.partial(self._end_turn, task))
            return held
        finally:
            if task:
                self._end_turn(task)

    def limit_task(self) -> None:
        """Cancels this task, and so ends its share, unless it is done in the time that a message has."""
        task = asyncio.current_task()
        assert task
        timer = asyncio.get_running_loop().call_later(self.message_seconds, task.cancel)
        task.add_done_callback(lambda _: timer.cancel())

    def _watch_turn(self, task: object, rss: int, since: float) -> None:
        """The process's memory is the only sign that a message is arriving. An idle call is read on without a turn."""

        def look() -> None:
            now = self._process.memory_info().rss
            is_idle = abs(now - rss) < _GROWTH_BYTES and now - self._budget.used < self._ample_rss
            if is_idle or self._clock - since > self.message_seconds:
                self._end_turn(task)
            else:
                self._watch_turn(task, now, since)

        self._with_turn[task] = asyncio.get_running_loop().call_later(_TURN_SECONDS, look)

    def _end_turn(self, task: object) -> None:
        if (timer := self._with_turn.pop(task, None)) is not None:
            timer.cancel()
            self._turns.release()

    def tick(self, seconds: float) -> None:
        """Times out the calls whose message is late."""
        for task, since in list(self._reading.items()):
            if task and self._clock - since >= self.message_seconds:
                del self._reading[task]
                task.cancel()
        self._clock += seconds
        if len(self._credit) > _MOST_PEERS:
            self._credit.clear()
