"""The local stack: real Redis and MinIO in INFERQ_HOME, with workers."""

from inferq_ops.stack.local import LocalStack

__all__ = ["LocalStack"]
