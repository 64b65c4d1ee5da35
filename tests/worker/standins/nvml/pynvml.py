"""NVML on a machine with two GPUs of 16 GB."""

from types import SimpleNamespace

UUIDS = ["GPU-aaaaaaaa-0000-0000-0000-000000000000", "GPU-bbbbbbbb-1111-1111-1111-111111111111"]


class NVMLError(Exception):
    pass


NVMLError_LibraryNotFound = NVMLError_DriverNotLoaded = type("Absent", (NVMLError,), {})
globals().update(
    nvmlInit=lambda: None,
    nvmlSystemGetDriverVersion=lambda: "580.00",
    nvmlSystemGetCudaDriverVersion=lambda: 13000,
    nvmlDeviceGetCount=lambda: len(UUIDS),
    nvmlDeviceGetHandleByIndex=lambda index: index,
    nvmlDeviceGetHandleByUUID=UUIDS.index,
    nvmlDeviceGetUUID=UUIDS.__getitem__,
    nvmlDeviceGetName=lambda _: "Stand-in",
    nvmlDeviceGetMemoryInfo=lambda _: SimpleNamespace(total=16 * 10**9, used=10**9),
)
