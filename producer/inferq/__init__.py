"""A durable queue in front of ONNX Runtime.

Each name is imported on first use, so that a program pays only for what it needs.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from inferq.aio import AsyncClient as AsyncClient
    from inferq.client import Client as Client
    from inferq.client import Job as Job
    from inferq.errors import InferqError as InferqError
    from inferq.errors import JobFailed as JobFailed
    from inferq.errors import WaitTimeout as WaitTimeout
    from inferq.jobs import AsyncJob as AsyncJob
    from inferq.records import JobStatus as JobStatus
    from inferq.runs.api import AsyncRun as AsyncRun
    from inferq.runs.api import Run as Run
    from inferq.runs.output.load import iter_changes as iter_changes
    from inferq.runs.output.load import iter_run as iter_run
    from inferq.runs.output.load import load_run as load_run
    from inferq.settings import Settings as Settings
    from inferq.specs import ModelSpec as ModelSpec
    from inferq.uploads import ModelConfig as ModelConfig
    from inferq.uploads import TensorConfig as TensorConfig

_MODULES = {
    "aio": ("AsyncClient",),
    "client": ("Client", "Job"),
    "errors": ("InferqError", "JobFailed", "WaitTimeout"),
    "jobs": ("AsyncJob",),
    "records": ("JobStatus",),
    "runs.api": ("AsyncRun", "Run"),
    "runs.output.load": ("iter_changes", "iter_run", "load_run"),
    "settings": ("Settings",),
    "specs": ("ModelSpec",),
    "uploads": ("ModelConfig", "TensorConfig"),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'inferq' has no attribute {name!r}")
    return getattr(importlib.import_module(f"inferq.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
