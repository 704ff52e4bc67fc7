"""Correct functions with the signatures that kernels ship with. Each takes its arithmetic from `Arithmetic`."""

from collections import namedtuple
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

import fpsim

E4M3 = ml_dtypes.float8_e4m3fn
GROUPS, TILES, TENSOR, ROW = (f"fp8-e4m3fn-{block}" for block in ("1x128", "128x128", "tensor", "row"))
Tile = namedtuple("Tile", "rows columns")
Result = namedtuple("Result", "scale values")


class Arithmetic:
    """With `wrong`, every fifth column has the wrong sign."""

    wrong = False


def quantized(x, recipe, **options):
    q = fpsim.quantize(x, recipe, **options)
    flips = (np.arange(x.shape[-1]) % 5 == 0) * q.recipe.scheme.element.sign_mask * Arithmetic.wrong
    return replace(q, codes=q.codes ^ flips.astype(np.uint8))


def values(codes, scales, recipe, global_scale=None):
    out = fpsim.dequantize(fpsim.Quantized(codes, scales, global_scale, recipe))
    return np.where((np.arange(out.shape[-1]) % 5 == 0) & Arithmetic.wrong, -out, out)


@dataclass
class Record:
    amax: np.ndarray
    block_scale: np.ndarray
    payload: np.ndarray
    name: str = "weight"


def group_size(x, group_size, eps=1e-10):
    q = quantized(x, f"fp8-e4m3fn-1x{group_size}")
    return q.codes.view(E4M3), q.scales


def buffers_first(out, input, scale):
    q = quantized(input, ROW)
    out.view(np.uint8)[...], scale[...] = q.codes, q.scales.reshape(scale.shape)


def buffers_and_sizes(x, y_q, y_s, m, n):
    q = quantized(x.reshape(m, n), GROUPS)
    y_q.reshape(m, n)[...], y_s.reshape(q.scales.shape)[...] = q.codes, q.scales
    return y_q


def swizzled_buffers(output, input, output_scale, input_global_scale):
    p = fpsim.pack(quantized(input, "nvfp4:te", global_scale=input_global_scale), swizzle=True)
    output[...], output_scale[...] = p.data, p.scales


def as_dict(x):
    q = quantized(x, "mxfp4")
    return {"shape": x.shape, "scales": q.scales, "qdata": fpsim.pack(q).data}


def as_named_tuple(weight):
    q = quantized(weight, TENSOR)
    return Result(float(q.scales), q.codes.view(E4M3))


def with_its_amax(x):
    q = quantized(x, "nvfp4:te")
    return Record(fpsim.amax(x), q.scales.view(E4M3), q.codes)


def scale_first(global_scale, x):
    q = quantized(x, "nvfp4:modelopt", global_scale=global_scale)
    return q.scales, q.codes


def given_amax(x, tensor_amax):
    scale = np.float32(tensor_amax) / np.float32(2688)
    q = quantized(x, "nvfp4:modelopt", global_scale=scale or 1)
    return q.codes, q.scales


def static(x, scale):
    return quantized(x, TENSOR, scales=scale.reshape(())).codes.view(E4M3)


def static_into(out, x, scale):
    out.view(np.uint8)[...] = quantized(x, ROW, scales=scale.reshape(*x.shape[:-1], 1)).codes


def ggml_blocks(x):
    return fpsim.to_ggml(quantized(x, "mxfp4:gguf"))


def packed_exponents(x):
    q = quantized(x, f"{GROUPS}:deepgemm-ue8m0")
    exponents = (q.scales.view(np.uint32) >> 23).astype(np.uint8)
    return q.codes, np.pad(exponents, ((0, 0), (0, -exponents.shape[1] % 4)), constant_values=127).view(np.int32)


def dequantize_typed(weight_scale_inv, weight, group_shape: Tile | None = None, dtype=np.float32):
    assert group_shape.rows == 128
    return values(weight.astype(np.float32).astype(E4M3).view(np.uint8), weight_scale_inv, TILES).astype(dtype)


def dequantize_into(out, q, sf, global_scale):
    out[...] = values(q, sf, "nvfp4:te", global_scale)


def dequantize_ggml(data):
    q = fpsim.from_ggml(data, "mxfp4")
    return values(q.codes, q.scales, "mxfp4")


def gemm(a, a_s, b, b_s):
    return values(a, a_s, GROUPS) @ fpsim.dequantize(fpsim.Quantized(b, b_s, None, TILES)).T


def fp8_gemm_nt(lhs, rhs, out):
    assert out.dtype == ml_dtypes.bfloat16 and len(rhs[0]) % 64 == 0
    out[...] = gemm(*lhs, *rhs)


def scaled_mm(a, b, scale_a, scale_b, bias=None):
    out = values(a, scale_a, ROW) @ (b.view(E4M3).astype(np.float32) * scale_b)
    return out if bias is None else out + bias


def fp4_mm(a, b, a_sf, b_sf, alpha):
    right = fpsim.dequantize(fpsim.Quantized(b, b_sf, None, "nvfp4-1level"))
    return values(a, a_sf, "nvfp4-1level") @ right.T * alpha
