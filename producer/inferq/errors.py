"""The errors that inferq raises, each with a stable code."""

from typing import Any, Literal, Self

Code = Literal[
    "unknown_job",
    "unknown_model",
    "unknown_key",
    "bad_input",
    "bad_image",
    "bad_model",
    "too_large",
    "fetch_denied",
    "fetch_failed",
    "timeout",
    "model_failed",
    "worker_crashed",
    "cancelled",
    "conflict",
    "forbidden",
    "queue_full",
    "unavailable",
]


class InferqError(Exception):
    """Base of every inferq error. Programs read `code`; people read `message`."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code: Code = code
        self.message = message

    def __str__(self) -> str:
        return self.message

    def __reduce__(self) -> tuple[Any, ...]:
        # Some subclasses fix their code, so pickle must not call their constructors.
        return type(self).__new__, (type(self),), {**vars(self), "args": self.args}


class JobFailed(InferqError):
    """The job ended `failed` or `cancelled`."""


class WaitTimeout(InferqError, TimeoutError):
    """The caller stopped waiting. The work itself goes on."""


class TransientError(InferqError):
    """A fault that another try may not meet. `wait` is the pause that the other side asked for."""

    wait: float | None = None

    def adding(self, words: str) -> Self:
        self.message = f"{self.message} {words}"
        return self


class Unavailable(TransientError):
    """Redis or S3 has a fault that may pass."""

    def __init__(self, message: str) -> None:
        super().__init__("unavailable", message)


class ModelFault(InferqError):
    """The model is at fault, so every job and row that needs it would fail alike."""


class WorkerFault(InferqError):
    """The machine that does the work is at fault, as with a full disk. Another worker may succeed."""

    def __init__(self, message: str) -> None:
        super().__init__("unavailable", message)


class TooNew(InferqError):
    """A later release of inferq wrote what this one was asked to read."""

    def __init__(self, message: str) -> None:
        super().__init__("bad_input", message)
