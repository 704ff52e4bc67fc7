"""Wrong matrix products. A public report is named where one has the same bug."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from fpsim.codec import code_values
from fpsim.golden.model import bits_of
from fpsim.golden.values import bell
from fpsim.harness.ops.matmul.mutants.kernel import Kernel
from fpsim.harness.ops.mutants import Mutant
from fpsim.layout import pack
from fpsim.matmul import dot, scaled_mm
from fpsim.matmul.rounding import to_bits, to_output
from fpsim.quantizer import dequantize, quantize
from fpsim.records import UNITS, Packed, Quantized, get_recipe
from fpsim.records.arguments import WIDE_DTYPES
from fpsim.records.formats import E4M3FN
from fpsim.records.operands import output_dtype
from fpsim.records.packing import swizzled_shape, unswizzle

TENSOR, ROW, BLOCKS, TILES = (f"fp8-e4m3fn-{block}" for block in ("tensor", "row", "1x128", "128x128"))
F32, F16, BF16 = WIDE_DTYPES.values()


def _mutant(name: str, fault: str, subject: str, bug: str, also: tuple[str, ...] = (), **steps: Any) -> Mutant:
    return Mutant(f"mm-{name}", fault, "scaled_mm", subject, bug, lambda s: Kernel(**steps).backend(s, *also))


def _on(side: int, change: Callable[[np.ndarray], Any]) -> Callable[[np.ndarray, int], Any]:
    return lambda scales, which: np.broadcast_to(change(scales), scales.shape) if which == side else scales


def _in_steps(width: int, narrow: Callable[[np.ndarray], np.ndarray]) -> Callable[..., np.ndarray]:
    def sums(a: np.ndarray, b: np.ndarray, split_k: int) -> np.ndarray:
        acc = np.zeros((len(a), len(b)), F32)
        for start in range(0, a.shape[1], width):
            acc = narrow(acc + a[:, start : start + width] @ b[:, start : start + width].T).astype(F32)
        return acc

    return sums


def _parts_in_bfloat16(a: np.ndarray, b: np.ndarray, split_k: int) -> np.ndarray:
    return a @ b.T if split_k == 1 else _in_steps(-(-a.shape[1] // split_k), lambda x: x.astype(BF16))(a, b, 1)


def _tail_of(fill: float, tile: int) -> Callable[..., np.ndarray]:
    return lambda a, b, split_k: a @ b.T + np.full(-a.shape[1] % tile, fill, F32).sum()


def _next_row_as_tail(a: np.ndarray, b: np.ndarray, split_k: int) -> np.ndarray:
    a, b = (np.hstack([x, np.roll(x, -1, 0)[:, : -x.shape[1] % 32]]) for x in (a, b))
    return a @ b.T


def _padding_joins(packed: Packed, side: int) -> Quantized:
    """Zero elements under the padding's scales: harmless until one of those is NaN."""
    q = packed.unpack()
    rows, columns = q.scales.shape
    tail = unswizzle(packed.scales, (rows, -(-columns // 4) * 4))[:, columns:]
    nan = 0xFF if q.recipe.scheme.family == "mx" else 0x7F
    return replace(q, scales=np.where((tail == nan).any(axis=1, keepdims=True), np.uint8(nan), q.scales))


def _swizzle_ignored(packed: Packed, side: int) -> Quantized:
    q = packed.unpack()
    return replace(q, scales=packed.scales[: q.scales.size].reshape(q.scales.shape))


def _unswizzled_twice(scales: np.ndarray, side: int) -> np.ndarray:
    return unswizzle(np.pad(scales.ravel(), (0, swizzled_shape(scales.shape)[0] - scales.size)), scales.shape)


def _high_nibble_first(packed: Packed, side: int) -> Quantized:
    fp4 = packed.recipe.scheme.element.bits == 4
    return (replace(packed, data=packed.data >> 4 | packed.data << 4) if fp4 else packed).unpack()


def _as_if_contiguous(q: Quantized, side: int) -> np.ndarray:
    codes = np.lib.stride_tricks.as_strided(q.codes, strides=(q.shape[1], 1))
    return code_values(q.recipe.scheme.element)[codes]


def _flushed(q: Quantized, side: int) -> np.ndarray:
    values = code_values(q.recipe.scheme.element)[q.codes]
    return np.where(np.abs(values) < 2.0**q.recipe.scheme.element.min_exponent, 0, values)


def _except(place: Any, left: float) -> Callable[..., np.ndarray]:
    def store(out: np.ndarray, fast_accum: bool) -> np.ndarray:
        out[place] = left
        return out

    return store


def _truncated(y: np.ndarray, out_scale: Any, dtype: np.dtype) -> np.ndarray:
    return to_output(to_bits(y * out_scale, 7, -126, "toward-zero") if dtype == BF16 else y * out_scale, dtype)


def _claims(unit: str, function: Callable[..., Any], name: str) -> Callable[[str], Any]:
    recipes = [TENSOR, ROW, "fp8-e5m2-tensor"]
    return lambda subject: SimpleNamespace(RECIPES=recipes, MATRIX_UNITS=[unit], **{name: function})


def _never_promotes(a: Quantized, b: Quantized, *, fast_accum: bool = False, **options: Any) -> np.ndarray:
    return scaled_mm(a, b, fast_accum=True, **options)


def _wider_hopper(*operands: Any, unit: Any = None, **options: Any) -> np.ndarray:
    return dot(*operands, unit=replace(UNITS["hopper"], alignment_bits=14), **options)


# fmt: off
MUTANTS = [
    _mutant("no-alpha", "scale-dropped", TENSOR, "The tensor scales are never applied (torch-spyre#4305).",
           alpha=lambda a, b: np.float32(1)),
    _mutant("weight-global-dropped", "scale-dropped", "nvfp4", "b's global scale is never applied.",
           alpha=lambda a, b: a),
    _mutant("weight-scale-dropped", "scale-dropped", ROW, "b is widened unscaled (stable-diffusion.cpp#1898).",
           scales=_on(1, lambda s: 1)),
    _mutant("block-scales-dropped", "scale-dropped", "mxfp4", "a's block scales are never applied.",
           scales=_on(0, lambda s: 1)),
    _mutant("out-scale-dropped", "scale-dropped", TENSOR, "out_scale is lost for FP8 output (pytorch#190449).",
           output=lambda y, s, dtype: to_output(y if dtype.itemsize == 1 else y * s, dtype)),
    _mutant("divisor-multiplies", "scale-misapplied", "nvfp4:compressed-tensors",
           "A global scale that divides is used as a multiplier (modular#6600).", multiplier=lambda g, divides: g),
    _mutant("multiplier-divides", "scale-misapplied", "nvfp4", "The global scales are inverted (vllm#35733).",
           multiplier=lambda g, divides: 1 / g),
    _mutant("global-twice", "scale-misapplied", "nvfp4", "b's global scale is applied twice (ROCmFPX#87).",
           alpha=lambda a, b: a * b * b),
    _mutant("block-scales-inverted", "scale-misapplied", TILES, "b's block scales are taken for divisors.",
           scales=_on(1, lambda s: 1 / s)),
    _mutant("out-scale-divides", "scale-misapplied", ROW, "out_scale divides (pytorch#190449).",
           output=lambda y, s, dtype: to_output(y / s, dtype)),
    _mutant("larger-global", "scale-shared", "nvfp4", "The larger global scale serves both (TensorRT-LLM#14199).",
           alpha=lambda a, b: np.maximum(a, b) ** 2),
    _mutant("first-scale", "scale-shared", TENSOR, "a's scale serves both operands (vllm#54974).",
           alpha=lambda a, b: a * a),
    _mutant("largest-row-scale", "scale-shared", ROW, "b's largest scale serves all its rows (vllm#47515).",
           scales=_on(1, np.max)),
    _mutant("grid-transposed", "scale-index", TILES, "The grid of b's scales is read column-major (flashinfer#2147).",
           scales=_on(1, lambda s: s.T.reshape(s.shape))),
    _mutant("rows-permuted", "scale-index", ROW, "b's rows are permuted and its scales are not (vllm#34243).",
           scales=_on(1, lambda s: s[np.argsort(np.arange(len(s)) % 2, kind="stable")])),
    _mutant("first-tile-scales", "scale-index", BLOCKS, "Scales are picked by the place within a tile (cutlass#3394).",
           scales=_on(0, lambda s: s[np.arange(len(s)) % 128])),
    _mutant("swizzle-ignored", "scale-index", "nvfp4", "Swizzled scales are read as row-major.",
           unpack=_swizzle_ignored, layout="swizzled"),
    _mutant("unswizzled-twice", "scale-index", "nvfp4", "Row-major scales are read as swizzled.",
           scales=_unswizzled_twice),
    _mutant("scale-lags", "scale-index", "mxfp8-e4m3", "Each block gets the scale of the one before.",
           scales=_on(0, lambda s: np.roll(s, 1, axis=1))),
    _mutant("padding-scales", "padding", "nvfp4", "Padding of the swizzled scales reaches real rows (vllm#38148).",
           unpack=_padding_joins, layout="swizzled"),
    _mutant("padding-scales-mx", "padding", "mxfp8-e4m3", "K is taken from the padded scales (TransformerEngine#3070).",
           unpack=_padding_joins, layout="swizzled"),
    _mutant("tail-of-ones", "padding", "mxfp4", "K is padded to the tile with ones (iree#22104).",
           sums=_tail_of(1, 128)),
    _mutant("tail-uninitialised", "padding", "nvfp4", "The padding of K is never filled (sglang#9346).",
           sums=_tail_of(np.nan, 64)),
    _mutant("tail-unmasked", "padding", ROW, "The last step along K runs on into the next row.",
           sums=_next_row_as_tail),
    _mutant("tail-dropped", "ragged", BLOCKS, "A last step of K that is short is left out.",
           sums=lambda a, b, split_k: a[:, : a.shape[1] // 16 * 16] @ b[:, : a.shape[1] // 16 * 16].T),
    _mutant("bias-omitted", "epilogue", "nvfp4", "The bias is left out (TensorRT-LLM#3361).",
           epilogue=lambda acc, alpha, bias, dtype: acc * alpha),
    _mutant("bias-before-alpha", "epilogue", "nvfp4", "The bias is added before alpha.",
           epilogue=lambda acc, alpha, bias, dtype: (acc + bias) * alpha),
    _mutant("narrowed-before-alpha", "epilogue", TENSOR, "The sum is cast to float16 before alpha.",
           epilogue=lambda acc, alpha, bias, dtype: acc.astype(F16 if dtype == F16 else F32) * alpha + bias),
    _mutant("bias-after-cast", "epilogue", "nvfp4", "The bias is added to a product that is already bfloat16.",
           epilogue=lambda acc, alpha, bias, dtype: (acc * alpha).astype(BF16 if dtype == BF16 else F32) + bias),
    _mutant("bias-by-row", "epilogue", ROW, "The bias is indexed by the row.",
           epilogue=lambda acc, alpha, bias, dtype: acc * alpha + np.resize(bias, len(acc))[:, None]),
    _mutant("output-unclamped", "overflow", TENSOR, "FP8 output is not clamped (pytorch#160957).",
           output=lambda y, s, dtype: (y * s).astype(F32).astype(dtype)),
    _mutant("output-truncated", "rounding", "mxfp4", "The cast to bfloat16 truncates.", output=_truncated),
    _mutant("bfloat16-accumulator", "accumulator", "nvfp4", "The accumulator is bfloat16.",
           sums=_in_steps(16, lambda x: x.astype(BF16))),
    _mutant("float16-accumulator", "accumulator", TENSOR, "The accumulator is float16.",
           sums=_in_steps(32, lambda x: x.astype(F16))),
    _mutant("13-bit-accumulator", "accumulator", "mxfp8-e5m2", "The accumulator keeps 13 bits.",
           sums=_in_steps(32, lambda x: to_bits(x, 12, -149, "toward-zero"))),
    _mutant("parts-in-bfloat16", "accumulator", BLOCKS, "Split-K parts are added in bfloat16 (vllm#54996).",
           sums=_parts_in_bfloat16),
    Mutant("mm-14-bits-declared-24", "accumulator", "scaled_mm", TENSOR,
          "Hopper's 14-bit sums, where float32 is declared (DeepGEMM#37).",
          lambda s: SimpleNamespace(RECIPES=[s], ACCUMULATOR_BITS=24,
                                    scaled_mm=lambda a, b, **options: scaled_mm(a, b, unit="hopper", **options))),
    Mutant("mm-never-promotes", "accumulator", "scaled_mm", "hopper", "A model of Hopper ignores fast_accum=False.",
          _claims("hopper", _never_promotes, "scaled_mm")),
    Mutant("dot-one-more-bit", "accumulator", "dot", "hopper", "A model of Hopper aligns to one more bit.",
          _claims("hopper", _wider_hopper, "dot")),
    Mutant("dot-no-addend", "epilogue", "dot", "ada", "The addend is left out.",
          _claims("ada", lambda *operands, c=None, **options: dot(*operands, **options), "dot")),
    _mutant("zero-lattice", "unwritten", ROW, "A lattice of outputs stays zero (pytorch#188841).",
           store=_except(np.s_[1::2, 2::4], 0)),
    _mutant("zeros-in-one-mode", "unwritten", TENSOR, "With fast_accum nothing is written (flashinfer#5053).",
           store=lambda out, fast_accum: np.zeros_like(out) if fast_accum else out),
    _mutant("last-tile-unwritten", "unwritten", "nvfp4", "Rows past the last whole tile keep the buffer's NaN.",
           store=_except(np.s_[128:], np.nan)),
    _mutant("zeros-for-float16", "unwritten", "mxfp4", "float16 output is all zeros.",
           store=lambda out, fast_accum: np.zeros_like(out) if out.dtype == F16 else out),
    _mutant("high-nibble-first", "nibble-order", "mxfp4", "FP4 is unpacked high nibble first (sglang#23625).",
           also=("mxfp8-e4m3",), unpack=_high_nibble_first, layout="packed"),
    _mutant("strides-ignored", "stride", ROW, "A sliced operand is read as if contiguous.", elements=_as_if_contiguous),
    _mutant("e5m2-as-e4m3", "wrong-format", "fp8-e5m2-tensor", "E5M2 is read as E4M3 (TransformerEngine#3342).",
           elements=lambda q, side: code_values(E4M3FN)[q.codes]),
    _mutant("fnuz-as-fn", "wrong-format", "fp8-e4m3fnuz-row", "FNUZ is read as FN (vllm#45720).",
           elements=lambda q, side: code_values(E4M3FN)[q.codes]),
    _mutant("subnormals-flushed", "subnormal", TENSOR, "Subnormal elements are flushed.", elements=_flushed),
    _mutant("scale-mantissa-dropped", "unrounded-scale", BLOCKS, "Scales lose their mantissa (sglang#39193).",
           scales=lambda s, side: (bits_of(s) & 0xFF800000).view(F32)),
    _mutant("scales-in-bfloat16", "unrounded-scale", ROW, "Scales are narrowed to bfloat16 (vllm#49435).",
           scales=lambda s, side: s.astype(BF16)),
    _mutant("small-scales-vanish", "zero-collapse", "nvfp4", "Subnormal block scales become zero (vllm#34577).",
           scales=lambda s, side: np.where(s < 2.0**-6, 0, s)),
    _mutant("e8m0-by-shift", "e8m0-decode", "mxfp4", "Scale byte 0 decodes as zero (TransformerEngine#3262).",
           scales=lambda s, side: np.where(s < 2.0**-126, 0, s)),
]
# fmt: on


def _lawful(name: str, subject: str, function: Callable[..., Any], **declarations: Any) -> Mutant:
    def make(subject: str) -> Any:
        return SimpleNamespace(RECIPES=[subject], scaled_mm=function, **declarations)

    return Mutant(f"mm-{name}", "", "scaled_mm", subject, "", make)


def _dequantized_first(a: Quantized, b: Quantized, *, bias: Any = 0, out_dtype: Any = F32, out_scale: Any = 1) -> Any:
    products = dequantize(a)[:, ::-1] @ dequantize(b)[:, ::-1].T
    return to_output((products + np.asarray(bias, F32)) * out_scale, output_dtype(out_dtype))


_ON_UNITS = {"ada": ROW, "hopper": BLOCKS, "mma-sync": TENSOR, "blackwell": "mxfp4", "blackwell-fp4": "nvfp4"}
LAWFUL = [
    _lawful("scales-before-the-sum", "nvfp4:te", _dequantized_first),
    _lawful("swizzled-and-aligned", "nvfp4", Kernel().scaled_mm, LAYOUT="swizzled", MULTIPLE_OF=(16, 32)),
    _lawful("14-bit-floor", ROW, Kernel(sums=_in_steps(4, lambda x: to_bits(x, 13, -149, "down"))).scaled_mm),
    _lawful("cdna3", "fp8-e5m2fnuz-row", partial(scaled_mm, unit="cdna3"), ACCUMULATOR_BITS=24),
    *(_lawful(unit, subject, partial(scaled_mm, unit=unit)) for unit, subject in _ON_UNITS.items()),
]


def _on_gaussians(backend: Any, subject: str) -> tuple[np.ndarray, np.ndarray]:
    recipe = get_recipe(TENSOR if subject in UNITS else subject)
    a, b = (quantize(bell(f"usual/{side}", (256, 256)).astype(F32), recipe) for side in "ab")
    layout = getattr(backend, "LAYOUT", "unpacked")
    sent = (q if layout == "unpacked" else pack(q, swizzle=layout == "swizzled") for q in (a, b))
    return backend.scaled_mm(*sent, **{"unit": subject} if subject in UNITS else {}), scaled_mm(a, b)


def _dots_of_gaussians(backend: Any, subject: str) -> tuple[np.ndarray, np.ndarray]:
    a, b = (quantize(bell(f"usual/{side}", (256, 256)).astype(F32), TENSOR).codes for side in "ab")
    return backend.dot(a, b, "e4m3fn", "e4m3fn", unit=subject), dot(a, b, "e4m3fn", "e4m3fn")


USUAL = {"scaled_mm": _on_gaussians, "dot": _dots_of_gaussians}
