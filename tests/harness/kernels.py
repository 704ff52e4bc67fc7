"""Quantizers as a user might write them, on ml_dtypes, each with switches for bugs that are not in the catalogue."""

from types import SimpleNamespace

import ml_dtypes as md
import numpy as np

import fpsim

F = np.float32
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], F)
MIDPOINTS = (E2M1[1:] + E2M1[:-1]) / 2


def cut(x, width):
    x = x.astype(F)
    x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % width)])
    return x.reshape(*x.shape[:-1], x.shape[-1] // width, width)


def join(codes, shape):
    return codes.view(np.uint8).reshape(*shape[:-1], codes.shape[-2] * codes.shape[-1])[..., : shape[-1]]


def fp4(v, bug):
    if bug in ("ties-up", "ties-down"):
        code = np.searchsorted(MIDPOINTS, np.abs(v), side="right" if bug == "ties-up" else "left")
        return (code + 8 * np.signbit(v)).astype(np.uint8)
    if bug == "floor":
        return (np.searchsorted(E2M1, np.abs(v), side="right") - 1 + 8 * np.signbit(v)).astype(np.uint8)
    if bug == "no-half":
        v = np.where(np.abs(v) < 0.75, 0 * v, v)
    if bug == "via-bf16":
        v = v.astype(md.bfloat16).astype(F)
    limit = 4 if bug == "clamp-4" else 6
    return np.clip(v, -limit, limit).astype(md.float4_e2m1fn).view(np.uint8)


def nvfp4(bug, x, recipe, global_scale=None):
    blocks = cut(x, 16)
    a = np.fmax.reduce(np.abs(blocks), -1) if bug == "fmax" else np.abs(blocks).max(-1)
    a = np.abs(blocks.max(-1)) if bug == "signed" else a
    top = a[np.isfinite(a)].max(initial=0)
    own = np.maximum(top / F(6 * 240 if bug == "span-240" else 2688), F(1e-36)) if top else F(1)
    own = {"g-eps": own + F(1e-6), "g-f16": F(np.float16(min(own, 6e4))) or F(6e-8), "g-one": F(1)}.get(bug, own)
    own = top / F(2688) if bug == "no-guard" else own
    stored = np.asarray(own if global_scale is None else global_scale, F)
    g = stored.reshape(-1, 1, 1) if stored.ndim else stored
    g = g.mean() if bug == "expert-mean" else g
    ratio = {"scale-times-g": a / 6 * g, "no-six": a / g, "half": a / 12 / g, "no-g": a / 6}.get(bug, a / 6 / g)
    if bug == "pair":
        ratio = np.maximum(ratio, ratio[..., np.minimum(np.arange(a.shape[-1]) ^ 1, a.shape[-1] - 1)])
    ratio = np.clip(ratio, {"floor-1/8": 0.125}.get(bug, 0), {"cap-240": 240}.get(bug, 448))
    codes = (
        fpsim.encode(ratio, "e4m3fn", rounding="up")
        if bug == "scale-up"
        else ratio.astype(md.float8_e4m3fn).view(np.uint8)
    )
    codes = np.where(codes < 8, 0, codes).astype(np.uint8) if bug == "ftz" else codes
    s = codes.view(md.float8_e4m3fn).astype(F)
    unit = {"jax": s, "exact": ratio * g, "over-g": s / g, "only-g": 0 * s + g, "twice": s * g * g, "double": 2 * s * g}
    unit = unit.get(bug, s * g)[..., None]
    v = blocks / unit if bug == "zero-by-zero" else np.divide(blocks, unit, out=np.zeros_like(blocks), where=unit > 0)
    out = join(fp4(v, bug), x.shape).copy()
    if bug == "fnuz-scales":
        codes = np.minimum(ratio, 240).astype(md.float8_e4m3fnuz).view(np.uint8)
    if bug == "column-major":
        codes = codes.ravel("F").reshape(codes.shape)
    if bug == "swizzled" and codes.size:
        codes = fpsim.swizzle(codes.reshape(-1, codes.shape[-1]))[: codes.size].reshape(codes.shape)
    if bug == "row-0" and codes.ndim == 2:
        codes = np.broadcast_to(codes[:1], codes.shape)
    if bug == "swap":
        even = out.shape[-1] // 2 * 2
        out[..., :even] = out[..., np.arange(even) ^ 1]
    if bug == "tail-scale" and x.shape[-1] % 16:
        codes[..., -1] = 0
    if bug == "no-guard" and not top and global_scale is None:
        codes = np.full_like(codes, 0x7F)
    return fpsim.Quantized(out, codes, {"return-1/g": 1 / stored, "return-none": None}.get(bug, stored), recipe)


def mxfp4(bug, x, recipe):
    blocks = cut(x, 32)
    a = np.abs(blocks).max(-1)
    log = np.log2(np.maximum(a, 1e-45).astype(np.float64))
    rules = {
        "low": np.floor(log) - 3,
        "high": np.floor(log),
        "round": np.rint(log - np.log2(6)),
        "trunc": np.trunc(log - np.log2(6)),
    }
    e = np.nan_to_num(rules.get(bug, np.floor(log) - 2), posinf=0)
    e = np.clip(e, *{"int5": (-15, 127)}.get(bug, (-127, 127))).astype(int)
    used = {"negated": -e, "exact": e, "next": np.roll(e, 1, -1)}.get(bug, e)
    v = blocks * (6 / np.maximum(a, 1e-30))[..., None] if bug == "exact" else np.ldexp(blocks, -used[..., None])
    byte = np.clip(e + {"bias-128": 128}.get(bug, 127), 0, 254)
    scales = np.where(np.isfinite(a) | (bug == "no-nan"), byte, 255).astype(np.uint8)
    return fpsim.Quantized(join(fp4(np.nan_to_num(v), bug), x.shape), scales, None, recipe)


def fp8(bug, x, recipe):
    blocks = cut(x, 128)
    a = np.abs(blocks).max(-1)
    a = np.broadcast_to(a.max(initial=0), a.shape) if bug == "tensor" else a
    s = {"eps": a / 448 + F(1e-5), "q-240": a / 240, "q-127": a / 127, "amax": a}.get(bug, a / 448)
    s = s if bug == "no-guard" else np.where(s == 0, F(1), s)
    s = np.exp2(np.rint(np.log2(s))) if bug == "pow2" else s
    v = {"times": blocks * s[..., None], "unscaled": blocks}.get(bug, blocks / s[..., None])
    if bug == "f16-multiplier":
        v = blocks * (1 / s).astype(np.float16)[..., None]
    v = np.clip(v, -448, 448)
    codes = v.astype(md.float8_e5m2 if bug == "e5m2" else md.float8_e4m3fn).view(np.uint8)
    if bug in ("nearest-away", "toward-zero"):
        codes = fpsim.encode(v, "e4m3fn", rounding=bug)
    s = s.astype(md.bfloat16).astype(F) if bug == "stored-bf16" else s
    return fpsim.Quantized(join(codes, x.shape), s, None, recipe)


def backend(kernel, bug):
    recipe = {nvfp4: "nvfp4", mxfp4: "mxfp4", fp8: "fp8-e4m3fn-1x128"}[kernel]

    def two_level(x, recipe, *, global_scale=None):
        return kernel(bug, x, recipe, global_scale)

    return SimpleNamespace(
        RECIPES=[recipe], quantize=two_level if kernel is nvfp4 else lambda x, recipe: kernel(bug, x, recipe)
    )
