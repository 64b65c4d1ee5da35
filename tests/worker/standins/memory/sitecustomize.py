"""Makes the machine seem to have $STANDIN_MEMORY bytes of memory."""

import os

import psutil

real = psutil.virtual_memory
psutil.virtual_memory = lambda: real()._replace(total=int(os.environ["STANDIN_MEMORY"]))
