"""What a worker process tells its supervisor, through a pipe and by its exit status."""

ALIVE = b"."
READY = b"r"
CAUSE = b"!"
"""Followed by why the worker refuses to start, in words."""
BROKEN = 70
HUNG = 71
REFUSED = 78
"""The worker cannot work as configured, and starting it again will not help."""
HAND_BACK_SECONDS = 3.0
