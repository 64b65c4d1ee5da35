"""Starts or joins the Redis and MinIO of one INFERQ_HOME."""

import asyncio
import contextlib
import fcntl
import http.client
import json
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from inferq.errors import InferqError
from inferq.host.home import services_notice, write_whole
from inferq.host.limits import usable_memory
from inferq.settings import Settings
from inferq.specs import Frozen
from inferq.storage.s3 import Storage
from inferq_ops.stack import programs
from inferq_ops.stack.health import Health

LOOPBACK = "127.0.0.1"
_BUCKET = "inferq"
_START_SECONDS = 120
_RETRY_SECONDS = 10  # longer than the daemon pauses


def free_port(wanted: int = 0) -> int:
    """`wanted`, unless it is taken.

    A connection is left in TIME_WAIT there, so that for a minute the system gives the port to nobody who asks for any.
    """
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, wanted))
        except OSError:
            probe.bind((LOOPBACK, 0))
        probe.listen()
        with socket.create_connection(probe.getsockname()):
            probe.accept()[0].close()
        return int(probe.getsockname()[1])


def answers(port: int, path: str) -> bool:
    """Whether a server on loopback answers 200. Unlike urllib, this heeds no proxy."""
    connection = http.client.HTTPConnection(LOOPBACK, port, timeout=2)
    with contextlib.suppress(OSError, http.client.HTTPException), contextlib.closing(connection):
        connection.request("GET", path)
        return connection.getresponse().status == 200
    return False


class Secrets(Frozen):
    """Made once for a home. The ports are kept too, so that clients carry on when the stack comes back."""

    redis_password: str
    s3_password: str
    token: str
    flower_password: str
    redis_port: int = 0
    s3_port: int = 0

    def variables(self) -> dict[str, str]:
        return {
            "INFERQ_REDIS_URL": f"redis://:{self.redis_password}@{LOOPBACK}:{self.redis_port}/0",
            "INFERQ_S3_ENDPOINT": f"http://{LOOPBACK}:{self.s3_port}",
            "INFERQ_BUCKET": _BUCKET,
            "AWS_ACCESS_KEY_ID": "inferq",
            "AWS_SECRET_ACCESS_KEY": self.s3_password,
            "AWS_REGION": "us-east-1",
        }


def open_log(home: Path, name: str) -> Path:
    """The path of a log file, which is moved aside first if it has grown large."""
    path = home / "logs" / f"{name}.log"
    path.parent.mkdir(exist_ok=True)
    with contextlib.suppress(FileNotFoundError):
        if path.stat().st_size > 10 << 20:
            path.replace(path.with_suffix(".log.old"))
    return path


