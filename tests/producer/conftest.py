import asyncio
import inspect

import pytest

from inferq import AsyncClient


class Awaited:
    """Drives an async object on a private event loop, so that one test serves both clients."""

    def __init__(self, target, runner):
        self._target, self._runner = target, runner

    def __getattr__(self, name):
        return self._wrap(getattr(self._target, name))

    def __call__(self, *args, **kwargs):
        plain = [[getattr(x, "_target", x) for x in arg] if isinstance(arg, list) else arg for arg in args]
        return self._wrap(self._target(*plain, **kwargs))

    def _wrap(self, value):
        if inspect.isasyncgen(value):

            async def collect(items=value):
                return [item async for item in items]

            value = collect()
        if inspect.iscoroutine(value):
            value = self._runner.run(value)
        if isinstance(value, list):
            return [self._wrap(item) for item in value]
        return Awaited(value, self._runner) if callable(value) or type(value).__name__.startswith("Async") else value


@pytest.fixture(params=["Client", "AsyncClient"])
def either(request, q, stack):
    if request.param == "Client":
        yield q
        return
    with asyncio.Runner() as runner:
        client = Awaited(AsyncClient(stack.settings), runner)
        yield client
        client.close()
