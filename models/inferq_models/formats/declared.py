"""A model on its way in: what its source says about it, before any of that is checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from inferq.settings import DEFAULT_POOL, POOL_PATTERN
from inferq.specs import Agreement, Frozen, ModelSpec, Pooling, PrecisionChoice, TensorSpec, TextInput
from inferq.tensors import Array, Tensors

ENTRY = "model.onnx"
PRODUCER = "inferq"
"""The producer_name of the graphs that inferq builds."""
SAMPLES = "inferq.samples"
"""Beside a version's graph: the user's samples on which workers judge a lower precision, as .npz files."""


class Parameters(Frozen):
    """inferq's own settings. In a config.pbtxt each is a parameter named `inferq.FIELD`."""

    precision: PrecisionChoice = "fp32"
    agreement: Agreement | None = None
    pool: str = Field(default=DEFAULT_POOL, pattern=POOL_PATTERN)
    image_input: str | None = None
    embedding_output: str | None = None
    pooling: Pooling | None = None
    normalize: bool = False
    keep_batch_axis: bool = False
    text: TextInput | None = None


class Declared(Frozen):
    """A configuration. Shapes include the batch axis; an empty datatype or a shape of None is left to the graph."""

    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    labels: dict[str, tuple[str, ...]] = {}
    """By output."""
    max_batch: int | None = None
    queue_delay: float = 0
    parameters: Parameters = Parameters()


class Dense(NamedTuple):
    """`activation` is an ONNX operator."""

    weight: Array
    bias: Array
    activation: str | None


class Head(NamedTuple):
    """How a text model's tokens become one vector."""

    pooling: str | None = None
    pools_prompt: bool = True
    dense: tuple[Dense, ...] = ()
    normalize: bool = False


@dataclass(frozen=True)
class Candidate:
    name: str
    graph: Path
    declared: Declared = field(default_factory=Declared)
    processor: Mapping[str, Any] | None = None
    """The content of its preprocessor_config.json."""
    version: int | None = None
    companion: bool = False
    """Whether it only comes along with the model that the caller named, so that options do not apply to it."""
    samples: tuple[Tensors, ...] = ()
    tokenizer: Path | None = None
    head: Head | None = None
    """What is still to be added to its graph."""
    tower: Candidate | None = None


class Prepared(Frozen):
    """A model that passed its trial. With no `version`, it takes the next free one."""

    folder: Path
    version: int | None
    spec: ModelSpec
