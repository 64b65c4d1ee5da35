"""What an S3 request that did not succeed means."""

from inferq.display import printable
from inferq.errors import InferqError, Unavailable
from inferq.storage.layout import split_uri

# S3 and its kin send these with a 4xx status, though the same request can succeed later.
_PASSING_CODES = {
    "RequestTimeout",
    "IncompleteBody",
    "BadDigest",
    "XAmzContentSHA256Mismatch",
    "SlowDown",
    "OperationAborted",
    "QuotaExceeded",
    "XMinioAdminBucketQuotaExceeded",
}
_ACCESS_CODES = {"NoSuchBucket", "ExpiredToken", "InvalidToken", "TokenRefreshRequired", "AuthorizationHeaderMalformed"}


class Missing(InferqError):
    """There is no such object, or no such bucket."""


class Superseded(InferqError):
    """A conditional write found something other than it expected."""


class NoAccess(InferqError):
    """This process cannot use the deployment's own bucket, whatever it asks for."""


def failure(uri: str, status: int | None, code: str, cause: str, own_bucket: str | None) -> InferqError:
    """The error for a request that got this HTTP status, or none, and this error code from S3."""
    shown = printable(uri, 300)
    if status is None or status >= 500 or status in (408, 429) or code in _PASSING_CODES:
        return Unavailable(f"S3 is unavailable for {shown}: {cause}")
    if split_uri(uri)[0] == own_bucket and (status in (301, 401, 403) or code in _ACCESS_CODES):
        return NoAccess("forbidden", f"S3 refused {shown}: {cause}")
    if status == 404:
        return missing(uri)
    if status in (409, 412):
        return superseded(uri)
    return InferqError("forbidden", f"S3 refused {shown}: {cause}")


def missing(uri: str) -> Missing:
    return Missing("fetch_failed", f"{printable(uri, 300)} does not exist in S3, or its bucket does not.")


def superseded(uri: str) -> Superseded:
    return Superseded("conflict", f"{printable(uri, 300)} was changed by another writer.")
