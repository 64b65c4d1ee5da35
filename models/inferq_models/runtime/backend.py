"""The seam between models and what runs their graphs. A new back end is one module in `backends/`."""

import abc
import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from inferq.specs import ModelSpec
from inferq.tensors import Array, Tensors

if TYPE_CHECKING:
    from inferq_models.runtime.gpu_decode.decoder import GpuDecoder


@dataclass(frozen=True)
class Device:
    """A back end by its `name`, and what it may use.

    A model may have `runs` going on at once, of `threads` each. `note` says why a GPU has no `decoder`.
    `arena_bytes` bounds a model's memory on a GPU, and `cache` is a folder for what is compiled for this hardware.
    """

    name: str = "cpu"
    threads: int = 1
    arena_bytes: int = 0
    cache: Path | None = None
    driver_cuda: tuple[int, int] | None = None
    after_failure: Callable[[], None] | None = None
    runs: int = 1
    decoder: GpuDecoder | None = None
    note: str | None = None

    @cached_property
    def backend(self) -> Backend:
        found: Backend = importlib.import_module(f"{__package__}.backends.{self.name}").BACKEND
        return found

    @property
    def is_accelerator(self) -> bool:
        """Whether models run apart from the cores and their memory."""
        return self.backend.memory != "cpu"


class Runner(abc.ABC):
    """A loaded graph. Any number of threads may call `run` at once."""

    device: Device
    provider: str
    precision: str
    takes_pixels = False
    """Whether `run` also takes decoded pictures, under the name `feed.PIXELS`, and normalises them itself."""
    decoder: GpuDecoder | None = None

    @abc.abstractmethod
    def run(self, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        """The named outputs, or all if none is named."""

    def warm_up(self) -> None:  # noqa: B027
        """Does now what would slow the first runs."""


class Backend(abc.ABC):
    provider: str
    """Its name in a job's status."""
    memory = "cpu"
    """Where a graph's tensors lie while it runs."""

    @abc.abstractmethod
    def load(self, spec: ModelSpec, folder: Path, device: Device, shared: Mapping[str, Any] | None = None) -> Runner:
        """`shared` has the weights that other graphs use too, each from `share`."""

    def load_reduced(self, spec: ModelSpec, folder: Path, device: Device) -> Runner | None:
        """An fp32 graph at the precision that is quick on this device. None if there is none."""
        return None

    def share(self, weight: Array) -> Any:
        return weight

    def open_decoder(self, device: Device) -> GpuDecoder | None:
        """Raises, with the cause, if the device should decode JPEGs and cannot."""
        return None

    def check(self, device: Device) -> Callable[[], bool]:
        """Raises, with the cause and the remedy, unless it works on this machine. Gives a function to ask again."""
        return lambda: True
