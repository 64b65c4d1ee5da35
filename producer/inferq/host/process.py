"""What the long-running processes, workers and gateways, do as they start."""

import contextlib
import gc
import resource

_OPEN_FILES = 65_536


def prepare_to_serve() -> None:
    """Call once the imports are done."""
    with contextlib.suppress(ValueError, OSError):  # Each slow download or waiting caller holds a socket.
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if most < 0 else min(most, _OPEN_FILES), most))
    # Jobs make thousands of short-lived objects, and each collection would walk all that was imported.
    gc.freeze()
    gc.set_threshold(20_000)
