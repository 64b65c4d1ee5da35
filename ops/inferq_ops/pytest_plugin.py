"""Fixtures that give tests a real local stack. pytest finds them wherever inferq is installed."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from inferq import Client
    from inferq_ops.stack import LocalStack


@pytest.fixture(scope="session")
def inferq_options() -> dict[str, Any]:
    """Override this to give the stack other settings, or a number of `workers`."""
    return {}


@pytest.fixture(scope="session")
def inferq_stack(inferq_options: dict[str, Any], tmp_path_factory: pytest.TempPathFactory) -> Iterator[LocalStack]:
    """Redis, MinIO and one worker in a temporary home. Workers may fetch from loopback."""
    from inferq_ops.stack import LocalStack

    options: dict[str, Any] = {
        "home": tmp_path_factory.mktemp("inferq"),
        "fetch_allow": ["127.0.0.0/8", "::1"],
        "grace_seconds": 1,
    }
    with LocalStack(**options | inferq_options) as stack:
        yield stack


@pytest.fixture
def inferq_client(inferq_stack: LocalStack) -> Iterator[Client]:
    from inferq import Client

    with Client(inferq_stack.settings) as client:
        yield client
