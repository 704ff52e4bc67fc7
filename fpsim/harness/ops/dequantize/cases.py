"""The cases of a dequantizer."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from fpsim.blocks import whole_blocks
from fpsim.codec import encode
from fpsim.golden.cases.dequantize import handmade, scheme_cases
from fpsim.golden.cases.quantize import SEEDED_SHAPES
from fpsim.golden.cases.sizes import sized_codes, tensor_shapes
from fpsim.golden.drawn import quantized_tensor, seeded_picks
from fpsim.golden.store import shipped
from fpsim.harness.core.calls import BULK, LARGE, Call
from fpsim.harness.ops.check import Check
from fpsim.harness.ops.quantize.cases import user_inputs
from fpsim.harness.sources.arguments import View
from fpsim.harness.sources.declarations import scale_layout_of
from fpsim.harness.sources.fitting import POISONS
from fpsim.quantizer import quantize
from fpsim.records import Quantized, Recipe, Scheme
from fpsim.records.layouts import ROW_MAJOR, SWIZZLED


def cases(check: Check, recipe: Recipe) -> Iterator[Call]:
    for case in shipped().cases_or("dequantize", recipe.scheme, scheme_cases):
        q = Quantized(case.inputs["codes"], case.inputs["scales"], case.inputs.get("global_scale"), recipe)
        answers = {v.options["dtype"]: v.outputs for v in case.variants if v.options["recipe"] == recipe.name}
        for dtype in dict.fromkeys(variant.options["dtype"] for variant in case.variants):
            yield check.case(case.name, {"q": q, "dtype": dtype}, case.catches, expected=answers.get(dtype, {}))
    for name, trial in check.trials():
        q = replace(trial["q"], recipe=recipe)
        yield check.case(name, {"q": q}, "ragged" if whole_blocks(recipe.scheme, q.shape) != q.shape else None)
    every_case = check.takes_every_case()
    for name, q in _seeded(recipe.scheme).items() if every_case else ():
        inputs = {"q": replace(q, recipe=recipe), "dtype": "bfloat16" if name == "stacked" else "float32"}
        yield check.case(f"seeded-{name}", inputs, "ragged" if name == "uneven" else None)
    for name, x in user_inputs(check, matrices=True):
        yield check.case(name, {"q": quantize(x, recipe)}, BULK)
    if every_case:
        yield from _stored_otherwise(check, recipe)
        yield from _past_float16(check, recipe)
        yield from _beside_whole_blocks(check, recipe)
    yield from _sized(check, recipe)
    if every_case and check.wants(check.case("law-search", {}).case):
        for pick in seeded_picks(recipe.scheme.name, -(-check.example_count // 2)):
            yield check.case("law-search", {"q": quantized_tensor(pick, recipe)}, "random")


@lru_cache(maxsize=8)
def _seeded(scheme: Scheme) -> dict[str, Quantized]:
    shapes = {name: shape for name, shape in SEEDED_SHAPES.items() if len(shape) > scheme.tiled}
    return {name: handmade(f"{scheme}/seeded-{name}", scheme, shape) for name, shape in shapes.items()}


def _sized(check: Check, recipe: Recipe) -> Iterator[Call]:
    shapes = tensor_shapes(recipe.scheme)
    for name, shape in check.large_shapes(shapes):
        q, narrow = sized_codes(recipe, shape), ("bfloat16", "float16")[shapes.index(shape) % 2]
        yield check.case(name, {"q": q}, LARGE)
        if "BARE" not in check.declared.constants:
            yield check.case(f"{name}-{narrow}", {"q": q, "dtype": narrow}, LARGE)


def _beside_whole_blocks(check: Check, recipe: Recipe) -> Iterator[Call]:
    if width := recipe.scheme.block[1]:
        for name, columns in {"over": 2 * width + 1, "under": 2 * width - 1}.items():
            q = handmade(f"{recipe.scheme}/{name}", recipe.scheme, (recipe.scheme.block[0] or 2, columns))
            yield check.case(f"one-{name}", {"q": replace(q, recipe=recipe)}, "ragged")


def _past_float16(check: Check, recipe: Recipe) -> Iterator[Call]:
    """Products outside float16's normal range, under scales that it holds exactly."""
    scheme = recipe.scheme
    q = handmade(f"{scheme}/float16", scheme, (scheme.block[0] or 2, 2 * (scheme.block[1] or 32)))
    for name, (in_block, in_tensor) in {"small": (-6, -12), "large": (8, 7)}.items():
        scale = np.float32(2.0 ** (in_block if scheme.family == "nvfp4" else in_block + in_tensor))
        scales = np.full_like(q.scales, encode(scale, scheme.scale_format) if scheme.scale_format else scale)
        g = 2.0 ** (-in_tensor if recipe.global_divides else in_tensor)
        moved = Quantized(q.codes, scales, None if q.global_scale is None else np.full_like(q.global_scale, g), recipe)
        yield check.case(f"float16-{name}", {"q": moved, "dtype": "float16"})


def _stored_otherwise(check: Check, recipe: Recipe) -> Iterator[Call]:
    """Strides, the layout and whatever is in its padding must not change the values; nor must earlier calls."""
    scheme, declared = recipe.scheme, check.declared
    shape = ((scheme.block[0] or 1) + 2, 5 * (scheme.block[1] or 32))
    q = replace(handmade(f"{scheme}/storage", scheme, shape), recipe=recipe)
    twin = check.case("twin", {"q": q})
    yield check.case("repeat", {"q": replace(q, codes=np.flip(q.codes), scales=np.flip(q.scales))}, twin=twin)
    yield check.case("repeat", {"q": q}, "state", twin=twin)
    for kind in View.KINDS[:3]:
        yield check.case(f"view-{kind}", {"q": q, "view": kind}, "stride", twin=twin)
    offers_swizzle = declared.layout == "packed" and declared.takes("quantize", "swizzle")
    if (layout := scale_layout_of(SWIZZLED.name if offers_swizzle else declared.layout, scheme)) != ROW_MAJOR:
        yield check.case(layout.name, {"q": q, "layout": layout.name}, "layout", twin=twin)
        for byte in POISONS:
            yield check.case(
                f"padding-{byte:02x}", {"q": q, "layout": layout.name, "padding": byte}, "padding", twin=twin
            )
