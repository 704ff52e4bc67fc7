"""Every float32 input of a cast, in 256 shards by the top byte."""

import pytest

from fpsim.harness.plugin import problems


@pytest.mark.sweep
def test_shard(result):
    assert result.passed, problems(result)
