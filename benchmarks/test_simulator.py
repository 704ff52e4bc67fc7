"""The NumPy simulator, beside gfloat and eager torchao."""

from functools import partial
from importlib import import_module

import numpy as np
import pytest

import fpsim
from benchmarks.cases import BFLOAT16, FLOAT32, peer_library, torchao_peers
from benchmarks.results import OURS, Target


@pytest.mark.parametrize(("name", "gfloat_name"), [("e4m3fn", "ocp_e4m3"), ("e2m1", "ocp_e2m1")])
def test_cast(measure, name, gfloat_name):
    x, operation = FLOAT32.array(), f"simulator: cast to {name}"
    runs = {OURS: lambda: fpsim.encode(x, name)}
    if gfloat := peer_library("gfloat"):
        fmt = getattr(import_module("gfloat.formats"), f"format_info_{gfloat_name}")
        runs["gfloat"] = lambda: gfloat.encode_ndarray(fmt, gfloat.round_ndarray(fmt, x, sat=True))
    results = measure(runs, operation=operation, case=str(FLOAT32), work=x.size, target=Target(peer=10))
    if gfloat:
        np.testing.assert_array_equal(results["gfloat"][:16], results[OURS][:16])


@pytest.mark.parametrize("case", [FLOAT32, BFLOAT16], ids=str)
def test_quantize(measure, case):
    x = case.array()
    runs = {OURS: lambda: fpsim.quantize(x, "nvfp4")}
    if torchao := torchao_peers():
        runs["torchao"] = partial(torchao.quantizer("nvfp4"), case.tensor())
    measure(runs, operation="simulator: quantize nvfp4", case=str(case), work=x.size, target=Target(peer=2))
