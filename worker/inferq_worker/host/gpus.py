"""Finds NVIDIA GPUs through NVML, which does not touch CUDA."""

import contextlib
import functools
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import pynvml

from inferq.errors import InferqError


@dataclass(frozen=True)
class Gpu:
    """A card or a MIG slice. `index` is the number that nvidia-smi shows for the card, and `card` the card's UUID.

    A GPU that shares the host's memory has 0 `memory_bytes`. One with a `problem` cannot be used now, and its `uuid` is
    whatever may find it later.
    """

    index: int
    uuid: str
    name: str
    memory_bytes: int
    card: str = ""
    problem: str | None = None


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: tuple[int, int]


@functools.cache
def driver() -> Driver | None:
    """None on a machine without an NVIDIA driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded:
        return None
    except pynvml.NVMLError as error:
        raise InferqError(
            "unavailable", f"The NVIDIA driver does not answer ({error}). Check it with nvidia-smi, or pass --cpu."
        ) from None
    cuda = pynvml.nvmlSystemGetCudaDriverVersion()
    return Driver(pynvml.nvmlSystemGetDriverVersion(), (cuda // 1000, cuda % 1000 // 10))


def _describe(index: int, handle: object) -> Gpu:
    try:
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle).total
    except pynvml.NVMLError_NotSupported:
        memory = 0
    return Gpu(index, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), memory)


def _slices(index: int, card: object) -> list[Gpu] | None:
    """None unless the card is in MIG mode. A container is shown only its own slices, and not the card's memory."""
    try:
        if pynvml.nvmlDeviceGetMigMode(card)[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
            return None
    except pynvml.NVMLError:  # Most cards have no such mode, and a lost one fails the next call too.
        return None
    found = []
    for place in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        with contextlib.suppress(pynvml.NVMLError_NotFound, pynvml.NVMLError_NoPermission):
            handle = pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, place)
            found.append((_describe(index, handle), pynvml.nvmlDeviceGetGpuInstanceId(handle)))
    # The slices of one GPU instance each report all of its memory.
    sharers, uuid = Counter(instance for _, instance in found), pynvml.nvmlDeviceGetUUID(card)
    return [replace(gpu, card=uuid, memory_bytes=gpu.memory_bytes // sharers[instance]) for gpu, instance in found]


def _on_card(index: int) -> list[Gpu]:
    try:
        card = pynvml.nvmlDeviceGetHandleByIndex(index)
        slices = _slices(index, card)
        if slices != []:
            return slices or [_describe(index, card)]
        fault = "is in MIG mode, with no slice that this process may use"
    except pynvml.NVMLError as error:
        fault = f"does not answer ({error})"
    problem = f"GPU {index} {fault}. Check it with nvidia-smi, or leave it out with --gpus or --cpu."
    return [Gpu(index, str(index), "unavailable", 0, problem=problem)]


def _all() -> list[Gpu]:
    return [gpu for index in range(pynvml.nvmlDeviceGetCount()) for gpu in _on_card(index)]


def _match(word: str, gpus: Sequence[Gpu]) -> list[Gpu]:
    """A card's index or UUID names all of its slices."""
    if word[3:4] != "-":
        return [gpu for gpu in gpus if word == str(gpu.index)]
    found = [gpu for gpu in gpus if gpu.uuid.startswith(word) or gpu.card.startswith(word)]
    if found:
        return found if len({gpu.index for gpu in found}) == 1 else []
    if word.startswith("MIG-GPU-"):  # As older drivers name a slice.
        with contextlib.suppress(pynvml.NVMLError):
            uuid = pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByUUID(word))
            return [gpu for gpu in gpus if gpu.uuid == uuid]
    # A lost GPU does not tell its UUID, so this may be it.
    return [replace(gpu, uuid=word) for gpu in gpus if gpu.problem][:1]


def visible() -> list[Gpu]:
    """The machine's GPUs, or those that CUDA_VISIBLE_DEVICES names by index or UUID."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    if (named is not None and named.strip() in ("", "-1")) or driver() is None:
        return []
    gpus = _all()
    if named is None:
        return gpus
    named_gpus: list[Gpu] = []
    for word in filter(None, map(str.strip, named.split(","))):
        if word == "-1":
            break
        if not (found := _match(word, gpus)):
            raise InferqError("bad_input", f"CUDA_VISIBLE_DEVICES names {word!r}, but {_listed(gpus)}.")
        named_gpus += found
    return list(dict.fromkeys(named_gpus))


def chosen(words: str) -> list[Gpu]:
    """The visible GPUs that `words` names, as in `0,1`, or `all`."""
    gpus = visible()
    found = [gpus] if words == "all" else [_match(word.strip(), gpus) for word in words.split(",")]
    if not all(found):
        raise InferqError("unavailable", f"GPU {words} was asked for, but {_listed(gpus)}. To use none, pass --cpu.")
    return list(dict.fromkeys(gpu for each in found for gpu in each))


def recovered(word: str) -> Gpu:
    """The GPU that had a problem. Raises if it still has."""
    try:
        gpu = chosen(word)[0]
    except pynvml.NVMLError as error:
        raise InferqError("unavailable", f"The NVIDIA driver does not answer ({error}). Check nvidia-smi.") from None
    if gpu.problem:
        raise InferqError("unavailable", gpu.problem)
    return gpu


def _listed(gpus: Sequence[Gpu]) -> str:
    if gpus:
        names = (f"{gpu.index} ({gpu.name if gpu.problem else gpu.uuid})" for gpu in gpus)
        return f"the GPUs here are {', '.join(names)}"
    if driver() is None:
        return "there is no NVIDIA driver here. Install one, or give the container a GPU"
    return "no GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES"


def memory_in_use(uuid: str) -> int | None:
    """By all processes on that GPU."""
    with contextlib.suppress(pynvml.NVMLError, InferqError):
        if driver():
            return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).used)
    return None
