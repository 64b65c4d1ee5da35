"""A Hugging Face repository whose files are downloaded one by one, as they prove to be needed."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import HfApi, constants, errors, hf_hub_download, try_to_load_from_cache

from inferq.display import printable
from inferq.errors import InferqError
from inferq_models.faults import raise_if_disk
from inferq_models.formats.files import HUB_CONFIG, list_files, refuse

_ADDRESS = re.compile(r"(?P<repo>[^/@]+(?:/[^/@]+)?)(?:/(?P<file>[^@]+\.onnx))?(?:@(?P<revision>.+))?")
_REFUSALS = (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError)


class Repository:
    def __init__(self, address: str) -> None:
        """`address` is `ORG/REPO[/FILE.onnx][@REVISION]`."""
        self.label = f"hf:{printable(address, 200)}"
        found = _ADDRESS.fullmatch(address)
        if not found:
            raise refuse(f"{self.label} is not of the form hf:ORG/REPO[/FILE.onnx][@REVISION].")
        self._repo, self._revision = found["repo"], found["revision"]
        self.graph: str | None = found["file"]
        self.outage: InferqError | None = None
        """Why `names` has only the files that were downloaded earlier."""

    def names(self) -> list[str]:
        try:
            with self._errors():
                return HfApi().list_repo_files(self._repo, revision=self._revision)
        except InferqError as error:
            if error.code == "fetch_failed":
                # Offline, what was downloaded earlier still serves.
                cached = try_to_load_from_cache(self._repo, HUB_CONFIG, revision=self._revision)
                if isinstance(cached, str):
                    self.outage = error
                    return list_files(Path(cached).parent)
            raise

    def fetch(self, name: str) -> Path:
        with self._errors():
            return Path(hf_hub_download(self._repo, name, revision=self._revision))

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except errors.RemoteEntryNotFoundError as error:
            raise refuse(f"{self.label} lacks a file that the model needs: {_first_line(error)}") from None
        except Exception as error:
            raise_if_disk(error, constants.HF_HUB_CACHE)
            status = getattr(getattr(error, "response", None), "status_code", None)
            if isinstance(error, _REFUSALS) or status in (401, 403, 404):
                raise refuse(
                    f"{self.label} is not on the Hugging Face hub, or is private. Check the name, or set HF_TOKEN."
                ) from None
            raise InferqError(
                "fetch_failed",
                f"{self.label} could not be downloaded ({_first_line(error)}). "
                "Check the connection, or give a local folder with its files.",
            ) from None


def _first_line(error: Exception) -> str:
    return printable(str(error).strip().partition("\n")[0], 200) or type(error).__name__
