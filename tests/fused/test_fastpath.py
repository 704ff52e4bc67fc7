"""The CPU's fused quantizers, on what the conformance run does not reach."""

import numpy as np
import pytest

import fastpath
from fpsim.records.arguments import to_torch
from fpsim.testing import assert_same_bits
from tests.fused.cases import CALLS, GROUPS, assert_edges, assert_unrounded, operands_of


@pytest.mark.parametrize("name", CALLS)
def test_nothing_is_rounded_before_the_quantizer(name):
    assert_unrounded(fastpath.cpu, name)


def test_edges():
    assert_edges(fastpath.cpu)


def test_threads_give_the_bits_of_single_rows(monkeypatch):
    monkeypatch.setattr(fastpath.cpu.pool, "_chosen_threads", 3)
    operands = operands_of("rmsnorm", (400, 1024))
    whole = fastpath.fused_quantize(recipe=GROUPS, producer="rmsnorm", **operands)
    rows = [fastpath.fused_quantize(**operands | {"x": x}, recipe=GROUPS, producer="rmsnorm") for x in operands["x"]]
    assert_same_bits(whole.data, np.stack([row.data for row in rows]))
    assert_same_bits(whole.scales, np.stack([row.scales for row in rows]))


def test_it_compiles_into_one_graph():
    torch = pytest.importorskip("torch")
    x, weight, _, residual = (to_torch(np.asarray(value)) for value in operands_of("add-rmsnorm", (4, 256)).values())

    def layer(x, weight, residual):
        q, summed = fastpath.fused_quantize(x, "mxfp4", "add-rmsnorm", weight=weight, eps=1e-5, residual=residual)
        return q.data, q.scales, fastpath.fused_quantize(summed, "nvfp4", "silu-mul+limit=10").data

    traced = torch.compile(layer, fullgraph=True, backend="aot_eager")(x, weight, residual)
    for got, expected in zip(traced, layer(x, weight, residual), strict=True):
        assert torch.equal(got, expected) and got.any()
