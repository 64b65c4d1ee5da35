"""S3 for workers: the per-image calls go through obstore, at a fraction of boto3's CPU cost.

obstore's runtime hangs in a forked child, so clients, which must survive a fork, do not use this.
"""

import asyncio
import re
from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import IO, Any, TypeVar

from obstore import exceptions
from obstore.store import S3Store

from inferq.settings import Settings
from inferq.storage.layout import split_uri
from inferq.storage.s3 import ABSENT, STAMP, Storage, Stored, failure

T = TypeVar("T")

_REQUESTS = 64
_STATUS = re.compile(r"status code: (\d{3})")
# Keys that are legal in S3, but that obstore would refuse or alter.
_ODD_KEY = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")


class FastStorage(Storage):
    def __init__(self, settings: Settings, patience: float) -> None:
        super().__init__(settings, patience)
        self._stores: dict[str, S3Store] = {}
        self._slots = asyncio.Semaphore(_REQUESTS)

    async def _get(self, uri: str) -> bytes:
        async def get(store: S3Store, key: str) -> bytes:
            return bytes(await (await store.get_async(key)).bytes_async())

        return await (super()._get(uri) if _is_odd(uri) else self._fast(uri, get))

    async def _head(self, uri: str) -> Stored:
        async def head(store: S3Store, key: str) -> Stored:
            found = await store.get_async(key, options={"head": True})
            return Stored(uri, found.meta["size"], found.meta["e_tag"] or "", int(found.attributes.get(STAMP, 0)))

        return await (super()._head(uri) if _is_odd(uri) else self._fast(uri, head))

    async def put(self, uri: str, data: bytes, *, stamp: int = 0, expect: str | None = None) -> None:
        if _is_odd(uri):
            return await super().put(uri, data, stamp=stamp, expect=expect)
        mode: Any = "create" if expect == ABSENT else {"e_tag": expect} if expect else None
        attributes = {STAMP: str(stamp)} if stamp else None
        await self._fast(
            uri, lambda store, key: store.put_async(key, data, attributes=attributes, mode=mode, use_multipart=False)
        )
        return None

    async def download(self, uri: str, file: IO[bytes]) -> None:
        async def stream(store: S3Store, key: str) -> None:
            file.seek(0)
            file.truncate()
            async for chunk in (await store.get_async(key)).stream(1 << 20):
                file.write(chunk)
            file.flush()

        await (super().download(uri, file) if _is_odd(uri) else self._fast(uri, stream))

    async def _fast(self, uri: str, action: Callable[[S3Store, str], Awaitable[T]]) -> T:
        bucket, key = split_uri(uri)
        if bucket not in self._stores:
            self._stores[bucket] = await asyncio.to_thread(self._open, bucket)

        async def attempt() -> T:
            try:
                async with self._slots:
                    return await action(self._stores[bucket], key)
            except FileNotFoundError:
                raise failure(uri, 404, "") from None
            except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
                raise failure(uri, 412, "") from None
            except exceptions.BaseError as error:
                cause = str(error).partition("\n")[0]
                status = _STATUS.search(cause)
                raise failure(uri, int(status[1]) if status else None, cause[:400]) from None

        return await self._retrying(attempt)

    def _open(self, bucket: str) -> S3Store:
        settings = self.settings
        options: dict[str, Any] = {"endpoint": settings.s3_endpoint} if settings.s3_endpoint else {}
        if settings.aws_access_key_id and settings.aws_secret_access_key and settings.aws_region:
            options |= {
                "access_key_id": settings.aws_access_key_id,
                "secret_access_key": settings.aws_secret_access_key,
                "region": settings.aws_region,
            }
            if settings.aws_session_token:
                options["session_token"] = settings.aws_session_token
        else:
            from obstore.auth.boto3 import Boto3CredentialProvider

            try:
                # boto3 renews credentials 10 minutes before they end, so a copy is good for less than that.
                options["credential_provider"] = Boto3CredentialProvider(self.session(), ttl=timedelta(minutes=9))
            except ValueError:
                raise failure(f"s3://{bucket}", 400, "no AWS credentials were found.") from None
        return S3Store(
            bucket,
            client_options={"allow_http": True, "connect_timeout": "4s", "read_timeout": "20s", "timeout": "1h"},
            retry_config={"max_retries": 0},
            **options,
        )


def _is_odd(uri: str) -> bool:
    return bool(_ODD_KEY.search(split_uri(uri)[1]))
