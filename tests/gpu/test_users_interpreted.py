"""A user's Triton kernel under TRITON_INTERPRET=1."""

import numpy as np
import pytest

import fpsim
from fpsim.harness.sources.backend import Backend
from tests.gpu.support import assert_same_bits, planted_ties, runtime, torch
from tests.gpu.worker import Lazy

kernels = Lazy("tests.gpu.user_kernels")


class Users:
    FORMATS = ("e4m3fn",)

    def encode(x, format):
        return kernels.right(torch.from_numpy(x))[0].view(torch.uint8)


def test_the_interpreters_casts_are_mended_for_the_run_and_that_is_said():
    if not runtime.INTERPRETED:
        pytest.skip("there is a GPU")
    x = planted_ties("fp8-e4m3fn-1x128", "float32", (2, 256))
    expected = fpsim.quantize(x, "fp8-e4m3fn-1x128").codes
    backend = Backend.of(lambda: Users)
    assert_same_bits(backend.request("encode", x, "e4m3fn").value, expected)
    assert backend.declared.constants["DEVICE"] == "interpreted on the CPU, not run on a GPU"
    assert any("mended" in convention for convention in backend.declared.constants["CONVENTIONS"])
    assert not np.array_equal(Users.encode(x, "e4m3fn"), expected), "the interpreter no longer needs mending"