class Services:
    """One use of the services, from `join` to `leave`. They stop when their last use ends, even by a kill."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._home = settings.home.absolute()
        self._notice = services_notice(self._home)
        self.health = Health(self._home)
        self._use: IO[str] | None = None
        self._daemon: subprocess.Popen[bytes] | None = None

    def join(self) -> Secrets:
        """Starts the services unless they run. They may not answer yet."""
        try:
            self._home.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._use = (self._home / "users.lock").open("a")
            fcntl.flock(self._use, fcntl.LOCK_SH)
            self._start_unless_running()
        except OSError as error:
            self.health.check_disk()
            raise InferqError("unavailable", f"{self._home} cannot be INFERQ_HOME: {error.strerror}.") from None
        return self.secrets

    def _start_unless_running(self, *, same_ports: bool = False) -> None:
        with self._turn():
            path = self._home / "secrets.json"
            if path.exists():
                self.secrets = Secrets.model_validate_json(path.read_bytes())
            else:
                names = [name for name, field in Secrets.model_fields.items() if field.is_required()]
                self.secrets = Secrets.model_validate({name: secrets.token_hex(20) for name in names})
            if not self._notice.is_held():
                self.health.check_disk()
                redis, minio = programs.redis_server(), programs.minio()
                ports = {name: free_port(getattr(self.secrets, name)) for name in ("redis_port", "s3_port")}
                self.secrets = self.secrets if same_ports else self.secrets.but(**ports)
                write_whole(path, self.secrets.model_dump_json(indent=2).encode(), mode=0o600)
                self._start_daemon([self._redis(redis), self._minio(minio)])

    def revive(self) -> None:
        """Starts the services again if their daemon was killed."""
        if self._notice.read() is None:
            with contextlib.suppress(InferqError, OSError):  # `health` says what is wrong.
                time.sleep(1)
                self._start_unless_running(same_ports=True)
                self.wait_until_ready()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with (self._home / "start.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    def _redis(self, program: Path) -> dict[str, Any]:
        folder = self._home / "redis"
        folder.mkdir(mode=0o700, exist_ok=True)
        lines = [
            f"bind {LOOPBACK}",
            f"port {self.secrets.redis_port}",
            f"requirepass {self.secrets.redis_password}",
            f"dir {json.dumps(str(folder), ensure_ascii=False)}",
            "appendonly yes",
            # With everysec, a kill of Redis can lose writes that it has confirmed.
            "appendfsync always",
            'save ""',
            f"maxmemory {int(self._settings.local_redis_bytes or usable_memory() // 4)}",
            "maxmemory-policy noeviction",
        ]
        write_whole(folder / "redis.conf", "\n".join(lines).encode(), mode=0o600)
        return self._orders("redis", [program, folder / "redis.conf"], {}, stop_seconds=30)

    def _minio(self, program: Path) -> dict[str, Any]:
        (self._home / "minio").mkdir(mode=0o700, exist_ok=True)
        address = f"{LOOPBACK}:{self.secrets.s3_port}"
        command = [program, "server", self._home / "minio", "--address", address, "--certs-dir", self._home / "certs"]
        variables = {
            "MINIO_ROOT_USER": "inferq",
            "MINIO_ROOT_PASSWORD": self.secrets.s3_password,
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            # It shares the cores with the workers, so it spends less of them on collecting garbage and scanning.
            "GOGC": "300",
            "MINIO_SCANNER_SPEED": "slowest",
            # Deleted objects would keep their room for five minutes, in which a run stages gigabytes.
            "MINIO_API_DELETE_CLEANUP_INTERVAL": "10s",
            "HOME": str(self._home),
        }
        # MinIO has made every confirmed write durable, so it loses nothing by not being waited for.
        return self._orders("minio", command, variables, stop_seconds=0.1)

    def _orders(self, name: str, command: Any, variables: dict[str, str], stop_seconds: float) -> dict[str, Any]:
        (failing := self.health.failing(name).lock).touch()
        return {
            "command": list(map(str, command)),
            "env": {"PATH": os.defpath, **variables},
            "log": str(open_log(self._home, name)),
            "failing": str(failing),
            "stop_seconds": stop_seconds,
        }

    def _start_daemon(self, services: list[dict[str, Any]]) -> None:
        self._notice.path.unlink(missing_ok=True)
        with self._notice.lock.open("a") as lock, open_log(self._home, "daemon").open("ab") as log:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self._daemon = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("daemon.py")],  # With -m, it would import all of this.
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd=self._home,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
            orders = {"users": str(self._home / "users.lock"), "notice": str(self._notice.path), "lock": lock.fileno()}
            assert self._daemon.stdin
            with self._daemon.stdin as pipe:
                pipe.write(json.dumps({**orders, "services": services}).encode())

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        for name, is_ready in (("redis", self._redis_answers), ("minio", self._minio_answers)):
            while not is_ready():
                self.health.check_disk()
                if self.health.failing(name).is_held():
                    # Under another command's daemon, the cause may be gone by its next try.
                    deadline = min(deadline, time.monotonic() + (0 if self._daemon else _RETRY_SECONDS))
                if not self._notice.is_held() or time.monotonic() > deadline:
                    raise InferqError(
                        "unavailable", f"{name} did not start. The logs in {self._home / 'logs'} say why."
                    )
                time.sleep(0.02)
        with self._turn():
            if not (self._home / "minio" / _BUCKET).is_dir():
                storage = Storage(self._settings.joining(self.secrets.variables()), patience=30)
                with ThreadPoolExecutor(1) as thread, contextlib.closing(storage):
                    thread.submit(asyncio.run, storage.ensure_bucket()).result()
            if self._notice.read() is None:
                self._notice.write(self.secrets.variables())

    def _redis_answers(self) -> bool:
        with contextlib.suppress(OSError), socket.create_connection((LOOPBACK, self.secrets.redis_port), 2) as redis:
            redis.sendall(f"AUTH {self.secrets.redis_password}\r\nDBSIZE\r\n".encode())
            with redis.makefile("rb") as replies:
                return replies.readline().startswith(b"+") and replies.readline().startswith(b":")
        return False

    def _minio_answers(self) -> bool:
        return answers(self.secrets.s3_port, "/minio/health/cluster")

    def leave(self) -> None:
        """If this was the last use, returns once the services have stopped."""
        use, self._use = self._use, None
        if use is None:
            return
        with use:
            fcntl.flock(use, fcntl.LOCK_UN)
            while self._notice.is_held() and self._is_unused(use):
                time.sleep(0.01)
            fcntl.flock(use, fcntl.LOCK_SH)  # A daemon that is stopping holds this up.
        if self._daemon and not self._notice.is_held():
            self._daemon.wait()

    @staticmethod
    def _is_unused(use: IO[str]) -> bool:
        try:
            fcntl.flock(use, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        fcntl.flock(use, fcntl.LOCK_UN)
        return True
