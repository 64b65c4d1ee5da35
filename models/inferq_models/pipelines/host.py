"""Lets the functions of Triton's API, which take no model, find the one whose code is calling."""

import sys
import traceback
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, Protocol, cast

from inferq.tensors import Tensors


class Request(NamedTuple):
    """`parameters` are JSON, or empty."""

    id: str
    inputs: Tensors
    outputs: Sequence[str]
    parameters: str = ""


Call = Callable[[str, Request], Tensors]
"""Runs the model NAME or NAME:VERSION."""

BUILTIN = "__inferq_host__"


class Host(Protocol):
    home: Path

    def call(self, ref: str, request: Request) -> Tensors: ...


running: ContextVar[Host] = ContextVar("running")


def current() -> Host:
    if found := running.get(None):
        return found
    # A thread that the model started has a context of its own, but it runs the model's functions.
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if BUILTIN in frame.f_builtins:
            return cast(Host, frame.f_builtins[BUILTIN])
    raise RuntimeError("Only the code of a Python model can call this.")
