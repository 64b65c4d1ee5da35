"""Stands in for the worker during a trial run. It can run the upload's own models, and knows of the catalog's."""

import asyncio
import functools
import tempfile
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from inferq.errors import InferqError
from inferq.specs import ModelSpec
from inferq.tensors import Tensors, check_inputs, check_outputs
from inferq_models.formats.declared import Candidate
from inferq_models.formats.files import list_files, place, refuse
from inferq_models.pipelines.ensemble import Ensemble
from inferq_models.pipelines.host import Request
from inferq_models.pipelines.python import Instance, MissingLibrary, Program
from inferq_models.runtime.backend import Device
from inferq_models.runtime.runner import OnnxRunner
from inferq_models.upload import pipeline_candidate


class Rehearsal:
    def __init__(
        self, upload: Sequence[Candidate], catalog: Mapping[str, ModelSpec], scratch: Path, device: Device
    ) -> None:
        """`catalog` has the stored versions under every name, NAME:VERSION and alias."""
        self._upload, self._catalog, self._scratch, self._device = upload, catalog, scratch, device
        self._checked: dict[int, tuple[ModelSpec, Path]] = {}
        self._graphs: dict[Path, OnnxRunner] = {}
        self._idle: dict[Path, list[Instance]] = {}
        self.cut_short = False
        """Whether a run has needed a model that is not at hand, so that its failure proves nothing."""
        self.missing: MissingLibrary | None = None

    def add(self, index: int, spec: ModelSpec, folder: Path) -> None:
        self._checked[index] = spec.but(version=self._upload[index].version or 0), folder

    def step(self, ref: str) -> ModelSpec:
        """The model that a step names. One of this upload has version 0 if it is still to get a number."""
        if (index := pipeline_candidate.find(self._upload, ref)) is not None:
            return self._checked[index][0]
        if ref not in self._catalog:
            raise refuse(f"The step {ref} is neither in this upload nor in the catalog. Add that model first.")
        return self._catalog[ref]

    def program(self, spec: ModelSpec, folder: Path) -> Program:
        """Lays the stored files out as Triton does."""
        spec_there = spec.but(version=spec.version or 1)
        root = Path(tempfile.mkdtemp(dir=self._scratch), spec.name).resolve()
        for name in list_files(folder):
            place(folder / name, root / spec_there.path_of(name))
        return Program(spec, root / str(spec_there.version), self._device)

    def start(self, spec: ModelSpec, folder: Path) -> None:
        """Gives a Python model one more instance."""
        instance = Instance(self.program(spec, folder))
        try:
            instance.initialize()
        except InferqError:
            instance.close()
            raise
        self._idle.setdefault(folder, []).append(instance)

    def run(self, spec: ModelSpec, folder: Path, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
        return self._run(spec, folder, Request("trial", inputs, outputs), ())

    def _run(self, spec: ModelSpec, folder: Path, request: Request, callers: tuple[Path, ...]) -> Tensors:
        if folder in callers:
            raise InferqError("model_failed", f"{spec.name} calls itself, in a cycle.")
        call = functools.partial(self._call, (*callers, folder))
        if spec.platform == "ensemble":
            ensemble = Ensemble(spec, [self.step(each.model) for each in spec.steps])

            async def run_step(ref: str, inputs: Tensors, outputs: Sequence[str]) -> Tensors:
                return await asyncio.to_thread(call, ref, request._replace(inputs=inputs, outputs=outputs))

            return asyncio.run(ensemble.run(request.inputs, request.outputs, run_step))
        if spec.platform == "onnx":
            if folder not in self._graphs:
                self._graphs[folder] = OnnxRunner(spec, folder, self._device)
            return self._graphs[folder].run(request.inputs, request.outputs)
        instance = self._take(spec, folder)
        try:
            (answer,) = instance.execute([request], call)
        except MissingLibrary as error:
            self.missing = error
            raise
        finally:
            self._idle[folder].append(instance)
        if isinstance(answer, InferqError):
            raise answer
        return answer

    def reset(self) -> None:
        """Unloads all that a trial has loaded."""
        for instances in self._idle.values():
            for instance in instances:
                instance.close()
        self._idle, self._graphs, self.cut_short, self.missing = {}, {}, False, None

    def _take(self, spec: ModelSpec, folder: Path) -> Instance:
        while True:
            try:
                return self._idle[folder].pop()
            except LookupError:
                self.start(spec, folder)

    def _call(self, callers: tuple[Path, ...], ref: str, request: Request) -> Tensors:
        index = pipeline_candidate.find(self._upload, ref)
        if index is None or index not in self._checked:
            self.cut_short = True
            raise InferqError("unknown_model", f"{ref} is not at hand in a trial run.")
        spec, folder = self._checked[index]
        check_outputs(spec, request.outputs, 0)
        request = request._replace(inputs=check_inputs(spec, request.inputs))
        # In a thread of its own, as in a worker: the caller's may be running an event loop.
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(self._run, spec, folder, request, callers).result()
