"""Recipes, scales and layouts of serving stacks, on which both fastpaths are compared with the simulator."""

import numpy as np

import fpsim

OTHER_BLOCKS = [
    "fp8-e4m3fn-1x32:deepgemm-ue8m0",
    "fp8-e4m3fn-1x64:vllm",
    "fp8-e5m2-1x512:sglang",
    "fp8-e4m3fn-128x1:deepgemm",
    "fp8-e4m3fn-column:vllm-token",
    "fp8-e5m2fnuz-64x64:te",
    "fp4-e2m1-1x32:deepgemm-ue8m0",
    "mxfp4-1x16",
    "mxfp8-e4m3-32x1",
    "mxfp8-e4m3-32x32:round-up",
]
LIMITED = [
    "fp8-e4m3fn-row:vllm-token+bound=9",
    "fp8-e4m3fnuz-row:vllm+floor=0.01+bound=9",
    "fp8-e4m3fn-tensor:plain+bound=1e-20",
    "fp8-e4m3fn-1x128:te+floor=3e37",
    "fp8-e4m3fn-1x16:deepgemm+bound=1e-6",
]
IN_LAYOUTS = [
    ("fp8-e4m3fn-1x128:vllm", "column-major"),
    ("fp8-e4m3fn-1x128:deepgemm", "tma-aligned"),
    ("fp8-e4m3fn-row:vllm-token", "tma-aligned"),
    ("fp8-e4m3fn-1x128:te-ue8m0", "te-1d"),
    ("fp8-e4m3fn-128x128:deepgemm", "te-2d"),
    ("fp8-e4m3fn-1x128:deepgemm-ue8m0", "ue8m0x4"),
    ("mxfp8-e4m3", "ue8m0x4"),
    ("nvfp4:vllm-cuda", "swizzled"),
]
LAYOUT_SHAPES = [(5, 700), (4, 512), (2, 131, 260), (2, 0, 64), (3, 0)]
REFUSED = [
    ("fp8-e4m3fn-1x48", {}, NotImplementedError, "powers of two from 16 to 512"),
    ("fp4-e2m1-row", {}, NotImplementedError, "FP4 blocks"),
    ("nvfp4-row", {}, NotImplementedError, "for each row"),
    ("fp8-e4m3fn-1x128", {"layout": "ue8m0x4"}, ValueError, "use a .-ue8m0 dialect"),
    ("fp8-e4m3fn-1x128:ue8m0", {"layout": "ue8m0x4", "scales": [[0.3]] * 4}, ValueError, "a scale is 0.3"),
    ("fp8-e4m3fn-row", {"scales": [1.0, 2.0]}, ValueError, "needs scales of shape"),
    ("fp8-e4m3fn-tensor", {"scales": 0.0}, ValueError, "finite and positive"),
    ("mxfp4", {"layout": "ue8m0x4", "swizzle": True}, ValueError, "cannot go with"),
]


def given_scales(x, recipe):
    """Those of somewhat smaller data, so that ties stay and some elements saturate; and scales of every size."""
    rng, fmt = np.random.default_rng(5), fpsim.get_recipe(recipe).scheme.scale_format
    finite = np.nan_to_num(x.astype(np.float32), nan=0, posinf=0, neginf=0)
    near = fpsim.quantize(finite * np.float32(0.75), recipe).scales
    if fmt:
        return near, rng.integers(fmt.max_code + 1, size=near.shape, dtype=np.uint8)
    return near, np.ldexp(rng.uniform(1, 2, near.shape), rng.integers(-149, 127, near.shape)).astype(np.float32)


def beside_powers_of_two(recipe):
    """A block to a row, with a/Q on and just above powers of two, where a float32 logarithm rounds down to them."""
    anchors = np.ldexp(np.float32(fpsim.get_recipe(recipe).element_max), [*range(-130, 118, 7), -17, -2, -1, 0, 1, 2])
    x = np.zeros((anchors.size * 64, 2), np.float32)
    x[:, 1] = (anchors.view(np.int32)[:, None] + np.arange(-4, 60, dtype=np.int32)).view(np.float32).ravel()
    return x
