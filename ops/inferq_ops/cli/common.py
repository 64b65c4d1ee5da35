"""What every command uses: running a call on a stack, and printing. It imports nothing that is slow to load."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table

from inferq.display import printable
from inferq.errors import InferqError

if TYPE_CHECKING:
    from inferq.aio import AsyncClient
    from inferq.jobs import AsyncJob


out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)


def run[T](coroutine: Coroutine[Any, Any, T]) -> T:
    logging.basicConfig(format="inferq: %(message)s")
    return asyncio.run(coroutine)


def ask[T](call: Callable[[AsyncClient], Awaitable[T]], **how: Any) -> T:
    """Gives `call` a client. `how` goes to `connection.connected`."""
    from inferq_ops.cli.connection import connected

    async def connect_and_call() -> T:
        async with connected(**how) as q:
            return await call(q)

    return run(connect_and_call())


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*("" if cell is None else printable(str(cell)) for cell in row))
    # Never wrapped: ids and URIs must stay whole, to be copied.
    for line in Console(markup=False, emoji=False, width=10_000).render_lines(table, pad=False):
        out.print("".join(segment.text for segment in line).rstrip())


def show_time(seconds: float | None) -> str | None:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}" if seconds else None


async def waited[T](job: AsyncJob[T], doing: str) -> T:
    """The job's result, with a spinner meanwhile, and the reason if it has to wait."""
    started, note = time.monotonic(), None
    with err.status(doing) if err.is_terminal else contextlib.nullcontext() as spinner:
        result = asyncio.ensure_future(job.result())
        try:
            while not (await asyncio.wait([result], timeout=1))[0]:
                if spinner:
                    spinner.update(f"{doing} {time.monotonic() - started:.0f} s")
                with contextlib.suppress(InferqError):
                    if time.monotonic() - started > 5 and not note and (note := (await job.status()).note):
                        err.print(f"Waiting: {printable(note)}")
        finally:
            result.cancel()
        return result.result()
