"""Makes the machine seem to have $STANDIN_MEMORY bytes of memory."""

import os

real = os.sysconf
os.sysconf = lambda name: (
    int(os.environ["STANDIN_MEMORY"]) // real("SC_PAGE_SIZE") if name == "SC_PHYS_PAGES" else real(name)
)
