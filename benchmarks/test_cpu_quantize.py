"""The CPU fastpath's quantize and dequantize, beside torchao and the memory limit."""

from functools import partial

import numpy as np
import pytest

import fastpath
from benchmarks.cases import CASES, LARGE, SMALL, compiled
from benchmarks.memory import plain_pass
from benchmarks.results import LIMIT, OURS, Target
from fpsim.records.arguments import to_numpy

EAGER, COMPILED = "torchao", "torchao compiled"
RECIPES = ["nvfp4", "mxfp4", "mxfp8-e4m3", "fp8-e4m3fn-1x128", "fp8-e4m3fn-128x128"]


def contests():
    """Eager torchao needs seconds and gigabytes on the large input, and a 128x128 tile is larger than the small one."""
    return [
        pytest.param(recipe, case, who, id=f"{recipe}-{case}-{who}")
        for recipe in RECIPES
        for case in CASES
        for who in (OURS, LIMIT, COMPILED, EAGER)
        if (case, who) not in ((LARGE, EAGER), (SMALL, LIMIT)) and not (case == SMALL and recipe.endswith("128x128"))
    ]


def torchao():
    pytest.importorskip("torchao")
    from benchmarks import torchao_peers

    return torchao_peers


def assert_same_job(theirs, ours):
    """Dialects differ in a few codes, and a peer that did other work would differ in most."""
    assert np.mean(to_numpy(theirs)[:16].view(np.uint8) == ours[:16].view(np.uint8)) > 0.9


@pytest.mark.parametrize(("recipe", "case", "who"), contests())
def test_quantize(measure, recipe, case, who):
    x = case.array()
    q = fastpath.quantize(x, recipe)
    target = case.target(Target(peer=10 if recipe == "nvfp4" else 3, against=COMPILED, limit=0.4))
    timed = partial(measure, operation=f"quantize {recipe}", case=str(case), who=who, work=case.size, target=target)
    if who == OURS:
        timed(lambda: fastpath.quantize(x, recipe))
    elif who == LIMIT:
        amax_pass = [(x, 0)] if q.global_scale is not None else []
        timed(lambda: plain_pass(*amax_pass, (x, q.data.nbytes + q.scales.nbytes)))
    else:
        tensor, run = case.tensor(), torchao().quantizer(recipe)
        assert_same_job(timed(partial(compiled(run) if who == COMPILED else run, tensor))[0], q.data)


@pytest.mark.parametrize(("recipe", "case", "who"), contests())
def test_dequantize(measure, recipe, case, who):
    x = case.array()
    q, target = fastpath.quantize(x, recipe), case.target(Target(limit=0.7))
    timed = partial(measure, operation=f"dequantize {recipe}", case=str(case), who=who, work=case.size, target=target)
    if who == OURS:
        timed(lambda: fastpath.dequantize(q, case.dtype))
    elif who == LIMIT:
        stored = np.concatenate([q.data.ravel(), q.scales.ravel().view(np.uint8)])
        timed(lambda: plain_pass((stored, x.nbytes)))
    else:
        tensor = case.tensor()
        parts, run = torchao().parts_of(fastpath.quantize(tensor, recipe)), torchao().dequantizer(recipe, tensor.dtype)
        theirs = timed(partial(compiled(run) if who == COMPILED else run, *parts))
        assert_same_job(theirs, fastpath.dequantize(q, case.dtype))
