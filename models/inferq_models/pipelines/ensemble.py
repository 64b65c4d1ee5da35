"""Ensembles: how their steps must fit together, and in what order they run."""

import asyncio
import graphlib
from collections.abc import Awaitable, Callable, Sequence

from inferq.errors import InferqError
from inferq.specs import ModelSpec, Shape, Step, TensorSpec
from inferq.tensors import Array, Tensors, agree, check_inputs, fits, reshape, show_shape
from inferq_models.formats.files import refuse

RunStep = Callable[[str, Tensors, Sequence[str]], Awaitable[Tensors]]


class Ensemble:
    def __init__(self, spec: ModelSpec, models: Sequence[ModelSpec]) -> None:
        """`models` has the model of each step."""
        self._spec, self._models = spec, models
        self._outputs = {each.name: each for each in spec.outputs}
        self._makers = {tensor: index for index, step in enumerate(spec.steps) for tensor in step.outputs.values()}
        self._after = [{self._makers[t] for t in step.inputs.values() if t in self._makers} for step in spec.steps]

    def check(self) -> None:
        """Raises `bad_model` unless every tensor has one source, of the type and shape that its readers take."""
        spec = self._spec
        sources = {each.name: (_inside(each), f"the input of {spec.name}") for each in spec.inputs}
        for step, model in zip(spec.steps, self._models, strict=True):
            if spec.max_batch > model.max_batch > 0:
                raise refuse(
                    f"{spec.name} has max_batch_size {spec.max_batch}, and its step {model.name} takes at most "
                    f"{model.max_batch}. Lower the one or raise the other."
                )
            for name, tensor in step.outputs.items():
                if tensor in sources:
                    raise refuse(f"{tensor} comes both from {sources[tensor][1]} and from {model.name}. Rename one.")
                sources[tensor] = _named(model, "output", model.outputs, name), f"the output {name} of {model.name}"

        def check_reader(tensor: str, model: ModelSpec, reader: TensorSpec, what: str) -> None:
            if tensor not in sources:
                raise refuse(f"Nothing gives {tensor}, which {what} needs. The tensors are {', '.join(sources)}.")
            source, origin = sources[tensor]
            shapes = self._readings(tensor, source.shape or (), model)
            suits = source.shape is None or reader.shape is None or any(agree(each, reader.shape) for each in shapes)
            if source.datatype != reader.datatype or not suits:
                raise refuse(
                    f"{tensor} is {source.datatype} {show_shape(source.shape)} as {origin}, and "
                    f"{reader.datatype} {show_shape(reader.shape)} as {what}. Make the two agree."
                )
            if source.optional and not reader.optional:
                raise refuse(f"{tensor} is optional as {origin}, and {what} is required. Make the two agree.")

        for step, model in zip(spec.steps, self._models, strict=True):
            for name, tensor in step.inputs.items():
                reader = _named(model, "input", model.inputs, name)
                check_reader(tensor, model, reader, f"the input {name} of {model.name}")
            if unfed := [each.name for each in model.inputs if not each.optional and each.name not in step.inputs]:
                raise refuse(f"The step {model.name} needs {', '.join(unfed)}. Add that to its input_map.")
        for output in spec.outputs:
            check_reader(output.name, spec, _inside(output), f"the output of {spec.name}")
        try:
            graphlib.TopologicalSorter(dict(enumerate(self._after))).prepare()
        except graphlib.CycleError as error:
            names = " -> ".join(self._models[index].name for index in error.args[1])
            raise refuse(f"The steps of {spec.name} form a cycle: {names}. Change their input_map.") from None

    async def run(self, inputs: Tensors, outputs: Sequence[str], run_step: RunStep) -> Tensors:
        """Runs the steps that the outputs depend on, each as soon as its inputs are there."""
        names = outputs or [each.name for each in self._spec.outputs]
        tensors, waiting = dict(inputs), self._needed(names)
        for each in self._spec.inputs:
            if each.reshape is not None and each.name in inputs:
                tensors[each.name] = reshape(inputs[each.name], each.shape, each.reshape)
        done: set[int] = set()
        running: set[asyncio.Task[None]] = set()

        async def advance(index: int) -> None:
            tensors.update(await self._step(self._spec.steps[index], self._models[index], tensors, run_step))
            done.add(index)

        try:
            while waiting or running:
                ready = [index for index in waiting if self._after[index] <= done]
                waiting.difference_update(ready)
                if len(ready) == 1 and not running:
                    await advance(ready[0])  # A task would cost two more turns of the loop.
                    continue
                running.update(asyncio.create_task(advance(index)) for index in ready)
                ended, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                if errors := [error for task in ended if (error := task.exception())]:
                    # The job is answerable for a crash until its last step has stopped.
                    await asyncio.gather(*running, return_exceptions=True)
                    raise errors[0]
        finally:
            for task in running:
                task.cancel()
        return {name: self._output(self._outputs[name], tensors[name]) for name in names}

    def _output(self, spec: TensorSpec, array: Array) -> Array:
        array = self._read(spec.name, array, self._spec, spec.shape if spec.reshape is None else spec.reshape)
        return (
            array
            if spec.reshape is None or array.ndim != len(spec.reshape)
            else reshape(array, spec.reshape, spec.shape)
        )

    def _readings(self, tensor: str, shape: Shape, reader: ModelSpec) -> list[Shape]:
        """As in Triton, a batch of one is made or undone between a model that takes batches and one that does not."""
        maker = self._models[self._makers[tensor]] if tensor in self._makers else self._spec
        if reader.max_batch and not maker.max_batch:
            return [shape, (1, *shape)]
        is_one = shape[:1] == (1,) or (shape[:1] == (-1,) and self._spec.max_batch <= 1)
        return [shape, shape[1:]] if maker.max_batch and not reader.max_batch and is_one else [shape]

    def _read(self, tensor: str, array: Array, reader: ModelSpec, wanted: Shape | None) -> Array:
        if fits(array.shape, wanted):
            return array
        return next(
            (array.reshape(each) for each in self._readings(tensor, array.shape, reader) if fits(each, wanted)), array
        )

    def _needed(self, outputs: Sequence[str]) -> set[int]:
        needed: set[int] = set()
        found = {self._makers[name] for name in outputs if name in self._makers}
        while found:
            needed |= found
            found = {earlier for index in found for earlier in self._after[index]} - needed
        return needed

    async def _step(self, step: Step, model: ModelSpec, tensors: Tensors, run_step: RunStep) -> Tensors:
        given = {
            each.name: self._read(tensor, tensors[tensor], model, each.shape)
            for each in model.inputs
            if (tensor := step.inputs.get(each.name, "")) in tensors
        }
        try:
            inputs = check_inputs(model, given)
        except InferqError as error:
            raise InferqError("model_failed", f"A step of {self._spec.name} cannot run. {error.message}") from None
        results = await run_step(step.model, inputs, list(step.outputs))
        return {tensor: results[name] for name, tensor in step.outputs.items()}


def _inside(tensor: TensorSpec) -> TensorSpec:
    """One of the ensemble's own tensors, as its steps see it."""
    return tensor if tensor.reshape is None else tensor.but(shape=tensor.reshape)


def _named(model: ModelSpec, role: str, tensors: Sequence[TensorSpec], name: str) -> TensorSpec:
    for tensor in tensors:
        if tensor.name == name:
            return tensor
    raise refuse(
        f"The step {model.name} has no {role} {name}; it has {', '.join(each.name for each in tensors)}. "
        f"Correct the keys of its {role}_map."
    )
