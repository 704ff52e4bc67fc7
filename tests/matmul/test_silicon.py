"""Results of real GPUs, bit for bit, from the simulator and from the Numba kernels."""

import json

import numpy as np
import pytest

import fpsim
from tests.matmul.support import assert_same_bits, bits
from tests.shared_data import shared

FP8 = {"e4m3": "e4m3fn", "e5m2": "e5m2"}
CAPTURES = [
    *((f"ada_{f}", f, f, "ada", "ada") for f in FP8),
    *((f"h100_{f}", f, f, "hopper", "mma-sync") for f in FP8),
    *((f"b200_{f}", f, f, "mma-sync", "mma-sync") for f in FP8),
    *((f"rtx4060_{f}_{g}", f, g, "ada", None) for f in FP8 for g in FP8),
]
BLOCK_SCALED = [
    ("nvfp4", "e2m1", "e2m1", "e4m3fn", "blackwell-fp4"),
    ("mxfp4", "e2m1", "e2m1", "e8m0", "blackwell-fp4"),
    ("mxfp8_e4m3", "e4m3fn", "e4m3fn", "e8m0", "blackwell"),
    ("mxfp8_e5m2", "e5m2", "e5m2", "e8m0", "blackwell"),
    ("mx_e3m2_e2m3", "e3m2", "e2m3", "e8m0", "blackwell"),
]


def load(name):
    with np.load(shared(f"silicon/{name}.npz")) as arrays:
        return dict(arrays)


@pytest.mark.parametrize(("name", "a_format", "b_format", "unit", "float16_unit"), CAPTURES)
def test_instruction_captures(implementation, name, a_format, b_format, unit, float16_unit):
    data = load(name)
    operands = data["a"], data["b"], FP8[a_format], FP8[b_format]
    assert_same_bits(implementation.dot(*operands, c=data["c"].view("f4"), unit=unit), data["d"].view("f4"))
    if float16_unit:
        got = implementation.dot(*operands, c=data["c16"].view("f2"), unit=float16_unit, accumulator="float16")
        assert_same_bits(got, data["d16"].view("f2"))


@pytest.mark.parametrize(("name", "a_format", "b_format", "scale_format", "unit"), BLOCK_SCALED)
def test_block_scaled_tiles(implementation, name, a_format, b_format, scale_format, unit):
    data = load(f"rtx5070ti_{name}")
    operands = data["a"][:, :, None], data["b"][:, None], a_format, b_format
    scales = {"a_scales": data["sa"][:, :, None], "b_scales": data["sb"][:, None], "scale_format": scale_format}
    assert_same_bits(implementation.dot(*operands, c=data["c"].view("f4"), unit=unit, **scales), data["d"].view("f4"))


def test_cublas_on_h100(implementation):
    data = load("h100pcie_scaled_mm")
    jobs = json.loads(str(data["jobs"]))
    assert len(jobs) == 12
    for job in jobs:
        a, b = (
            fpsim.Quantized(
                data[f"{job['id']}_{x}"], np.float32(job[f"scale_{x}"]), None, f"fp8-{FP8[job[f'f{x}']]}-tensor"
            )
            for x in "ab"
        )
        options = {"out_scale": job["scale_result"], "fast_accum": job["fast"], "split_k": job["S"]}
        got = implementation.scaled_mm(a, b, out_dtype=job["out"], unit="hopper", **options)
        assert_same_bits(bits(got), data[f"{job['id']}_d"])
