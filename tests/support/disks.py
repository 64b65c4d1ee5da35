"""A small disk that a test can fill, made without root."""

import contextlib
import subprocess
from pathlib import Path

import pytest


class Disk:
    """A tmpfs at `path`, for commands that start with `prefix`. From outside, it is at `outside`."""

    def __init__(self, path, pid):
        self.path = path
        self.prefix = ["nsenter", "-t", str(pid), "--user", "--mount", "--preserve-credentials"]
        self.outside = Path(f"/proc/{pid}/root{path}")

    def fill(self):
        with contextlib.suppress(OSError), (self.outside / "filling").open("ab", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))

    def empty(self):
        (self.outside / "filling").unlink()


@contextlib.contextmanager
def small_disk(path, options):
    path.mkdir()
    script = f'mount -t tmpfs -o {options} none "$0" && echo mounted && exec cat'
    command = ["sh", "-c", 'exec unshare --map-root-user --mount sh -c "$0" "$1"', script, path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs `unshare` and user namespaces, to mount a small tmpfs")
        yield Disk(path, holder.pid)
