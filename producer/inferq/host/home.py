"""The files in INFERQ_HOME through which processes find the local stack."""

import fcntl
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

_LEAST_FREE = 4 << 20


@dataclass(frozen=True)
class Notice:
    """Variables that a process publishes. They hold only while it keeps the lock, so a crash leaves none."""

    home: Path
    name: str

    @property
    def lock(self) -> Path:
        return self.home / f"{self.name}.lock"

    @property
    def path(self) -> Path:
        return self.home / f"{self.name}.json"

    def is_held(self) -> bool:
        try:
            with self.lock.open() as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def read(self) -> dict[str, str] | None:
        try:
            return json.loads(self.path.read_text()) if self.is_held() else None
        except FileNotFoundError:
            return None

    def write(self, variables: dict[str, str]) -> None:
        write_whole(self.path, json.dumps(variables, indent=2).encode(), mode=0o600)


def services_notice(home: Path) -> Notice:
    """Published while Redis and MinIO run."""
    return Notice(home, "services")


def up_notice(home: Path) -> Notice:
    """Locked while `inferq up` runs, and published once all that it started is ready."""
    return Notice(home, "up")


def write_whole(path: Path, data: bytes, mode: int = 0o644) -> None:
    """Writes a file that readers see complete or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, name = tempfile.mkstemp(dir=path.parent, prefix=".writing-")
    try:
        with os.fdopen(handle, "wb") as file:
            file.write(data)
            file.flush()
            os.fchmod(handle, mode)
            os.fsync(handle)
        Path(name).replace(path)
    except BaseException as error:
        Path(name).unlink(missing_ok=True)
        if isinstance(error, OSError):
            error.filename, error.filename2 = str(path), None
        raise


def disk_problem(folder: Path) -> str | None:
    """The rest of a sentence about the folder, if its disk cannot be written to."""
    try:
        disk = os.statvfs(folder)
    except OSError:
        return None
    if disk.f_flag & os.ST_RDONLY:
        return "is on a read-only disk"
    full = (disk.f_blocks and disk.f_bavail * disk.f_frsize < _LEAST_FREE) or (disk.f_files and disk.f_favail < 16)
    return "is on a disk that is full" if full else None
