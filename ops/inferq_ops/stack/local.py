"""The local stack as one object, for the command and for tests."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import IO, Any, Self

from inferq.settings import DEFAULT_POOL, Settings
from inferq_ops.stack.services import Services, open_log
from inferq_worker.host.assignments import Assignment, plan
from inferq_worker.host.supervisor import Supervisor


class Workers:
    """A supervisor on a thread of its own. `ended` raises if no worker can start."""

    def __init__(self, settings: Settings, assignments: Sequence[Assignment], output: IO[bytes] | None) -> None:
        self._supervisor = Supervisor(settings, assignments, output)
        self.ended: Future[None] = Future()
        self.ended.set_running_or_notify_cancel()
        self._thread = threading.Thread(target=self._run, name="supervisor", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        try:
            self.ended.set_result(asyncio.run(self._supervisor.run()))
        except Exception as error:
            self.ended.set_exception(error)

    def wait_until_ready(self, check: Callable[[], None] = lambda: None) -> None:
        """`check` raises if waiting is of no use."""
        while not self._supervisor.is_ready:
            check()
            if self.ended.done():
                return self.ended.result()
            time.sleep(0.02)
        return None

    @property
    def serving(self) -> list[Assignment]:
        return self._supervisor.serving

    def stop(self) -> None:
        self._supervisor.stop()
        self._thread.join()


class LocalStack:
    """Redis, MinIO and workers for as long as the block lasts. Keyword arguments override single settings.

    >>> with LocalStack(home=folder) as stack, Client(stack.settings) as q: ...
    """

    def __init__(self, settings: Settings | None = None, *, workers: int | None = 1, **overrides: Any) -> None:
        """With `workers=None` there are as many as the machine calls for."""
        self.settings = Settings.load(settings, **overrides)
        self.services = Services(self.settings)
        self._count = workers
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> Self:
        try:
            self.join()
            workers = self.start_workers(plan(self._count, [DEFAULT_POOL]))
            self.services.wait_until_ready()
            workers.wait_until_ready(self.services.health.check_disk)
        except BaseException:
            self.close()
            raise
        return self

    def join(self) -> None:
        """Starts or joins Redis and MinIO, without waiting for them."""
        self._exits.callback(self.services.leave)
        self.variables = self.services.join().variables()
        self.settings = self.settings.joining(self.variables)

    def start_workers(self, assignments: Sequence[Assignment], *, quiet: bool = True) -> Workers:
        """Quiet workers write to logs/worker.log in the home."""
        log = self._exits.enter_context(open_log(self.settings.home, "worker").open("ab")) if quiet else None
        workers = Workers(self.settings, assignments, log)
        self._exits.callback(workers.stop)
        return workers

    def close(self) -> None:
        self._exits.close()

    def __exit__(self, *_: object) -> None:
        self.close()
