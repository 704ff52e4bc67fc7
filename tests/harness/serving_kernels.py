"""Quantizers of the serving stacks' schemes, written as plain functions that share nothing with the simulator."""

import ml_dtypes
import numpy as np

F32, E4M3, E2M1 = np.float32, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn


def _blocks(x, height, width):
    """[down, height, across, width], padded with zeros."""
    rows, columns = x.shape
    height, width = height or max(rows, 1), width or max(columns, 1)
    x = np.pad(x.astype(F32), [(0, -rows % height), (0, -columns % width)])
    return x.reshape(x.shape[0] // height, height, x.shape[1] // width, width)


def _codes(scaled, shape, dtype=E4M3):
    down, height, across, width = scaled.shape
    top = float(ml_dtypes.finfo(dtype).max)
    flat = scaled.reshape(down * height, across * width)[: shape[0], : shape[1]]
    return flat.clip(-top, top).astype(dtype).view(np.uint8)


def _power_above(s):
    return ((s.view(np.int32) + 0x7FFFFF) & 0x7F800000).view(F32)


def _columns(scales, multiple):
    """A view with the scales' shape, whose columns start on multiples of `multiple` elements."""
    rows, columns = scales.shape
    memory = np.zeros((columns, rows + -rows % multiple), scales.dtype)
    memory[:, :rows] = scales.T
    return memory.T[:rows]


def groups(bug, x, block=(1, 128), ue8m0=False, dtype=E4M3):
    """DeepGEMM's arithmetic."""
    blocks = _blocks(x, *block)
    sizes = {"signed": blocks, "half": abs(blocks[:, : -(-blocks.shape[1] // 2), :, : -(-blocks.shape[3] // 2)])}
    amax = abs(sizes.get(bug, abs(blocks)).max(axis=(1, 3), keepdims=True, initial=0))
    if bug == "odd-rows":
        amax[1::2] *= F32(0.7)
    exact = np.maximum(amax, F32(0.1 if bug == "floor" else 1e-4)) / F32(ml_dtypes.finfo(dtype).max)
    s = _power_above(exact) if ue8m0 else exact
    if bug in ("down", "nearest"):
        s = np.exp2({"down": np.floor, "nearest": np.rint}[bug](np.log2(exact)))
    s = s * 2 if bug == "doubled" else s
    used = {"unrounded": exact, "neighbour": np.roll(s, 1, axis=0)}.get(bug, s)
    scaled = blocks * (1 / used)
    if bug == "bf16":
        scaled = scaled.astype(ml_dtypes.bfloat16).astype(F32)
    s = s[:, 0, :, 0]
    s = {"inverted": 1 / s, "transposed": s.T.reshape(s.shape)}.get(bug, s)
    return _codes(scaled, x.shape, dtype), np.where(np.isnan(amax[:, 0, :, 0]), np.nan, s)


def tma_aligned(bug, x):
    codes, scales = groups(bug, x)
    view = _columns(scales, 4)
    if bug == "unpadded":
        view.base[...] = np.resize(scales.T, view.base.shape)
    return codes, view


def packed_ue8m0(bug, x):
    codes, scales = groups(bug, x, ue8m0=True)
    exponents = (scales.view(np.int32) >> 23) + (bug == "bias")
    exponents = np.pad(exponents, [(0, 0), (0, -scales.shape[1] % 4)], constant_values=255 * (bug == "padding"))
    quads = exponents.astype(np.uint8).reshape(len(scales), exponents.shape[1] // 4, 4)
    return codes, _columns(quads.view(np.int32)[..., 0], 4)


def bounded(bug, x):
    """vLLM's per-token quantizer, with a bound of 9."""
    blocks = _blocks(x, 1, None)
    amax = abs(blocks).max(axis=3, keepdims=True, initial=0)
    s = {"ignored": amax / 448, "on-scale": np.minimum(amax / 448, 9)}.get(bug, np.minimum(amax, 9) / 448)
    s = np.maximum(s, F32(1 / (448 * 512)))
    codes = (
        (blocks / s).reshape(x.shape).astype(E4M3).view(np.uint8) if bug == "unclamped" else _codes(blocks / s, x.shape)
    )
    return codes, s.reshape(-1, 1)


def static(bug, x, scale):
    scale, x = np.asarray(scale, F32), x.astype(F32)
    if bug == "own-scale":
        scale = np.maximum(abs(x).max(initial=0), F32(1e-10)) / 448
    scaled = x * (scale if bug == "multiplied" else 1 / scale)
    if bug == "half-reciprocal":
        scaled = x * (1 / scale).astype(ml_dtypes.bfloat16).astype(F32)
    limit = {"unclamped": np.inf, "clamp-240": 240}.get(bug, 448)
    return scaled.clip(-limit, limit).astype(E4M3).view(np.uint8)


def mx(bug, x, block):
    blocks = _blocks(x, *block)
    amax = abs(blocks[:, :1] if bug == "first-row" else blocks).max(axis=(1, 3), keepdims=True, initial=0)
    if bug == "pairs":
        amax = abs(_blocks(x, 1, 32)).max(axis=3, keepdims=True, initial=0).repeat(2, axis=2)[:, :, : amax.shape[2]]
    s = _power_above(np.maximum(amax / 448, F32(2.0**-126)))
    exponents = np.where(np.isfinite(amax), (s.view(np.int32) >> 23) - (bug == "bias"), 255)
    return _codes(blocks / s, x.shape), exponents[:, 0, :, 0].astype(np.uint8)


def nvfp4(bug, x, by_row=False, searches=False):
    """TransformerEngine's order, with a global scale that divides."""
    blocks = _blocks(x, 1, 16)
    amax = abs(blocks).max(axis=3, keepdims=True, initial=0)
    top = amax.max(axis=2 if by_row and bug != "tensor" else None, keepdims=True, initial=0)
    g = np.minimum(F32(6 * (256 if searches else 448)) / top, np.finfo(F32).max) * np.ones((len(x), 1, 1, 1), F32)
    g = np.where(top == 0, F32(1), g)
    used = np.roll(g, 1, axis=0) if bug == "next-row" else g

    def under(ratio):
        s = ratio.clip(0, 448).astype(E4M3)
        scaled = blocks * np.minimum(1 / (s.astype(F32) * (1 / used)), np.finfo(F32).max)
        errors = scaled.clip(-6, 6).astype(E2M1).astype(F32) * s.astype(F32) * (1 / used) - blocks
        return s.view(np.uint8), scaled, abs(errors).sum(axis=3, keepdims=True)

    s, scaled, loss = under(amax / 6 * used)
    if searches:
        s4, scaled4, loss4 = under(amax / 6 * used * F32(1.5))
        four = {"worse": loss4 > loss, "always-4": loss4 >= 0}.get(bug, loss4 < loss)
        s, scaled = np.where(four, s4, s), scaled if bug == "codes-of-6" else np.where(four, scaled4, scaled)
    return _codes(scaled, x.shape, E2M1), s[:, 0, :, 0], g.reshape(-1) if by_row else g.max(initial=0) or F32(1)
