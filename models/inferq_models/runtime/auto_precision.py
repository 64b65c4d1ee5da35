"""Runs a version whose precision is `auto` at a lower one, if on this very device that agrees with fp32."""

import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from inferq.errors import InferqError, WorkerFault
from inferq.specs import ModelSpec
from inferq.tensors import Tensors
from inferq_models import samples
from inferq_models.formats.declared import SAMPLES
from inferq_models.runtime import agreement
from inferq_models.runtime.backend import Device, Runner

LOWEST_COSINE = 0.9995


class Runners:
    """A version's `usual` runner and, where that is not exact, the fp32 one behind it. `note` says why it is exact."""

    def __init__(self, spec: ModelSpec, folder: Path, device: Device) -> None:
        self._spec, self._folder, self._device = spec, folder, device
        self._loading = threading.Lock()
        self._exact: Runner | None = None
        self.note: str | None = None
        reduced = None
        try:
            reduced = self._reduced() if spec.auto_precision else None
        except WorkerFault:
            raise
        except InferqError as error:
            self.note = f"{spec.ref} runs in fp32. {error}"
        if reduced:
            self._exact = None  # It is seldom needed again, and takes as much memory.
        self.usual = reduced or self._load_exact()
        self.usual.warm_up()

    def _load_exact(self) -> Runner:
        with self._loading:
            self._exact = self._exact or self._device.backend.load(self._spec, self._folder, self._device)
            return self._exact

    def _reduced(self) -> Runner | None:
        spec = self._spec
        if (reduced := self._device.backend.load_reduced(spec, self._folder, self._device)) is None:
            return None
        inputs = samples.given(spec, self._folder / SAMPLES) or next(samples.made_up(spec, samples.for_auto(spec)))
        expected = agreement.reference(spec, self._load_exact(), inputs, agreement.float_outputs(spec))
        if not (lowest := agreement.measure(spec, reduced, expected).lowest) >= LOWEST_COSINE:
            found = f"In {reduced.precision} it agrees only to cosine {lowest:.5f}, and {LOWEST_COSINE} is required."
            raise InferqError("model_failed", found)
        return reduced

    def run(self, inputs: Tensors, outputs: Sequence[str]) -> tuple[Tensors, Runner]:
        """The outputs, and the runner that gave them."""
        runner = self.usual
        results = runner.run(inputs, outputs)
        is_reduced = runner is not self._exact
        if is_reduced and not all(np.isfinite(each).all() for each in results.values() if each.dtype.kind == "f"):
            runner = self._load_exact()
            results = runner.run(inputs, outputs)
        return results, runner
