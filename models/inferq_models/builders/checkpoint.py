"""Reads tensors from safetensors files, one at a time and as float32."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import ml_dtypes  # noqa: F401  Importing it teaches NumPy bfloat16.
import numpy as np
from safetensors import SafetensorError, safe_open

from inferq.tensors import Array
from inferq_models.formats import hf_files
from inferq_models.formats.files import HUB_CONFIG, list_files, refuse


@dataclass(frozen=True)
class Checkpoint:
    files: Mapping[str, Path]
    """The file that holds each tensor."""
    prefix: str = ""

    @classmethod
    def open(cls, folder: Path) -> Self:
        files: dict[str, Path] = {}
        for name in hf_files.checkpoint(list_files(folder)):
            try:
                with safe_open(folder / name, "np") as file:
                    files |= dict.fromkeys(file.keys(), folder / name)
            except SafetensorError as error:
                raise refuse(f"{name} is not a whole safetensors file ({error}). Download it again.") from None
        return cls(files)

    def under(self, prefix: str) -> Self:
        return replace(self, prefix=f"{self.prefix}{prefix}.")

    def holding(self, name: str, *roots: str) -> Self:
        """The part under the first of `roots` that has `name`. A model that was saved without a head has no root."""
        return next((each for each in map(self.under, roots) if name in each), self)

    def count(self, prefix: str) -> int:
        """How many numbered children `prefix` has."""
        start = f"{self.prefix}{prefix}."
        return len({name.removeprefix(start).partition(".")[0] for name in self.files if name.startswith(start)})

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.files

    def __getitem__(self, name: str) -> Array:
        key = self.prefix + name
        if key not in self.files:
            raise refuse(f"The checkpoint lacks {key}. Check that it is whole and belongs to its {HUB_CONFIG}.")
        # Opened for each tensor, so that the pages of a large file do not pile up in memory.
        with safe_open(self.files[key], "np") as file:
            if (kind := file.get_slice(key).get_dtype()) not in ("F16", "BF16", "F32", "F64"):
                raise refuse(f"The checkpoint holds {key} as {kind}. Use one that is not quantised.")
            return np.asarray(file.get_tensor(key), np.float32)

    def linear(self, name: str) -> tuple[Array, Array]:
        """A torch Linear's weight as (inputs, outputs), and its bias."""
        weight = self[f"{name}.weight"].T
        return weight, self[f"{name}.bias"] if f"{name}.bias" in self else np.zeros(weight.shape[1], np.float32)

    def pair(self, name: str) -> tuple[Array, Array]:
        """The weight and bias of a norm or a convolution. The first BERT checkpoints have other names for them."""
        weight, bias = ("gamma", "beta") if f"{name}.gamma" in self else ("weight", "bias")
        return self[f"{name}.{weight}"], self[f"{name}.{bias}"]
