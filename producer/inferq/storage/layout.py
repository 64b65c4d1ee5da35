"""Every S3 key in the deployment's bucket, as `s3://` URIs."""

import hashlib
from dataclasses import dataclass
from urllib.parse import quote

from inferq.errors import InferqError

SPEC = "inferq.json"
TOMBSTONE = "inferq.removed"
CLAIM = "inferq.claim"
ALIAS = "inferq.alias"
CONFIG = "config.pbtxt"

_LONGEST_NAME = 240  # MinIO keeps each path segment as a file name


def file_name(text: str) -> str:
    """Any text as one path segment. Different texts give different segments."""
    if not isinstance(text, str) or not text:
        raise InferqError("bad_input", f"A key is a text of at least one character; given: {text!r}.")
    quoted = quote(text, safe="", errors="surrogatepass")
    if len(quoted) <= _LONGEST_NAME:
        return quoted
    return f"{quoted[:100]}%%{hashlib.sha256(quoted.encode()).hexdigest()}"


def split_uri(uri: str) -> tuple[str, str]:
    bucket, _, key = uri[len("s3://") :].partition("/")
    return bucket, key


@dataclass(frozen=True)
class Layout:
    bucket: str
    app: str | None = None

    @property
    def models(self) -> str:
        return f"s3://{self.bucket}/models/"

    @property
    def runs(self) -> str:
        return f"s3://{self.bucket}/runs/"

    def model(self, ref: str) -> str:
        """The folder of NAME or of NAME:VERSION."""
        return f"{self.models}{ref.replace(':', '/')}/"

    def versions(self, name: str) -> str:
        """The folder of a model's embeddings."""
        return f"s3://{self.bucket}/embeddings/{name}/"

    def embeddings(self, ref: str, output: str | None = None) -> str:
        """`output` is given only where it is not the version's own choice."""
        folder = self.versions(ref.replace(":", "/")) + (f"app-{self.app}/" if self.app else "")
        return f"{folder}output-{file_name(output)}/" if output else folder

    def by_hash(self, ref: str, sha256: str, output: str | None) -> str:
        return f"{self.embeddings(ref, output)}sha256/{sha256}.npy"

    def by_key(self, ref: str, name: str, output: str | None) -> str:
        """`name` comes from `file_name`."""
        return f"{self.embeddings(ref, output)}key/{name}.npy"

    def staging(self, owner: str) -> str:
        """The folder for a job's or a run's inputs and large outputs, which goes when its record does."""
        return f"s3://{self.bucket}/staging/{owner}/"
