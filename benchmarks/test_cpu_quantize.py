"""The CPU fastpath's quantize and dequantize, beside torchao and the memory limit."""

from functools import partial

import numpy as np
import pytest

import fastpath
from benchmarks.cases import CASES, LARGE, SMALL, compiled, torchao_peers
from benchmarks.memory import plain_pass
from benchmarks.results import LIMIT, OURS, Target
from fpsim.records.arguments import to_numpy

EAGER, COMPILED = "torchao", "torchao compiled"
RECIPES = ["nvfp4", "mxfp4", "mxfp8-e4m3", "fp8-e4m3fn-1x128", "fp8-e4m3fn-128x128"]
# A 128x128 tile is larger than the small input.
pytestmark = pytest.mark.parametrize(
    ("recipe", "case"),
    [(recipe, case) for recipe in RECIPES for case in CASES if not (case == SMALL and recipe.endswith("128x128"))],
    ids=str,
)


def both_ways(function, case, *arguments):
    """Eager torchao needs seconds and gigabytes on the large input."""
    peers = {COMPILED: partial(compiled(function), *arguments)}
    return peers if case == LARGE else peers | {EAGER: partial(function, *arguments)}


def assert_same_job(theirs, ours):
    """Dialects differ in a few codes, and a peer that did other work would differ in most."""
    assert np.mean(to_numpy(theirs)[:16].view(np.uint8) == ours[:16].view(np.uint8)) > 0.9


def test_quantize(measure, recipe, case):
    x, torchao = case.array(), torchao_peers()
    q = fastpath.quantize(x, recipe)
    peers = both_ways(torchao.quantizer(recipe), case, case.tensor()) if torchao else {}
    runs = {OURS: lambda: fastpath.quantize(x, recipe), **peers}
    if case != SMALL:
        amax_pass = [(x, 0)] if q.global_scale is not None else []
        runs[LIMIT] = lambda: plain_pass(*amax_pass, (x, q.data.nbytes + q.scales.nbytes))
    target = case.target(Target(peer=12, against=COMPILED, limit=0.6) if recipe == "nvfp4" else Target(limit=0.75))
    results = measure(runs, operation=f"quantize {recipe}", case=str(case), work=case.size, target=target)
    for who in peers:
        assert_same_job(results[who][0], q.data)


def test_dequantize(measure, recipe, case):
    x, torchao, peers = case.array(), torchao_peers(), {}
    q = fastpath.quantize(x, recipe)
    if torchao:
        peers = both_ways(torchao.dequantizer(recipe, case.tensor().dtype), case, *torchao.parts_of(q.to("cpu")))
    runs = {OURS: lambda: fastpath.dequantize(q, case.dtype), **peers}
    if case != SMALL:
        stored = np.concatenate([q.data.ravel(), q.scales.ravel().view(np.uint8)])
        runs[LIMIT] = lambda: plain_pass((stored, x.nbytes))
    target = case.target(Target(limit=0.7))
    results = measure(runs, operation=f"dequantize {recipe}", case=str(case), work=case.size, target=target)
    for who in peers:
        assert_same_job(results[who], results[OURS])
