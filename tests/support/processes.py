"""Runs the installed command, and finds the processes of one home."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

INFERQ = str(Path(sys.executable).with_name("inferq"))


def until(condition, seconds=30, every=0.02):
    """Waits for `condition` to answer something true, and gives that."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s"
        time.sleep(every)
    return value


@functools.cache
def _fork_server():
    """It ends with its input, and so with this process."""
    program = [sys.executable, "-P", Path(__file__).with_name("fork_server.py")]
    return subprocess.Popen(program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd="/")


def _forked(arguments, env, cwd="."):
    server = _fork_server()
    with tempfile.NamedTemporaryFile("r") as stdout, tempfile.NamedTemporaryFile("r") as stderr:
        call = {"arguments": arguments, "env": env, "cwd": str(Path(cwd).absolute())}
        try:
            print(json.dumps(call | {"stdout": stdout.name, "stderr": stderr.name}), file=server.stdin, flush=True)
            status = int(server.stdout.readline())
        except BaseException:  # As at a time-out. The next call must not get this one's answer.
            _fork_server.cache_clear()
            for process in (*psutil.Process(server.pid).children(), server):
                process.kill()
            raise
        return subprocess.CompletedProcess(arguments, status, stdout.read(), stderr.read())


class Command:
    """`inferq` with these variables, and none of the caller's own deployment."""

    def __init__(self, **variables):
        kept = {name: value for name, value in os.environ.items() if not name.startswith("INFERQ_")}
        self.env = kept | {name: str(value) for name, value in variables.items()}
        self.started = []

    @classmethod
    def aimed_at(cls, stack):
        """The command for this stack, as a context manager that ends what it started."""
        return contextlib.closing(cls(INFERQ_HOME=stack.settings.home, **stack.variables))

    def __call__(self, *arguments, status=0, env=None, prefix=(), **options):
        """Runs it to its end, and checks its exit status unless that is None. A plain call is forked."""
        words = [*prefix, INFERQ, *map(str, arguments)]
        is_plain = not (env or prefix or options.keys() - {"cwd"} or "PYTHONPATH" in self.env)
        if not is_plain or threading.current_thread() is not threading.main_thread():
            done = subprocess.run(words, env=self.env | (env or {}), capture_output=True, text=True, **options)
        else:
            done = _forked(words, self.env, **options)
        assert "Traceback" not in done.stderr, done.stderr
        assert status in (None, done.returncode), f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return done

    def start(self, *arguments, env=None, prefix=(), **options):
        process = subprocess.Popen([*prefix, INFERQ, *map(str, arguments)], env=self.env | (env or {}), **options)
        self.started.append(process)
        return process

    def close(self):
        for process in self.started:
            process.kill()
            process.wait()


def processes_of(home, word=""):
    """The live processes that work in this home, and have `word` in their command line."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            line = " ".join(process.cmdline())
            if word in line and process.pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
                places = (line, process.cwd(), process.environ().get("INFERQ_HOME", ""))
                if any(f"{home}/" in f"{place}/" for place in places):
                    found.append(process)
    return found


def workers_of(home):
    return processes_of(home, "inferq_worker.main")


def limit_files(pid, size):
    """Makes a process's disks look full: a write past `size` in any file is cut short, and the next fails."""
    psutil.Process(pid).rlimit(psutil.RLIMIT_FSIZE, (size or psutil.RLIM_INFINITY, psutil.RLIM_INFINITY))


def file_limit(size):
    """What goes before a command to limit its files so. `preexec_fn` is not safe in a process with threads."""
    program = (
        f"import os, resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, ({size}, {size}));"
        "os.execvp(sys.argv[1], sys.argv[1:])"
    )
    return [sys.executable, "-S", "-c", program] if size else []
