"""boto3 is imported late, by whichever threads first need it."""

import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, sys
from inferq.settings import Settings
from inferq.storage.s3 import Storage

names, storage = [], Storage(Settings.load(), 1)
sys.addaudithook(lambda event, details: event == "import" and names.append(details[0]))
{call}
print(next(name for name in names if name.startswith(("boto", "urllib3"))))
"""


@pytest.mark.parametrize("call", ["storage.client(storage.endpoint)", "asyncio.run(storage.head('s3://inferq/none'))"])
def test_every_call_begins_with_the_same_import_so_that_threads_cannot_deadlock(stack, call):
    command = [sys.executable, "-c", PROGRAM.format(call=call)]
    done = subprocess.run(command, env=stack.settings.environment(), capture_output=True, text=True)
    assert done.stdout == "boto3\n", done.stderr
