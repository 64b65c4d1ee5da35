"""The temporary disk, where a body waits until its cost is known and the budget has room for it."""

import asyncio
import contextlib
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

from inferq.errors import InferqError
from inferq_gateway import tensor_codec
from inferq_gateway.memory.budget import Budget

IN_MEMORY_BYTES = 256 * 1024


@contextlib.contextmanager
def disk_errors() -> Iterator[None]:
    """Must enclose a file's closing too. Files must be buffered, since only those raise an error for a short write."""
    try:
        yield
    except OSError as error:
        raise InferqError(
            "unavailable",
            f"The gateway cannot use its temporary folder: {error.strerror}. Make room there, or set its TMPDIR.",
        ) from None


@contextlib.contextmanager
def temporary() -> Iterator[IO[bytes]]:
    with disk_errors(), tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as file:
        yield file


async def admit(
    budget: Budget, held: list[bytes], cost: Callable[[bytes], int], on_disk: Callable[[], None] = lambda: None
) -> None:
    """Makes this task's share what the body costs. `held` has the only reference to it, so that it can be dropped."""
    needed = await tensor_codec.sized(len(held[0]), cost, held[0])
    budget.check(needed)
    if budget.resize(needed):
        return
    with temporary() as file:
        await asyncio.to_thread(lambda: file.write(held.pop()))
        file.seek(0)
        on_disk()
        await budget.take(needed)
        await asyncio.to_thread(lambda: held.append(file.read()))
