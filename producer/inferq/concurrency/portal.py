"""Lets blocking code call the asynchronous core, which then runs on one background thread per process."""

import asyncio
import functools
import os
import selectors
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, Concatenate

_loops: dict[int, asyncio.AbstractEventLoop] = {}


def _loop() -> asyncio.AbstractEventLoop:
    if known := _loops.get(os.getpid()):
        return known
    # Unlike epoll, poll keeps nothing in the kernel that a forked child could disturb.
    made = asyncio.SelectorEventLoop(selectors.PollSelector())
    loop = _loops.setdefault(os.getpid(), made)
    if loop is made:
        threading.Thread(target=loop.run_forever, name="inferq", daemon=True).start()
    else:
        made.close()
    return loop


def call[T](coroutine: Coroutine[Any, Any, T]) -> T:
    future = asyncio.run_coroutine_threadsafe(coroutine, _loop())
    try:
        return future.result()
    except BaseException:
        future.cancel()
        raise


def blocking[**P, T](method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]) -> Callable[Concatenate[Any, P], T]:
    """The blocking twin of an async method, for a class that holds the async object as `_aio`."""
    return blocking_as(lambda result: result, method)


def blocking_as[T, W, **P](
    wrap: Callable[[T], W], method: Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]
) -> Callable[Concatenate[Any, P], W]:
    """Like `blocking`, for a method whose result has a blocking twin too."""

    @functools.wraps(method)
    def twin(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> W:
        return wrap(call(method(self._aio, *args, **kwargs)))

    return twin


def iterate[T](items: AsyncIterator[T]) -> Iterator[T]:
    async def step() -> list[T]:
        async for item in items:
            return [item]
        return []

    try:
        while found := call(step()):
            yield found[0]
    finally:
        if close := getattr(items, "aclose", None):
            # Not waited for: the collector may run this on any thread, the loop's own included.
            loop = _loop()
            loop.call_soon_threadsafe(lambda: asyncio.ensure_future(close()))
