"""From a call to the jobs that are queued for it."""
