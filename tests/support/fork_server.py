"""Runs commands in forks of a process that has made their imports, which are half of a short command's time.

Each line of input is a call, and each line of output its exit status.
"""

import gc
import importlib
import json
import os
import sys

IMPORTS = "boto3", "inferq.client", "inferq.runs.driver", "inferq_ops.stack", "inferq_ops.cli"


def become(arguments, env, cwd, stdout, stderr):
    os.environ.clear()
    os.environ.update(env)
    os.chdir(cwd)
    for descriptor, path in enumerate((os.devnull, stdout, stderr)):
        os.dup2(opened := os.open(path, os.O_RDWR), descriptor)
        os.close(opened)
    sys.argv = arguments


if __name__ == "__main__":
    *_, cli = map(importlib.import_module, IMPORTS)
    gc.freeze()
    while line := sys.stdin.readline():
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
        else:
            become(**json.loads(line))
            sys.exit(cli.main())
