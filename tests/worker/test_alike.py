import asyncio
from unittest.mock import MagicMock

import pytest

from inferq_worker.jobs import infer_group
from inferq_worker.work.delivery import Abandoned


@pytest.mark.parametrize("error", [Abandoned, OSError, ValueError])
def test_a_group_that_fails_in_any_way_leaves_its_jobs_to_go_alone(error):
    context = MagicMock()
    context.pipeline.infer.side_effect = error
    assert asyncio.run(infer_group.run(context, MagicMock(), infer_group.Group(["a", "b", "c"], 3, {}, ("y",)))) is None
    context.pipeline.infer.assert_called_once()
