"""NVML on a machine with two GPUs of 16 GB. Files in $STANDIN change what it says of card N.

`lost-N`: it is counted, and its handle is refused. `mig-N`: it has slices of 4 and 8 GB, as a container sees them.
`shared-N`: it shares the host's memory.
"""

import os
from pathlib import Path
from types import SimpleNamespace

UUIDS = ["GPU-aaaaaaaa-0000-0000-0000-000000000000", "GPU-bbbbbbbb-1111-1111-1111-111111111111"]
SLICES = {"MIG-small": 4 * 10**9, "MIG-large": 8 * 10**9}
NVML_DEVICE_MIG_ENABLE = 1


class NVMLError(Exception):
    pass


NVMLError_LibraryNotFound = NVMLError_DriverNotLoaded = type("Absent", (NVMLError,), {})
NVMLError_NotFound, NVMLError_NoPermission, NVMLError_NotSupported = (type("Error", (NVMLError,), {}) for _ in range(3))


def _is(state, uuid):
    return uuid in UUIDS and Path(os.environ.get("STANDIN", "/nowhere"), f"{state}-{UUIDS.index(uuid)}").exists()


def nvmlDeviceGetHandleByUUID(uuid):
    if _is("lost", uuid):
        raise NVMLError("GPU is lost")
    return uuid


def nvmlDeviceGetMigMode(handle):
    if not _is("mig", handle):
        raise NVMLError_NotSupported("Not Supported")
    return [1, 1]


def nvmlDeviceGetMigDeviceHandleByIndex(_, index):
    if index not in (1, 3):
        raise NVMLError_NotFound("Not Found")
    return list(SLICES)[index // 2]


def nvmlDeviceGetMemoryInfo(handle):
    if _is("mig", handle):
        raise NVMLError_NoPermission("Insufficient Permissions")
    if _is("shared", handle):
        raise NVMLError_NotSupported("Not Supported")
    return SimpleNamespace(total=SLICES.get(handle, 16 * 10**9), used=10**9)


globals().update(
    nvmlInit=lambda: None,
    nvmlSystemGetDriverVersion=lambda: "580.00",
    nvmlSystemGetCudaDriverVersion=lambda: 13000,
    nvmlDeviceGetCount=lambda: len(UUIDS),
    nvmlDeviceGetHandleByIndex=lambda index: nvmlDeviceGetHandleByUUID(UUIDS[index]),
    nvmlDeviceGetUUID=lambda handle: handle,
    nvmlDeviceGetName=lambda _: "Stand-in",
    nvmlDeviceGetMaxMigDeviceCount=lambda _: 7,
    nvmlDeviceGetGpuInstanceId=list(SLICES).index,
)
