"""Inputs, and comparisons of bits, for the tests of training and communication."""

import numpy as np
import pytest

from fpsim.harness.core.bits import differing
from fpsim.records.arguments import WIDE_DTYPES, to_numpy

DTYPES = list(WIDE_DTYPES)


def need_torch():
    return pytest.importorskip("torch", reason="needs torch: pip install 'torch>=2.11'")


def gaussian(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(WIDE_DTYPES[dtype])


def tensor(array):
    from fpsim.records.arguments import to_torch

    return to_torch(np.array(array))


def assert_same(got, expected):
    """Bit for bit, with all NaNs alike. It refuses an expected value that is all zeros."""
    got, expected = to_numpy(got), to_numpy(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    wrong = differing(got, expected, zeros_intended=not expected.size)
    assert not wrong.any(), f"{wrong.sum()} of {wrong.size} differ, the first at {np.argwhere(wrong)[0]}"


def assert_same_quantized(got, expected):
    for part in ("data", "scales", "global_scale"):
        assert_same(getattr(got, part), getattr(expected, part))
