"""`inferq up` and `inferq worker`: start, say when ready, and stop in order."""

import asyncio
import contextlib
import fcntl
import logging
import re
import signal
import sys
import time
from collections.abc import Iterator, Sequence

from inferq.errors import InferqError
from inferq.host.home import Notice, up_notice
from inferq.policy import Policy
from inferq.settings import DEFAULT_POOL, POOL_PATTERN, Settings
from inferq.storage.s3 import Storage
from inferq_ops.stack import LocalStack, web_processes
from inferq_ops.stack.local import Workers
from inferq_ops.stack.services import Services
from inferq_worker import logs
from inferq_worker.host.assignments import Assignment, Choice, plan


def settings_with(allow_fetch: Sequence[str] | None) -> Settings:
    settings = Settings.load()
    rules = (*settings.fetch_allow, *(allow_fetch or ()))
    Policy([*rules, *settings.output_allow])
    return settings.model_copy(update={"fetch_allow": rules})


@contextlib.contextmanager
def until_stopped(settings: Settings, source: str) -> Iterator[contextlib.ExitStack]:
    """Ctrl-C, SIGTERM and a closed terminal end the block in order. A second one ends the process at once."""
    logs.configure(source, settings.log_format)
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        numbers.append(signal.SIGHUP)

    def interrupt(*_: object) -> None:
        for number in numbers:
            signal.signal(number, signal.SIG_DFL)
        raise KeyboardInterrupt

    for number in numbers:
        signal.signal(number, interrupt)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as exits:
        yield exits


def _say(settings: Settings, text: str) -> None:
    if settings.log_format == "json":
        logging.getLogger(__name__).info("%s", text.strip())
    else:
        print(text, file=sys.stderr, flush=True)


def _described(assignments: Sequence[Assignment]) -> str:
    places = ", ".join(dict.fromkeys(each.device for each in assignments))
    return f"{len(assignments)} worker{'s' * (len(assignments) != 1)}" + (f" on {places}" if places else "")


def _serve(
    workers: Workers, servers: Sequence[web_processes.WebProcess] = (), services: Services | None = None
) -> None:
    while True:
        time.sleep(0.2)
        if services:
            services.health.report()
            services.revive()
        for server in servers:
            server.revive()
        if workers.ended.done():
            workers.ended.result()


@contextlib.contextmanager
def _only_one(notice: Notice) -> Iterator[None]:
    notice.home.mkdir(mode=0o700, parents=True, exist_ok=True)
    with notice.lock.open("a") as lock:
        if not notice.is_held():
            notice.path.unlink(missing_ok=True)
        for _ in range(20):  # Others take the lock for an instant to see whether it is held.
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.02)
        else:
            raise InferqError("conflict", f"`inferq up` is already running in {notice.home}.")
        yield


def up(settings: Settings, count: int | None, choice: Choice, *, token: bool) -> None:
    notice, stack = up_notice(settings.home), LocalStack(settings)
    assignments = plan(count, [DEFAULT_POOL], choice=choice)
    with until_stopped(settings, "up") as exits:
        stack.services.health.check_disk()
        exits.enter_context(_only_one(notice))
        exits.callback(stack.close)
        exits.callback(notice.path.unlink, missing_ok=True)
        stack.join()
        made = stack.services.secrets
        secrets = {
            "token": (settings.token or made.token) if token else None,
            "flower_password": settings.flower_password or made.flower_password,
        }
        stack.settings = stack.settings.model_copy(update=secrets)
        workers = stack.start_workers(assignments, quiet=False)
        stack.services.wait_until_ready()
        servers, variables = web_processes.start(stack.settings, exits)
        workers.wait_until_ready(stack.services.health.check_disk)
        for server in servers:
            server.wait_until_ready()
        notice.write(stack.variables | variables)
        _say(settings, f"inferq is up in {settings.home}, with {_described(workers.serving)}. Ctrl-C stops it.")
        _say(
            settings,
            f"  Gateway  {variables['INFERQ_GATEWAY_URL']}/docs, and gRPC at {variables['INFERQ_GRPC_ADDRESS']}",
        )
        _say(settings, f"  Flower   {variables['INFERQ_FLOWER_URL']}, as the user inferq")
        _say(settings, "Clients on this machine find it by themselves. `inferq env` prints its token and passwords.")
        _serve(workers, servers, stack.services)


def work(settings: Settings, count: int | None, choice: Choice, pools: Sequence[str] | None) -> None:
    pools = pools or [settings.pool or DEFAULT_POOL]
    if wrong := [pool for pool in pools if not re.match(POOL_PATTERN, pool)]:
        raise InferqError("bad_input", f"{wrong[0]!r} cannot name a pool. Use letters, digits, '_' and '-'.")
    assignments, settings = plan(count, pools, choice=choice), settings.located()
    with until_stopped(settings, "supervisor") as exits:
        workers = Workers(settings, assignments, None)
        exits.callback(workers.stop)
        with contextlib.closing(Storage(settings, patience=5)) as storage:
            try:
                asyncio.run(storage.ensure_bucket())
            except InferqError as error:
                _say(settings, f"inferq: {error}")
        workers.wait_until_ready()
        _say(settings, f"Serving the pool {', '.join(pools)} with {_described(workers.serving)}. Ctrl-C stops it.")
        _serve(workers)
