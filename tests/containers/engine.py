"""podman, behind the socket that docker-compose speaks to."""

import asyncio
import contextlib
import json
import os
import shutil
import ssl
import subprocess
import threading

import rattler

from inferq_ops.stack import programs
from tests.support.processes import until

# crun needs cgroups v2, and podman's default limits are above those of some hosts.
CONFIG = """
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
[network]
network_backend = "netavark"
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
log_driver = "k8s-file"
"""
STAND_INS = {"python": ["python=3.14", "pip"], "redis": ["redis-server>=7"], "minio": ["minio-server"]}


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done.stdout


class Engine(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder
        (folder / "containers.conf").write_text(CONFIG)
        self.env = {name: value for name, value in os.environ.items() if not name.startswith("INFERQ_")}
        self.env |= {"CONTAINERS_CONF": str(folder / "containers.conf"), "DOCKER_HOST": f"unix://{folder}/socket"}
        log = self.enter_context((folder / "podman.log").open("w"))
        service = subprocess.Popen(
            ["podman", "system", "service", "-t", "0", self.env["DOCKER_HOST"]], env=self.env, stderr=log
        )
        self.callback(service.wait)
        self.callback(service.terminate)
        until((folder / "socket").exists)

    def podman(self, *arguments, **options):
        return run("podman", *arguments, env=self.env, **options)

    def inspect(self, name):
        return json.loads(self.podman("inspect", name))[0]

    def keep_checking_health(self, project):
        """podman leaves the timing of health checks to systemd, which need not be there."""
        stop = threading.Event()

        def check():
            while not stop.wait(5):
                for each in self.podman("ps", "-q", "-f", f"label=com.docker.compose.project={project}").split():
                    if self._health(each) != "healthy":
                        subprocess.run(["podman", "healthcheck", "run", each], env=self.env, capture_output=True)

        (thread := threading.Thread(target=check)).start()
        self.callback(thread.join)
        self.callback(stop.set)

    def _health(self, name):
        command = ["podman", "inspect", "-f", "{{.State.Health.Status}}", name]
        return subprocess.run(command, env=self.env, capture_output=True, text=True).stdout.strip()

    def has(self, image):
        return subprocess.run(["podman", "image", "exists", image], env=self.env).returncode == 0

    def stand_in(self, name):
        """An image of Debian with conda-forge's build of a program, for a host that can reach no image registry."""
        image, context = f"localhost/inferq-stand-in-{name}", self.folder / name
        if not self.has(image):

            async def install():
                packages = await rattler.solve(
                    ["conda-forge"], STAND_INS[name], virtual_packages=rattler.VirtualPackage.detect()
                )
                await rattler.install(
                    packages, context / "local", alternative_target_prefix="/usr/local", show_progress=False
                )

            asyncio.run(install())
            # The host's authorities, since its package indexes may be mirrors.
            shutil.copy(ssl.get_default_verify_paths().cafile, context / "authorities.pem")
            (context / "Dockerfile").write_text(
                f"FROM {self._debian()}\nCOPY local /usr/local\nCOPY authorities.pem /etc/\n"
                "ENV PIP_CERT=/etc/authorities.pem\nWORKDIR /data\n" + 'ENTRYPOINT ["minio"]\n' * (name == "minio")
            )
            self.podman("build", "-t", image, context)
        return image

    def _debian(self):
        image, root = "localhost/inferq-stand-in-debian", self.folder / "debian"
        if not self.has(image):
            run("debootstrap", "--variant=minbase", "--include=curl,ca-certificates", "bookworm", root)
            shutil.rmtree(root / "var/cache/apt/archives")
            run("tar", "-cf", self.folder / "debian.tar", "-C", root, ".")
            path = "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin"
            self.podman("import", "--change", path, self.folder / "debian.tar", image)
        return image

    def compose(self, folder, *arguments):
        return run(programs.installed("docker-compose", "docker-compose"), *arguments, cwd=folder, env=self.env)
