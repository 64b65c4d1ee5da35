"""S3 for workers: the per-image calls go through obstore, at a fraction of boto3's CPU cost.

obstore only ever succeeds, or finds an object missing or changed. Any other call is made again by boto3, which follows
a bucket to its region, reads any header, and knows S3's error codes.

obstore's runtime hangs in a forked child, so clients, which must survive a fork, do not use this.
"""

import asyncio
import logging
import re
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlsplit

from obstore import exceptions
from obstore.store import S3Store

from inferq.settings import Settings, SourceStore
from inferq.storage.failures import missing, superseded
from inferq.storage.layout import split_uri
from inferq.storage.s3 import ABSENT, ORIGINS, STAMP, Storage, Stored, is_loopback

log = logging.getLogger(__name__)

_REQUESTS = 64
_MOST_FAILURES = 8
_REST_SECONDS = 10
# Keys that are legal in S3, but that obstore would refuse or alter.
_ODD_KEY = re.compile(r"(^|/)\.{0,2}(/|$)|[\x00-\x1f\x7f]")


@dataclass
class _Bucket:
    """After several `failures` in a row, obstore is left out until `resume_at`."""

    store: S3Store | None
    failures: int = 0
    resume_at: float = 0


class FastStorage(Storage):
    def __init__(self, settings: Settings, patience: float, other: SourceStore | None = None) -> None:
        super().__init__(settings, patience, other)
        self._buckets: dict[str, _Bucket] = {}
        self._opening = asyncio.Lock()
        self._slots = asyncio.Semaphore(_REQUESTS)

    async def _get(self, uri: str) -> bytes:
        async def get(store: S3Store, key: str) -> bytes:
            return bytes(await (await store.get_async(key)).bytes_async())

        return await self._fast(uri, get, partial(super()._get, uri))

    async def _head(self, uri: str) -> Stored:
        async def head(store: S3Store, key: str) -> Stored:
            found = await store.get_async(key, options={"head": True})
            stamp, origins = int(found.attributes.get(STAMP, 0)), found.attributes.get(ORIGINS, "")
            return Stored(uri, found.meta["size"], found.meta["e_tag"] or "", stamp, origins)

        return await self._fast(uri, head, partial(super()._head, uri))

    async def _put(self, uri: str, data: bytes, metadata: dict[str, str], expect: str | None) -> None:
        mode: Any = "create" if expect == ABSENT else {"e_tag": expect} if expect else None

        async def put(store: S3Store, key: str) -> None:
            await store.put_async(key, data, attributes=metadata or None, mode=mode, use_multipart=False)

        await self._fast(uri, put, partial(super()._put, uri, data, metadata, expect))

    async def download(self, uri: str, file: IO[bytes]) -> None:
        async def stream(store: S3Store, key: str) -> None:
            file.seek(0)
            file.truncate()
            async for chunk in (await store.get_async(key)).stream(1 << 20):
                file.write(chunk)
            file.flush()

        await self._fast(uri, stream, partial(super().download, uri, file))

    async def _fast[T](
        self, uri: str, by_obstore: Callable[[S3Store, str], Awaitable[T]], by_boto3: Callable[[], Awaitable[T]]
    ) -> T:
        name, key = split_uri(uri)
        bucket = self._buckets.get(name) or await self._open(name)
        async with self._slots:
            if bucket.store and time.monotonic() >= bucket.resume_at and not _ODD_KEY.search(key):
                try:
                    answer = await by_obstore(bucket.store, key)
                    bucket.failures = 0
                    return answer
                except exceptions.AlreadyExistsError, exceptions.PreconditionError:
                    raise superseded(uri) from None
                except Exception as error:
                    if isinstance(error, FileNotFoundError) and "NoSuchBucket" not in str(error):
                        raise missing(uri) from None
                    bucket.failures += 1
                    if bucket.failures >= _MOST_FAILURES:
                        bucket.resume_at = time.monotonic() + _REST_SECONDS
        return await by_boto3()

    async def _open(self, name: str) -> _Bucket:
        async with self._opening:
            if name not in self._buckets:
                try:
                    self._buckets[name] = _Bucket(await asyncio.to_thread(self._store, name))
                except Exception as error:
                    log.warning("The bucket %s is left to boto3, which is slower: %s", name, type(error).__name__)
                    self._buckets[name] = _Bucket(None)
        return self._buckets[name]

    def _store(self, bucket: str) -> S3Store:
        """Takes from boto3 whatever the settings leave open, so that both reach the same store in the same way."""
        settings = self.settings
        endpoint = self.endpoint or self.client(None).meta.endpoint_url
        client: Any = {"allow_http": True, "connect_timeout": "4s", "read_timeout": "20s", "timeout": "1h"}
        if endpoint.startswith("https://") and (authorities := self.ca_bundle()):
            client["root_certificate"] = Path(authorities).read_bytes()
        if is_loopback(endpoint):  # Naming a proxy is the one way to turn off those of the environment.
            client |= {"proxy_url": endpoint, "proxy_excludes": urlsplit(endpoint).hostname}
        # obstore reads AWS_ENDPOINT_URL_S3 for itself, and prefers it to a plain endpoint.
        options: dict[str, Any] = {"endpoint": endpoint, "aws_endpoint_url_s3": endpoint}
        if self.other and self.other.is_public:
            options |= {"skip_signature": True, "region": self.client(self.endpoint).meta.region_name}
        elif not self.other and settings.aws_access_key_id and settings.aws_secret_access_key and settings.aws_region:
            options |= {
                "access_key_id": settings.aws_access_key_id,
                "secret_access_key": settings.aws_secret_access_key,
                "region": settings.aws_region,
            }
            if settings.aws_session_token:
                options["session_token"] = settings.aws_session_token
        else:
            from obstore.auth.boto3 import Boto3CredentialProvider

            # boto3 renews credentials 10 minutes before they end, so a copy is good for less than that.
            options["credential_provider"] = Boto3CredentialProvider(self.session(), ttl=timedelta(minutes=9))
        return S3Store(bucket, client_options=client, retry_config={"max_retries": 0}, **options)
