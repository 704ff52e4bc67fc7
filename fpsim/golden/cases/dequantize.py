"""Cases for dequantize. Codes and scales are made directly, since a round trip hides faults that come in pairs."""

from collections.abc import Iterator
from itertools import product

import numpy as np

from fpsim.codec import code_values
from fpsim.golden.cases.quantize import fields, for_each_row
from fpsim.golden.model import Case, Variant, canonical_nan
from fpsim.golden.tensors import arrange, block_width, lengthwise, oriented
from fpsim.golden.values import random_words, uniform
from fpsim.quantizer import dequantize
from fpsim.records import MORE_SCHEMES, SCHEMES, Quantized, Recipe, Scheme
from fpsim.records.arguments import WIDE_DTYPES

# Far from 1 and with no simple relation to each other, so that a ratio names the one that was misused.
GLOBAL_SCALES = np.array([0.37, 0.0113, 2.9], np.float32)


def handmade(label: str, scheme: Scheme, shape: tuple[int, ...]) -> Quantized:
    """Finite non-zero codes, under scales that differ from block to block."""
    element, per_block = scheme.element, scheme.scales_shape(shape)
    words = random_words(label, shape, "uint16")
    codes = ((words >> 1) % element.max_code + 1 | (words & 1) * element.sign_mask).astype(np.uint8)
    pick = random_words(label + "/scales", per_block)
    if scheme.scale_format is None:
        scales = np.ldexp(1 + uniform(label, per_block), -1 - (pick % 6).astype(int)).astype(np.float32)
    else:
        first, count = (0x21, 60) if scheme.family == "nvfp4" else (112, 15)
        scales = (first + pick % count).astype(np.uint8)
    g = np.resize(GLOBAL_SCALES, shape[:-1] if scheme.global_per_row else ()) if scheme.two_level else None
    return Quantized(codes, np.asarray(scales), g, scheme)


def _case(name: str, catches: str, why: str, q: Quantized, dtypes: tuple[str, ...] = ("float32",)) -> Case:
    scheme, variants = q.recipe.scheme, []
    for dialect, dtype in product(scheme.dialects, dtypes):
        recipe = Recipe(scheme, dialect)
        values = dequantize(Quantized(q.codes, q.scales, q.global_scale, recipe), dtype)
        variants.append(Variant({"recipe": recipe.name, "dtype": dtype}, {"values": canonical_nan(values)}))
    return Case(f"dequantize/{scheme}/{name}", catches, why, fields(q), tuple(variants))


def _with(scheme: Scheme, name: str, blocks: np.ndarray, scales: np.ndarray | None = None) -> Quantized:
    codes = oriented(scheme, arrange(lengthwise(scheme), blocks.astype(np.uint8)))
    made = handmade(f"{scheme}/{name}", scheme, codes.shape)
    chosen = made.scales if scales is None else np.resize(scales, made.scales.shape).astype(made.scales.dtype)
    return Quantized(codes, chosen, made.global_scale, scheme)


def scheme_cases(scheme: Scheme) -> Iterator[Case]:
    element, width = scheme.element, block_width(lengthwise(scheme))
    every = np.resize(
        np.arange(1 << element.bits), (max(4, -(-(1 << element.bits) // width)) if width < 128 else 2, width)
    )
    why = "Every element code, to each output type: subnormals, NaN, and the rounding of the product."
    yield _case("every-code", "wrong-format", why, _with(scheme, "every-code", every), tuple(WIDE_DTYPES))

    why = "A different scale in each block, and a short last block."
    shape = (scheme.block[0] + 1, 3) if scheme.tiled and scheme.block[0] else (2, width + 3)
    yield _case("ragged", "ragged", why, handmade(f"{scheme}/ragged", scheme, shape))

    one = int(np.flatnonzero(code_values(element) == 1)[0])
    pattern = np.resize([element.max_code, one | element.sign_mask, 0, one + 1], width)
    if scheme.scale_format is None:
        why = "A NaN scale marks a block that held a non-finite value."
        yield _case("nan-scale", "special-value", why, _with(scheme, "nan", pattern[None], np.array([np.nan])))
    else:
        mx = scheme.family == "mx"
        ends = [0, 1, 2, 63, 126, 127, 128, 129, 134, 200, 238, 255] if mx else [*range(10), 55, 56, 119, 120, 126, 127]
        why = "Scale bytes at the ends of their range: zero, subnormal, with the top bit set, and NaN."
        q = _with(scheme, "scale-ends", np.tile(pattern, (len(ends), 1)), np.array(ends))
        yield _case("scale-ends", "e8m0-decode" if mx else "zero-collapse", why, q)

    if scheme.two_level:
        q = handmade(f"{scheme}/experts", scheme, (3, 2, 2 * width))
        why = "Each expert has its own global scale."
        yield _case(
            "experts",
            "scale-shared",
            why,
            Quantized(q.codes, q.scales, for_each_row(GLOBAL_SCALES, scheme, q.shape), scheme),
        )
        why = "A global scale far from 1 vanishes if it is folded into a narrow type."
        for name, g in (("small-global", 2.3e-12), ("large-global", 7.1e11)):
            given = for_each_row(np.array(g, np.float32), scheme, q.shape[1:])
            yield _case(name, "zero-collapse", why, Quantized(q.codes[0], q.scales[0], given, scheme))


def cases() -> Iterator[Case]:
    for scheme in (SCHEMES | MORE_SCHEMES).values():
        yield from scheme_cases(scheme)
