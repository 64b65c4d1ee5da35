"""Staged files that hold the images of several jobs."""

import asyncio
import gc
import tracemalloc
import uuid

import pytest

from inferq.errors import InferqError, Unavailable
from inferq.storage.s3 import Storage
from inferq.storage.source_stores import SourceStores
from inferq_worker.fetching.fetcher import Fetcher, ImageLocation
from tests.support.processes import until

SIZE = 100_000
FILES = [bytes([n]) * SIZE for n in range(40)]


class Counted(Storage):
    """The real store, whose first `outages` downloads fail."""

    gets = outages = 0

    async def get(self, uri):
        self.gets += 1
        if self.gets <= self.outages:
            raise Unavailable("S3 is unavailable.")
        return await super().get(uri)


@pytest.fixture
def pack(stack):
    storage, uri = Counted(stack.settings, 1), f"s3://{stack.settings.bucket}/tests/{uuid.uuid4()}"
    asyncio.run(storage.put(uri, b"".join(FILES)))
    yield storage, uri
    storage.close()


def outcomes(fetcher, uri):
    """For each file, whether it came right, or the error's code."""

    async def read(n):
        try:
            async with fetcher.open(ImageLocation(uri, "The image", span=(n * SIZE, SIZE))) as image:
                return image.read() == FILES[n]
        except InferqError as error:
            return error.code

    async def main():
        return await asyncio.gather(*map(read, range(len(FILES))))

    return asyncio.run(main())


def test_a_pack_is_downloaded_once_for_jobs_that_take_turns_and_is_then_let_go(stack, pack):
    storage, uri = pack
    fetcher = Fetcher(stack.settings, SourceStores(storage), most=2)
    tracemalloc.start()
    gc.disable()  # A pack must not wait for a collection.
    try:
        assert outcomes(fetcher, uri) == [True] * len(FILES)
        assert tracemalloc.get_traced_memory()[1] > SIZE * len(FILES)
        # The thread that downloaded it may not have had its turn since.
        until(lambda: tracemalloc.get_traced_memory()[0] < SIZE * len(FILES))
    finally:
        gc.enable()
        tracemalloc.stop()
    assert storage.gets == 1


def test_a_failed_download_fails_only_the_jobs_that_waited_for_it(stack, pack):
    storage, uri = pack
    storage.outages = 1
    found = outcomes(Fetcher(stack.settings, SourceStores(storage), most=2), uri)
    assert found == ["unavailable"] * 2 + [True] * (len(FILES) - 2)


def test_a_pack_that_is_gone_and_an_image_over_the_limit_are_refused(stack, pack):
    storage, uri = pack
    assert set(outcomes(Fetcher(stack.settings, SourceStores(storage)), uri + "-gone")) == {"fetch_failed"}
    strict = stack.settings.model_copy(update={"max_image_bytes": SIZE - 1})
    assert set(outcomes(Fetcher(strict, SourceStores(storage)), uri)) == {"too_large"}
