"""Finds NVIDIA GPUs through NVML, which does not touch CUDA."""

import contextlib
import functools
import os
from collections.abc import Sequence
from dataclasses import dataclass

import pynvml

from inferq.errors import InferqError


@dataclass(frozen=True)
class Gpu:
    """`index` is the number that nvidia-smi shows."""

    index: int
    uuid: str
    name: str
    memory_bytes: int


@dataclass(frozen=True)
class Driver:
    version: str
    cuda: tuple[int, int]


@functools.cache
def driver() -> Driver | None:
    """None on a machine without an NVIDIA driver."""
    try:
        pynvml.nvmlInit()
    except (pynvml.NVMLError_LibraryNotFound, pynvml.NVMLError_DriverNotLoaded):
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
    except pynvml.NVMLError:  # Devices that share the host's memory report none.
        memory = 0
    return Gpu(index, pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle), memory)


def _match(word: str, gpus: Sequence[Gpu]) -> Gpu | None:
    found = [gpu for gpu in gpus if word == str(gpu.index) or (word[3:4] == "-" and gpu.uuid.startswith(word))]
    return found[0] if len(found) == 1 else None


def visible() -> list[Gpu]:
    """The machine's GPUs, or those that CUDA_VISIBLE_DEVICES names by index or UUID."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    if (named is not None and named.strip() in ("", "-1")) or driver() is None:
        return []
    gpus = [_describe(index, pynvml.nvmlDeviceGetHandleByIndex(index)) for index in range(pynvml.nvmlDeviceGetCount())]
    if named is None:
        return gpus
    named_gpus: list[Gpu] = []
    for word in filter(None, map(str.strip, named.split(","))):
        if word == "-1":
            break
        gpu = _match(word, gpus)
        if word.startswith("MIG-"):
            with contextlib.suppress(pynvml.NVMLError):
                gpu = _describe(len(named_gpus), pynvml.nvmlDeviceGetHandleByUUID(word))
        if gpu is None:
            raise InferqError("bad_input", f"CUDA_VISIBLE_DEVICES names {word!r}, but {_listed(gpus)}.")
        named_gpus.append(gpu)
    return list(dict.fromkeys(named_gpus))


def chosen(words: str) -> list[Gpu]:
    """The visible GPUs that `words` names, as in `0,1`, or `all`."""
    gpus = visible()
    found = gpus if words == "all" else [_match(word.strip(), gpus) for word in words.split(",")]
    if not found or None in found:
        raise InferqError("unavailable", f"GPU {words} was asked for, but {_listed(gpus)}. To use none, pass --cpu.")
    return list(dict.fromkeys(filter(None, found)))


def _listed(gpus: Sequence[Gpu]) -> str:
    if gpus:
        return f"the GPUs here are {', '.join(f'{gpu.index} ({gpu.uuid})' for gpu in gpus)}"
    if driver() is None:
        return "there is no NVIDIA driver here. Install one, or give the container a GPU"
    return "no GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES"


def memory_in_use(uuid: str) -> int | None:
    """By all processes on that GPU."""
    with contextlib.suppress(pynvml.NVMLError, InferqError):
        if driver():
            return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid)).used)
    return None
