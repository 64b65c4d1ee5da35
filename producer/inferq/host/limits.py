"""The cores and memory that this process may use, within its container's limits."""

import contextlib
import math
import os
from pathlib import Path


def _cgroup_values(root: Path, membership: Path, controller: str, name: str) -> list[list[str]]:
    """The words of one control file, for this process's group and each group above it."""
    found = []
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controller in controllers.split(","):
                for folder in (Path(group), *Path(group).parents):
                    with contextlib.suppress(OSError):
                        found.append((root / controller / str(folder).lstrip("/") / name).read_text().split())
    return found


def usable_cores(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The cores that this process may run on, held to its container's CPU limit."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas, periods = (_cgroup_values(root, membership, "cpu", f"cpu.cfs_{name}_us") for name in ("quota", "period"))
    limits = [*_cgroup_values(root, membership, "", "cpu.max"), *(q + p for q, p in zip(quotas, periods, strict=False))]
    return min([cores, *(math.ceil(int(quota) / int(period)) for quota, period in limits if quota.isdecimal())])


def usable_memory(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    files = (("", "memory.max"), ("memory", "memory.limit_in_bytes"))
    limits = [words[0] for file in files for words in _cgroup_values(root, membership, *file)]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(limit) for limit in limits if limit.isdecimal())])


def has_bf16(cpuinfo: Path = Path("/proc/cpuinfo")) -> bool:
    """Whether the CPU multiplies bfloat16 itself, as AMD's do from Zen 4 and Xeons from Cooper Lake."""
    with contextlib.suppress(OSError):
        return not {"avx512_bf16", "amx_bf16"}.isdisjoint(cpuinfo.read_text().split())
    return False
