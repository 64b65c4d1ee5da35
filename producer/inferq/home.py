"""The files in INFERQ_HOME through which processes find the local stack."""

import fcntl
import json
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path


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
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".writing-", delete=False) as file:
        file.write(data)
        file.flush()
        os.fchmod(file.fileno(), mode)
        os.fsync(file.fileno())
    Path(file.name).replace(path)
