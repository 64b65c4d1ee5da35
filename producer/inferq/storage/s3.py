"""S3 through boto3, which runs in threads and is safe across a fork.

boto3 is slow to import, so that waits for the first call. Each thread begins with a plain `import boto3`, and so waits
for the one that is loading it. Threads that began with its submodules or its dependencies would deadlock in Python's
import locks, which raises an error.
"""

import asyncio
import math
import os
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import urlsplit

from inferq.concurrency.backoff import Backoff
from inferq.display import redact
from inferq.errors import InferqError
from inferq.settings import Settings, SourceStore
from inferq.storage.failures import Missing, Superseded, failure
from inferq.storage.layout import split_uri

if TYPE_CHECKING:
    import boto3
    from boto3.s3.transfer import TransferConfig
    from mypy_boto3_s3 import S3Client


ABSENT = "*"
"""As the `expect` of a put: the object must not exist yet."""
STAMP, ORIGINS = "inferq-stamp", "inferq-origins"
LINK_SECONDS = 3600
_THREADS = 16


@dataclass(frozen=True)
class Stored:
    uri: str
    size: int
    etag: str
    stamp: int = 0
    origins: str = ""
    """See inferq/keyed.py."""


class Storage:
    """Objects by their `s3://` URI. While S3 is unavailable, each call is retried for `patience` seconds.

    It is the deployment's store or, given `other`, that one, which never sees the deployment's credentials.
    """

    def __init__(self, settings: Settings, patience: float, other: SourceStore | None = None) -> None:
        self.settings = settings
        self.patience = patience
        self.other = other
        self.endpoint = other.endpoint if other else settings.s3_endpoint
        self._backoff = Backoff(0.02, 2, seconds=patience)
        self._threads = ThreadPoolExecutor(_THREADS, "s3")
        self._lock = threading.RLock()
        self._session: boto3.Session | None = None
        self._clients: dict[str | None, S3Client] = {}
        self._bare_etags = False

    async def get(self, uri: str) -> bytes | None:
        try:
            return await self._get(uri)
        except Missing:
            return None

    async def head(self, uri: str) -> Stored | None:
        try:
            return await self._head(uri)
        except Missing:
            return None

    async def get_range(self, uri: str, start: int, length: int) -> bytes:
        span = f"bytes={start}-{start + length - 1}"
        return await self._call(uri, lambda s3, at: s3.get_object(**at, Range=span)["Body"].read())

    async def _get(self, uri: str) -> bytes:
        return await self._call(uri, lambda s3, at: s3.get_object(**at)["Body"].read())

    async def _head(self, uri: str) -> Stored:
        def head(s3: S3Client, at: dict[str, Any]) -> Any:
            try:
                return s3.head_object(**at)
            except s3.exceptions.ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] not in (400, 403):
                    raise
            # The answer to HEAD has no body, and so lacks the code that says what is wrong.
            found = s3.get_object(**at)
            found["Body"].close()
            return found

        found = await self._call(uri, head)
        metadata = {name.lower(): value for name, value in found["Metadata"].items()}
        return Stored(
            uri, found["ContentLength"], found["ETag"], int(metadata.get(STAMP, 0)), metadata.get(ORIGINS, "")
        )

    async def put(self, uri: str, data: bytes, *, stamp: int = 0, origins: str = "", expect: str | None = None) -> None:
        """Raises Superseded unless the object's ETag is `expect`, if that is given."""
        metadata = {name: str(value) for name, value in ((STAMP, stamp), (ORIGINS, origins)) if value}
        if expect is None or expect == ABSENT:
            return await self._put(uri, data, metadata, expect)
        bare = self._bare_etags
        try:
            await self._put(uri, data, metadata, expect.strip('"') if bare else expect)
        except Superseded:
            # Ceph and Spaces refuse an ETag in its quotes, which other stores need.
            if bare or (found := await self.head(uri)) is None or found.etag != expect:
                raise
            await self._put(uri, data, metadata, expect.strip('"'))
            self._bare_etags = True
        return None

    async def _put(self, uri: str, data: bytes, metadata: dict[str, str], expect: str | None) -> None:
        extra: dict[str, Any] = {"Metadata": metadata} if metadata else {}
        if expect:
            extra["IfNoneMatch" if expect == ABSENT else "IfMatch"] = expect
        await self._call(uri, lambda s3, at: s3.put_object(**at, Body=data, **extra))

    async def upload(self, uri: str, path: Path) -> None:
        await self._call(uri, lambda s3, at: s3.upload_file(str(path), **at, Config=_transfers()))

    async def download(self, uri: str, file: IO[bytes]) -> None:
        def stream(s3: S3Client, at: dict[str, Any]) -> None:
            file.seek(0)
            file.truncate()
            for chunk in s3.get_object(**at)["Body"].iter_chunks(1 << 20):
                file.write(chunk)
            file.flush()

        await self._call(uri, stream)

    async def copy(self, source: str, uri: str) -> None:
        bucket, key = split_uri(source)
        await self._call(uri, lambda s3, at: s3.copy_object(**at, CopySource={"Bucket": bucket, "Key": key}))

    async def delete(self, uri: str) -> None:
        await self._call(uri, lambda s3, at: s3.delete_object(**at))

    async def delete_folder(self, prefix: str) -> None:
        async for page in self._pages(prefix):
            await asyncio.gather(*(self.delete(each.uri) for each in _objects(prefix, page)))

    async def objects(self, prefix: str) -> AsyncIterator[Stored]:
        """All that starts with `prefix`, in order of key."""
        async for page in self._pages(prefix):
            for each in _objects(prefix, page):
                yield each

    async def children(self, prefix: str) -> list[str]:
        """The names of the files and folders directly in a folder."""
        skip = len(split_uri(prefix)[1])
        names = []
        async for page in self._pages(prefix, Delimiter="/"):
            names += [each["Prefix"][skip:-1] for each in page.get("CommonPrefixes", [])]
            names += [each["Key"][skip:] for each in page.get("Contents", [])]
        return names

    async def _pages(self, prefix: str, **options: Any) -> AsyncIterator[Any]:
        while True:
            page = await self._call(
                prefix, lambda s3, at: s3.list_objects_v2(Bucket=at["Bucket"], Prefix=at["Key"], **options)
            )
            yield page
            if not page.get("IsTruncated"):
                return
            options["ContinuationToken"] = page["NextContinuationToken"]

    async def link(self, uri: str) -> str:
        """A signed link, under the name by which users reach S3."""
        endpoint = self.settings.s3_public_endpoint or self.settings.s3_endpoint
        return await self._call(
            uri, lambda _, at: self.client(endpoint).generate_presigned_url("get_object", at, LINK_SECONDS)
        )

    def links_expire_at(self) -> float:
        """For a link that has just been made. It ends with the credentials that signed it, as a role's do."""
        expiry = getattr(self.session().get_credentials(), "_expiry_time", None)
        return min(time.time() + LINK_SECONDS, expiry.timestamp() if expiry else math.inf)

    async def ensure_bucket(self) -> None:
        def create(s3: S3Client, at: dict[str, Any]) -> None:
            region: Any = s3.meta.region_name
            where: Any = {} if region == "us-east-1" else {"CreateBucketConfiguration": {"LocationConstraint": region}}
            s3.create_bucket(Bucket=at["Bucket"], **where)

        try:
            await self.check_bucket()
        except Missing:
            try:
                await self._call(f"s3://{self.settings.bucket}", create)
            except Superseded:
                await self.check_bucket()

    async def check_bucket(self) -> float:
        """Answers the time by the store's clock."""
        from email.utils import parsedate_to_datetime

        found = await self._call(f"s3://{self.settings.bucket}", lambda s3, at: s3.head_bucket(Bucket=at["Bucket"]))
        return parsedate_to_datetime(found["ResponseMetadata"]["HTTPHeaders"]["date"]).timestamp()

    async def check_access(self) -> None:
        """Raises if the store is down, or refuses this process."""
        await self.head(f"s3://{self.settings.bucket}/models/inferq.probe")

    def session(self) -> boto3.Session:
        with self._lock:
            if self._session is None:
                import boto3

                own, other = self.settings, self.other
                self._session = (
                    boto3.Session(
                        other.access_key_id,
                        other.secret_access_key,
                        other.session_token,
                        other.region,
                        profile_name=other.profile,
                    )
                    if other
                    else boto3.Session(
                        own.aws_access_key_id, own.aws_secret_access_key, own.aws_session_token, own.aws_region
                    )
                )
            return self._session

    @property
    def place(self) -> str:
        """For messages."""
        known = self._clients.get(self.endpoint)
        address = redact(self.endpoint or (known.meta.endpoint_url if known else "AWS"))
        if self.other is None:
            return address
        login = f"the profile {self.other.profile}" if self.other.profile else "its own keys"
        return f"{address}, with {'no credentials' if self.other.is_public else login}"

    def ca_bundle(self) -> str | None:
        """The file of the authorities that the store's certificate may come from, if not the usual ones."""
        named: str | None = self.session()._session.get_config_variable("ca_bundle")
        return named or os.environ.get("SSL_CERT_FILE")

    def client(self, endpoint: str | None) -> S3Client:
        with self._lock:
            if endpoint not in self._clients:
                session = self.session()
                from botocore import UNSIGNED
                from botocore.config import Config

                config = Config(
                    signature_version=UNSIGNED if self.other and self.other.is_public else "s3v4",
                    proxies={} if is_loopback(endpoint) else None,
                    s3={"addressing_style": "path" if endpoint else "auto"},
                    request_checksum_calculation="when_required",
                    response_checksum_validation="when_required",
                    retries={"total_max_attempts": 1},
                    connect_timeout=4,
                    read_timeout=20,
                    max_pool_connections=2 * _THREADS,
                )
                self._clients[endpoint] = session.client(
                    "s3", endpoint_url=endpoint, verify=self.ca_bundle(), config=config
                )
            return self._clients[endpoint]

    async def _call[T](self, uri: str, action: Callable[[S3Client, dict[str, Any]], T]) -> T:
        def attempt() -> T:
            import boto3
            from botocore import exceptions
            from urllib3.exceptions import HTTPError

            bucket, key = split_uri(uri)
            try:
                return action(self.client(self.endpoint), {"Bucket": bucket, "Key": key})
            except (
                exceptions.NoCredentialsError,
                exceptions.PartialCredentialsError,
                exceptions.ProfileNotFound,
            ) as error:
                raise self._failure(uri, 401, "", error) from None
            except exceptions.ParamValidationError as error:
                raise self._failure(uri, 400, "", error) from None
            except (exceptions.ClientError, exceptions.BotoCoreError, boto3.exceptions.Boto3Error, HTTPError) as error:
                answer = getattr(error, "response", None) or getattr(error.__context__, "response", None) or {}
                status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode")
                code = answer.get("Error", {}).get("Code", "")
                raise self._failure(uri, status, code, error) from None

        return await self._backoff.retry(lambda: asyncio.get_running_loop().run_in_executor(self._threads, attempt))

    def _failure(self, uri: str, status: int | None, code: str, error: Exception) -> InferqError:
        if self.other:
            return failure(uri, status, code, f"{error} (asked at {self.place})", own_bucket=None)
        return failure(uri, status, code, str(error), self.settings.bucket)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for client in self._clients.values():
            client.close()


def is_loopback(endpoint: str | None) -> bool:
    """No proxy can reach such a store, so HTTP_PROXY and its kin must not apply."""
    host = urlsplit(endpoint or "").hostname or ""
    return host in ("localhost", "::1") or host.startswith("127.")


def _objects(prefix: str, page: Any) -> list[Stored]:
    bucket = split_uri(prefix)[0]
    return [Stored(f"s3://{bucket}/{each['Key']}", each["Size"], each["ETag"]) for each in page.get("Contents", [])]


def _transfers() -> TransferConfig:
    from boto3.s3.transfer import TransferConfig

    return TransferConfig(multipart_threshold=64 << 20, multipart_chunksize=16 << 20, max_concurrency=4)
