"""Finds Redis and MinIO on PATH, or installs conda-forge's builds into the user's cache."""

import asyncio
import fcntl
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs

from inferq.errors import InferqError


def redis_server() -> Path:
    for name in ("redis-server", "valkey-server"):
        if found := shutil.which(name):
            version = re.search(r"v=(\d+)", subprocess.run([found, "--version"], capture_output=True, text=True).stdout)
            if version and int(version[1]) >= 7:  # the scripts need its flags
                return Path(found)
    return installed("redis-server", "redis-server>=7")


def minio() -> Path:
    found = shutil.which("minio")
    return Path(found) if found else installed("minio", "minio-server")


def installed(program: str, package: str) -> Path:
    prefix = platformdirs.user_cache_path("inferq", ensure_exists=True) / program
    done = prefix / ".installed"
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            print(f"{program} is not on PATH. Installing it from conda-forge into {prefix}, once.", file=sys.stderr)
            shutil.rmtree(prefix, ignore_errors=True)
            try:
                with ThreadPoolExecutor(1) as thread:  # the caller may be inside an event loop
                    thread.submit(asyncio.run, install((package,), prefix)).result()
            except Exception as error:
                raise InferqError(
                    "unavailable", f"{program} could not be installed from conda-forge ({error}). Put it on PATH."
                ) from None
            done.touch()
    return prefix / "bin" / program


async def install(packages: tuple[str, ...], prefix: Path) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)
