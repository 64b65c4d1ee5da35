"""What a caller can say about a model that it uploads."""

from collections.abc import Sequence
from typing import Any

from pydantic import ConfigDict, Field

from inferq.settings import POOL_PATTERN
from inferq.specs import Frozen, Pooling, PrecisionChoice

SOURCE_FOLDER = "source"
"""In an upload's staging folder: the model's own files."""
PREPROCESS_FILE = "preprocessor_config.json"
"""In an upload's staging folder: the file given as `preprocess`."""
SAMPLES_FOLDER = "samples"
"""In an upload's staging folder: pictures, or .npz files of inputs, for the trial run."""


class TensorConfig(Frozen):
    """As in Triton: `dims` and `reshape` leave out the batch axis if the model has a `max_batch_size`."""

    model_config = ConfigDict(extra="forbid")

    name: str
    datatype: str
    dims: Sequence[int]
    reshape: Sequence[int] | None = None
    optional: bool = False
    labels: Sequence[str] | None = None


class ModelConfig(Frozen):
    """A model's configuration, in place of a config.pbtxt. What it leaves out is read from the graph."""

    model_config = ConfigDict(extra="forbid")

    inputs: Sequence[TensorConfig] = ()
    outputs: Sequence[TensorConfig] = ()
    max_batch_size: int = Field(default=0, ge=0)


class UploadOptions(Frozen):
    """Each of these, where given, overrides the model's own configuration."""

    model_config = ConfigDict(extra="forbid")

    version: int | None = Field(default=None, ge=1, lt=10**18)
    config: ModelConfig | None = None
    precision: PrecisionChoice | None = None
    max_batch: int | None = Field(default=None, ge=0)
    embedding_output: str | None = None
    pooling: Pooling | None = None
    normalize: bool | None = None
    pool: str | None = Field(default=None, pattern=POOL_PATTERN)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)
