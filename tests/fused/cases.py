"""Calls of either fastpath's fused_quantize, judged by the suite's tightest interval."""

from types import SimpleNamespace

import numpy as np
import pytest

import fpsim
from fpsim.golden.cases.fused import operands_for, planted, row_kinds, stored
from fpsim.harness.ops.fused.call import FusedCall
from fpsim.harness.ops.fused.intervals import Chain
from fpsim.harness.ops.fused.laws import broken_laws, wrong_residual
from fpsim.records.arguments import WIDE_DTYPES
from fpsim.records.producers import get_producer

GROUPS = "fp8-e4m3fn-1x128"
# By name: the producer, the recipe, the shape of y, and the options.
CALLS = {
    "a scale a row": ("add-rmsnorm", "fp8-e4m3fn-row:vllm+bound=3", (5, 200), {}),
    "static": ("rmsnorm+offset=1", "fp8-e4m3fn-tensor", (2, 3, 200), {"scales": np.float32(0.01)}),
    "static blocks": ("silu-mul", GROUPS, (3, 256), {"scales": np.arange(1, 7, dtype=np.float32).reshape(3, 2) / 256}),
    "dynamic tensor": ("add-rmsnorm", "fp8-e4m3fn-tensor", (5, 200), {}),
    "tiles": ("silu-mul+limit=10", "fp8-e4m3fn-128x128", (130, 200), {}),
    "for DeepGEMM": ("silu-mul", f"{GROUPS}:deepgemm-ue8m0", (2, 5, 640), {"layout": "ue8m0x4"}),
    "experts": ("gpt-oss", "nvfp4:modelopt", (3, 5, 48), {"global_scale": np.array([0.01, 0.1, 1], np.float32)}),
    "swizzled": ("rmsnorm", "mxfp4", (131, 96), {"swizzle": True}),
    "odd rows": ("silu-mul+offset=-1", "mxfp4", (3, 33), {}),
    "one axis": ("rmsnorm", "mxfp8-e4m3", (70,), {}),
    "long rows": ("add-rmsnorm", GROUPS, (2, 16384 + 128), {}),
    "long blocks": ("rmsnorm", "fp8-e4m3fn-row", (2, 16384 + 5), {}),
}


def operands_of(producer, shape, dtype="bfloat16"):
    producer, rows = get_producer(producer), int(np.prod(shape[:-1]))
    x = planted("fastpath", producer, row_kinds(producer), (rows, shape[-1]), 1e-6).reshape(*shape[:-1], -1)
    return operands_for("fastpath", stored(x, WIDE_DTYPES[dtype]), producer.operands, 1e-6)


def assert_unrounded(kernels, name):
    producer, recipe, shape, options = CALLS[name]
    operands = operands_of(producer, shape)
    result = kernels.fused_quantize(recipe=recipe, producer=producer, **operands, **options)
    packed, outputs = (result[0], {"residual": result[1]}) if "residual" in operands else (result, {})
    plain = kernels.quantize(np.ones(shape, np.float32), recipe, **options)
    assert (packed.layout, packed.scales.shape, packed.shape) == (plain.layout, plain.scales.shape, shape)
    if shape[-1] % 2 and packed.recipe.scheme.element.bits == 4:
        assert not (packed.data[..., -1] >> 4).any()
    q = packed.unpack()
    assert q.codes.any()
    if "global_scale" in options:  # each expert is a tensor of its own
        parts = [
            SimpleNamespace(inputs={"x": x, "global_scale": g}, q=fpsim.Quantized(codes, scales, g, recipe))
            for x, g, codes, scales in zip(operands["x"], q.global_scale, q.codes, q.scales, strict=True)
        ]
        assert np.array_equal(q.global_scale, options["global_scale"])
    else:
        parts = [SimpleNamespace(inputs=operands | options, q=q)]
    for part in parts:
        about = {"producer": get_producer(producer), "dialects": (q.recipe,)}
        call = FusedCall(name, part.inputs, outputs=outputs | {"q": part.q}, **about)
        with np.errstate(all="ignore"):
            assert not broken_laws(call, Chain(())(call.formula, call))
            assert not (outputs and wrong_residual(call).any())


def assert_edges(kernels):
    """Empty tensors, NaN under a clamp, and operands that do not suit x."""
    assert kernels.fused_quantize(np.zeros((0, 64), np.float32), "mxfp4", "silu-mul").shape == (0, 32)
    x = np.ones((3, 256), np.float32)
    x[0, 0] = x[1, 1] = np.nan
    assert np.isnan(kernels.fused_quantize(x, GROUPS, "gpt-oss").scales).ravel().tolist() == [True, True, False]
    with pytest.raises(ValueError, match=r"weight needs shape \(256,\)"):
        kernels.fused_quantize(x, GROUPS, "rmsnorm", weight=x[0, :9], eps=0)
    with pytest.raises(TypeError, match="residual must be too"):
        kernels.fused_quantize(x, GROUPS, "add-rmsnorm", weight=x[2], eps=0, residual=x.astype(np.float16))
