"""Every float32 input of a cast, in 256 shards by the top byte."""

import pytest


@pytest.mark.sweep
def test_every_input_gets_the_simulators_code(evidence):
    evidence.assert_answered()
    evidence.assert_nothing_else()
