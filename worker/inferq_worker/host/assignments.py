"""Shares this machine's cores, memory and GPUs among worker processes."""

import math
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from inferq.errors import InferqError
from inferq.host.limits import usable_cores, usable_memory
from inferq.jobstore.leases import WorkerReport
from inferq.settings import DEFAULT_POOL
from inferq.specs import Frozen
from inferq_worker.host import gpus

_MOST_CORES = 4  # for one process, and for one run of a model
_PROCESS_BYTES = 6 << 30  # of memory, and of a GPU's, so that each can hold a large model
_MOST_PER_GPU = 8  # each has a CUDA context and a copy of the weights
_GPU_SHARE = 0.85  # the rest is for those contexts


@dataclass(frozen=True)
class Choice:
    """What the operator said about devices. By default, every visible GPU is used, and the CPU if there is none."""

    gpus: str | None = None
    cpu: bool = False
    tensorrt: bool = False


class Assignment(Frozen):
    """What one worker process is given.

    A slow model may use `threads` cores, which can be more than the process's share.
    `gpu` is a UUID, and `gpu_bytes` this process's share of its memory. While the GPU has a problem that is 0, and
    no process is started.
    """

    name: str
    cores: int
    threads: int
    memory_bytes: int
    pools: tuple[str, ...] = (DEFAULT_POOL,)
    device: str = "cpu"
    backend: str = "cpu"
    gpu: str | None = None
    gpu_name: str = ""
    gpu_bytes: int = 0

    def report(self, pid: int) -> WorkerReport:
        return WorkerReport(
            name=self.name, pid=pid, device=self.device, provider=self.backend, cores=self.cores, pools=self.pools
        )


def shares(total: int, count: int) -> list[int]:
    return [max(1, total // count + (index < total % count)) for index in range(count)]


def _memory_of(gpu: gpus.Gpu) -> int:
    return gpu.memory_bytes or usable_memory() // 2


def _on(gpu: gpus.Gpu, assignment: Assignment, sharers: int) -> Assignment:
    share = 0 if gpu.problem else int(_GPU_SHARE * _memory_of(gpu) / sharers)
    return assignment.but(device=f"cuda:{gpu.index}", gpu=gpu.uuid, gpu_name=gpu.name, gpu_bytes=share)


def with_its_gpu(assignment: Assignment) -> Assignment:
    """Looks again for a GPU that had a problem when the plan was made. Raises if it still has."""
    if assignment.gpu is None or assignment.gpu_bytes:
        return assignment
    return _on(gpus.recovered(assignment.gpu), assignment, 1)


def _process_count(cores: int, found: Sequence[gpus.Gpu]) -> int:
    """One for each core where memory allows, since threads that share Python's lock leave cores idle."""
    held = min([usable_memory(), *(_memory_of(gpu) * len(found) for gpu in found)]) // _PROCESS_BYTES
    count = max(min(cores, held), math.ceil(cores / _MOST_CORES))
    return len(found) * min(math.ceil(count / len(found)), _MOST_PER_GPU) if found else count


def plan(count: int | None, pools: Sequence[str], choice: Choice | None = None) -> list[Assignment]:
    """One assignment for each process. With no `count`, there are as many as the cores and GPUs call for."""
    choice, cores = choice or Choice(), usable_cores()
    if choice.cpu or count == 0:
        found = []
    else:
        found = gpus.chosen(choice.gpus or "all") if choice.gpus or choice.tensorrt else gpus.visible()
    working, lost = [gpu for gpu in found if not gpu.problem], [gpu for gpu in found if gpu.problem]
    if lost and not working:
        raise InferqError("unavailable", " ".join(str(gpu.problem) for gpu in lost))
    # The working GPUs get all the cores. A lost one gets a single process, for when it is back.
    lost = lost if count is None else lost[: max(0, count - len(working))]
    count = _process_count(cores, working) if count is None else count - len(lost)
    places = [working[index % len(working)] if working else None for index in range(count)] + lost
    assignments, parts = [], shares(cores, count)
    for index, gpu in enumerate(places):
        share, label = parts[min(index, count - 1)], f"gpu{gpu.index}" if gpu else "cpu"
        assignment = Assignment(
            name=f"{label}-{os.getpid()}-{index}@{socket.gethostname()}",
            cores=share,
            threads=max(share, min(cores, _MOST_CORES)),
            memory_bytes=usable_memory() // len(places),
            pools=tuple(pools),
            backend="cpu" if gpu is None else "tensorrt" if choice.tensorrt else "cuda",
        )
        assignments.append(_on(gpu, assignment, places.count(gpu)) if gpu else assignment)
    return assignments
