"""The fused Triton kernel, on what the conformance run does not reach."""

import pytest

from tests.fused.cases import CALLS, assert_edges, assert_unrounded
from tests.gpu.support import gpu


@pytest.mark.parametrize("name", CALLS)
def test_nothing_is_rounded_before_the_quantizer(name):
    assert_unrounded(gpu, name)


def test_edges():
    assert_edges(gpu)
