"""The NumPy simulator, beside gfloat and eager torchao."""

from functools import partial

import numpy as np
import pytest

import fpsim
from benchmarks.cases import BFLOAT16, FLOAT32
from benchmarks.results import OURS, Target


@pytest.mark.parametrize("who", [OURS, "gfloat"])
@pytest.mark.parametrize(("name", "gfloat_name"), [("e4m3fn", "ocp_e4m3"), ("e2m1", "ocp_e2m1")])
def test_cast(measure, name, gfloat_name, who):
    x, operation = FLOAT32.array(), f"simulator: cast to {name}"
    timed = partial(measure, operation=operation, case=str(FLOAT32), who=who, work=x.size, target=Target(peer=10))
    if who == OURS:
        timed(lambda: fpsim.encode(x, name))
    else:
        gfloat, fmt = (
            pytest.importorskip("gfloat"),
            getattr(pytest.importorskip("gfloat.formats"), f"format_info_{gfloat_name}"),
        )
        theirs = timed(lambda: gfloat.encode_ndarray(fmt, gfloat.round_ndarray(fmt, x, sat=True)))
        np.testing.assert_array_equal(theirs[:16], fpsim.encode(x[:16], name))


@pytest.mark.parametrize("who", [OURS, "torchao"])
@pytest.mark.parametrize("case", [FLOAT32, BFLOAT16], ids=str)
def test_quantize(measure, case, who):
    x, operation = case.array(), "simulator: quantize nvfp4"
    timed = partial(measure, operation=operation, case=str(case), who=who, work=x.size, target=Target(peer=2))
    if who == OURS:
        timed(lambda: fpsim.quantize(x, "nvfp4"))
    else:
        pytest.importorskip("torchao")
        from benchmarks.torchao_peers import quantizer

        timed(partial(quantizer("nvfp4"), case.tensor()))
