"""Redis and S3 servers that a test starts and stops by itself."""

import contextlib
import socket
import subprocess
import urllib.request

from inferq_ops.stack import programs
from inferq_ops.stack.services import free_port
from inferq_worker.host.die_with_parent import tied
from tests.support.processes import until

PASSWORD = "a-password-for-tests"


def listens(host, port):
    with contextlib.suppress(OSError), socket.create_connection((host, port), 1):
        return True
    return False


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=2):
        return True
    return False


class Servers(contextlib.ExitStack):
    def __init__(self, folder, host="127.0.0.1"):
        super().__init__()
        self.folder, self.host = folder, host

    def start(self, *command, port, env=None):
        log = self.enter_context((self.folder / f"{port}.log").open("ab"))
        process = subprocess.Popen(tied(*command), env=env, stdout=log, stderr=log, cwd=self.folder)
        self.callback(process.wait)
        self.callback(process.kill)
        until(lambda: port is None or listens(self.host, port), 60)
        process.port = port
        return process

    def redis(self, *lines, port=None, program=None, sentinel=False):
        port = port or free_port()
        (self.folder / str(port)).mkdir(exist_ok=True)
        base = [f"port {port}", f"bind {self.host}", f"dir {self.folder / str(port)}"]
        if not sentinel:
            base += [
                f"requirepass {PASSWORD}",
                f"masterauth {PASSWORD}",
                "appendonly yes",
                "repl-diskless-sync-delay 0",
            ]
        config = self.folder / f"{port}.conf"
        config.write_text("\n".join([*base, *lines]) + "\n")
        return self.start(program or programs.redis_server(), config, *["--sentinel"] * sentinel, port=port)

    def redis_url(self, process):
        return f"redis://:{PASSWORD}@{self.host}:{process.port}/0"

    def minio(self):
        """Answers the variables that reach it."""
        port = free_port()
        env = {"MINIO_ROOT_USER": "inferq", "MINIO_ROOT_PASSWORD": PASSWORD, "HOME": str(self.folder)}
        env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
        self.start(
            programs.minio(), "server", self.folder / "minio", "--address", f"{self.host}:{port}", port=port, env=env
        )
        until(lambda: answers(f"http://{self.host}:{port}/minio/health/cluster"))
        return self.s3_variables(port)

    def s3_variables(self, port):
        return {
            "INFERQ_S3_ENDPOINT": f"http://{self.host}:{port}",
            "AWS_ACCESS_KEY_ID": "inferq",
            "AWS_SECRET_ACCESS_KEY": PASSWORD,
            "AWS_REGION": "us-east-1",
        }
