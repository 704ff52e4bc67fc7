"""The cases of a quantizer: golden ones, larger seeded ones, related pairs, random ones and the user's own."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np

from fpsim.blocks import whole_blocks
from fpsim.golden import drawn
from fpsim.golden.cases.quantize import SEEDED_SHAPES, STATIC, binding_laws, scheme_cases, static_cases
from fpsim.golden.cases.sizes import sized_input, tensor_shapes
from fpsim.golden.model import Case
from fpsim.golden.store import shipped
from fpsim.golden.tensors import F32, arrange, block_width, exact_ties, lengthwise, oriented, varied
from fpsim.harness.core.calls import BULK, LARGE, Call, tags
from fpsim.harness.ops.check import Check
from fpsim.harness.ops.quantize import relations
from fpsim.harness.ops.quantize.call import PIECE_ELEMENTS
from fpsim.harness.ops.quantize.laws import BINDS
from fpsim.harness.ops.quantize.observations import observed_cases
from fpsim.harness.ops.quantize.source import natural_block_scales, natural_scale
from fpsim.harness.sources.arguments import View
from fpsim.harness.sources.bare.quantizer import TRIAL_SCALE
from fpsim.harness.sources.declarations import Declarations, scale_layout_of, subject_name
from fpsim.records import Quantized, Recipe, Scheme, get_recipe
from fpsim.records.arguments import WIDE_DTYPES
from fpsim.records.layouts import ROW_MAJOR, SWIZZLED

# Each law that takes a second call, with the choices that it is tried under; the first are for the fixed cases.
_RELATED: dict[str, list[Any]] = {
    "power-of-two": [5, -9, -1, 1, 3, 12],
    "sign": [None],
    "independence": [None],
    "nan-kept": [-1, *range(2048)],
    "strides": list(View.KINDS),
    "purity": [None],
}
HUGE_ROWS, HUGE_PIECE = 1 << 19, (128, 4096)


def training_recipes(declared: Declarations) -> list[str]:
    """TRAINING_RECIPES, or else the first recipe declared of each scheme."""
    first = {name.partition(":")[0]: name for name in reversed(declared.recipes)}
    return list(map(subject_name, declared.names("TRAINING_RECIPES"))) or [
        n for n in declared.recipes if n in first.values()
    ]


def cases(check: Check, recipe: Recipe) -> Iterator[Call]:
    # A caller's global scale is no part of fake_quantize's signature, so nothing is missed where it is not taken.
    gives_scales = check.operation.name == "quantize" or check.declared.takes(check.operation.name, "global_scale")
    for case in _all_cases(check, recipe):
        if case.inputs.get("global_scale") is None:
            yield case
        elif gives_scales:
            yield _given(case)


def _given(case: Call) -> Call:
    case.tags |= {"given"}
    if case.twin:
        _given(case.twin)
    return case


def _all_cases(check: Check, recipe: Recipe) -> Iterator[Call]:
    scheme, declared, every_case = recipe.scheme, check.declared, check.takes_every_case()
    for name, inputs in check.trials():
        ragged = "ragged" if whole_blocks(scheme, inputs["x"].shape) != inputs["x"].shape else None
        yield check.case(name, inputs, ragged, "static" if "scales" in inputs else None)
        if name == "first-call" and scheme.two_level and inputs["global_scale"] is None:
            yield check.case("first-call-given", inputs | {"global_scale": TRIAL_SCALE})
    for case in shipped().cases_or("quantize", scheme, scheme_cases):
        yield golden_case(check.case(case.name, {}), case, recipe.global_divides)
    if declared.takes(check.operation.name, "scales"):
        yield from _static(check, recipe, every_case)
    for name, x in _seeded(scheme, declared.wide_dtypes or ("float32",)).items() if every_case else ():
        ragged = "ragged" if name == "uneven" else None
        yield check.case(f"seeded-{name}", {"x": x}, ragged)
        if declared.takes(check.operation.name, "swizzle") and SWIZZLED.holds(scheme):
            yield check.case(f"seeded-{name}-swizzled", {"x": x, "swizzle": True}, ragged, "swizzle")
    for name, x in user_inputs(check, matrices=scheme.tiled or declared.ndim == 2 or declared.multiple_of[0] > 1):
        yield check.case(name, {"x": x}, BULK)
    if declared.wide_dtypes:
        yield from _ties(check, recipe)
        if every_case:
            yield from _fixed_pairs(check, recipe)
            yield from _random(check, recipe)
        # A total backend's edge cases are already compared bit for bit, so only a report has a use for its range.
        if check.settings.report or check.settings.cases or not declared.total:
            yield from observed_cases(check, scheme)
        yield from _sized(check, recipe)
    if check.settings.huge and check.operation.name == "quantize":
        yield from _huge(check, recipe)


def tags_of(case: Case) -> frozenset[str]:
    return tags(case.catches, case.domain, *case.tags, *(BINDS + law for law in binding_laws(case)))


def golden_case(named: Call, case: Case, divides: bool) -> Call:
    """With the answers of the dialects whose global scale has this convention."""
    alike = [v for v in case.variants if get_recipe(v.options["recipe"]).global_divides == divides]
    options = (alike or case.variants)[0].options
    given = options.get("global_scale")
    if given is not None and not alike:
        given = np.asarray(1 / given)
    answers = {
        (recipe := v.options["recipe"]): Quantized(
            v.outputs["codes"], v.outputs["scales"], v.outputs.get("global_scale"), recipe
        )
        for v in alike
    }
    inputs = {"x": case.inputs["x"], "global_scale": given, "scales": options.get("scales")}
    return replace(named, inputs=inputs, tags=named.tags | tags_of(case), expected=answers)


def _static(check: Check, recipe: Recipe, every_case: bool) -> Iterator[Call]:
    """A caller's block scales. On the larger tensors they are other data's, some too large and some too small."""
    scheme, dtypes = recipe.scheme, check.declared.wide_dtypes or ("float32",)
    for case in shipped().cases_or(STATIC, scheme, static_cases if every_case else lambda _: ()):
        yield golden_case(check.case(case.name, {}, "static"), case, recipe.global_divides)
    for name, x in _seeded(scheme, dtypes).items() if every_case else ():
        calibrated = varied(f"calibrated/{name}", scheme, x.shape, F32)
        given = natural_scale(calibrated, recipe) if scheme.two_level else None
        inputs = {"x": x, "global_scale": given, "scales": natural_block_scales(calibrated, recipe, given)}
        yield check.case(f"static-seeded-{name}", inputs, "static", "ragged" if name == "uneven" else None)
    if scheme.family == "fp8" and "float16" in dtypes:
        # The reciprocal of its scale overflows float16, which turns its zeros into NaN.
        x = np.resize([2.0**-10, 0, -(2.0**-11), 2.0**-12], (scheme.block[0] or 4, block_width(scheme))).astype(
            np.float16
        )
        yield check.case("static-small.f16", {"x": x, "scales": natural_block_scales(x, recipe, None)}, "static")


@lru_cache(maxsize=8)
def _seeded(scheme: Scheme, dtypes: tuple[str, ...]) -> dict[str, np.ndarray]:
    """The backend's dtypes take turns."""
    return {
        name: varied(f"{scheme}/{name}", scheme, shape, WIDE_DTYPES[dtypes[turn % len(dtypes)]])
        for turn, (name, shape) in enumerate(SEEDED_SHAPES.items())
        if len(shape) > scheme.tiled
    }


def _sized(check: Check, recipe: Recipe) -> Iterator[Call]:
    """Dtypes and options take turns, by the shape's place in the whole list, so that a replay gets the same."""
    scheme, dtypes, shapes = recipe.scheme, check.declared.wide_dtypes, tensor_shapes(recipe.scheme)
    swizzles = check.declared.takes(check.operation.name, "swizzle") and SWIZZLED.holds(scheme)
    for name, shape in check.large_shapes(shapes):
        turn = shapes.index(shape)
        x = sized_input(scheme, shape, WIDE_DTYPES[dtypes[turn % len(dtypes)]])
        yield check.case(name, {"x": x}, LARGE)
        if swizzles and turn % 2:
            yield check.case(f"{name}-swizzled", {"x": x, "swizzle": True}, LARGE, "swizzle")
        elif scheme.two_level and x.size <= PIECE_ELEMENTS:
            yield check.case(f"{name}-given", {"x": x, "global_scale": natural_scale(x * 2, recipe)}, LARGE)


def user_inputs(check: Check, *, matrices: bool) -> Iterator[tuple[str, np.ndarray]]:
    for name, x in check.user_tensors():
        x = x.astype(F32) if x.dtype == np.float64 else x
        yield name, x.reshape(-1, x.shape[-1]) if matrices and x.ndim != 2 else x


def _ties(check: Check, recipe: Recipe) -> Iterator[Call]:
    scheme = recipe.scheme
    planted = exact_ties(flat := lengthwise(scheme), F32)
    if scheme.two_level:  # a block that makes the automatic global scale 1
        planted = np.concatenate([planted, np.full_like(planted[:, :1], recipe.span)], axis=1)
    under, at, over = (oriented(scheme, arrange(flat, blocks)) for blocks in planted)
    for given in (None, np.array(2, F32)) if scheme.two_level else (None,):
        for side, x in (("under", under), ("over", over), ("at", at)):
            yield check.case("law-ties", {"x": x, "global_scale": given}, f"{side}-ties")


def _related(check: Check, name: str, twin: Call, recipe: Recipe, law: str, choice: Any) -> Iterator[Call]:
    x, given = twin.inputs["x"], twin.inputs.get("global_scale")

    def case(tag: str | None, **inputs: Any) -> Call:
        return check.case(name, twin.inputs | inputs, tag, *twin.tags, twin=twin)

    match law:
        case "power-of-two":
            yield (
                case(law, **inputs)
                if (inputs := relations.times_power_of_two(x, given, recipe, choice))
                else case(None)
            )
        case "sign":
            yield case(law, x=-x)
        case "independence":
            yield case(law, x=relations.with_other_neighbours(x, recipe.scheme))
        case "nan-kept":
            yield case("edge", x=relations.with_nan(x, choice))
        case "strides":
            yield case("stride", view=choice)
        case "purity":
            yield case(None, x=(np.flip(x).astype(F32) * 0.75).astype(x.dtype))
            yield case("state")


def _fixed_pairs(check: Check, recipe: Recipe) -> Iterator[Call]:
    scheme, dtype = recipe.scheme, check.declared.plainest_dtype
    height, label = scheme.block[0] or 1, f"{scheme}/relations"
    twin = check.case("twin", {"x": varied(label, scheme, (height + 3, 3 * block_width(scheme)), dtype)})
    for law, choices in _RELATED.items():
        for choice in choices if law == "strides" else choices[:1]:
            yield from _related(check, f"law-{law}", twin, recipe, law, choice)
    # A vectorized maximum, which drops NaN, is only used on larger tensors.
    large = varied(label, scheme, (max(height, 16), 256), dtype)
    for given in (None, natural_scale(large, recipe)) if scheme.two_level else (None,):
        yield check.case("law-nan-kept-large", {"x": relations.with_nan(large, 1), "global_scale": given}, "edge")


def _random(check: Check, recipe: Recipe) -> Iterator[Call]:
    """Each example faces the laws of one call, and one of the laws that relate calls."""
    if not check.wants(check.case("law-search", {}).case):
        return
    for pick in drawn.seeded_picks(recipe.scheme.name, check.example_count):
        x, given = drawn.tensor(pick, recipe.scheme, check.declared.wide_dtypes), None
        if recipe.scheme.two_level and pick((False, True)):
            given = drawn.global_scale(pick, x, divides=recipe.global_divides)
        law = pick(list(_RELATED))
        twin = check.case("twin", {"x": x, "global_scale": given}, "random")
        yield from _related(check, "law-search", twin, recipe, law, pick(_RELATED[law]))


def _huge(check: Check, recipe: Recipe) -> Iterator[Call]:
    """The last rows of a tensor of over 2^31 elements must be what they are alone."""
    scheme, dtypes = recipe.scheme, check.declared.wide_dtypes
    if scheme.block[0] != 1 or scale_layout_of(check.declared.layout, scheme) != ROW_MAJOR or not dtypes:
        check.result.decline("--huge, which needs row-major scales that belong to one row")
        return
    dtype = WIDE_DTYPES["bfloat16" if "bfloat16" in dtypes else dtypes[0]]
    body, tail = (varied(part, scheme, HUGE_PIECE, dtype) for part in ("body", "tail"))
    alone = check.case("twin", {"x": tail, "global_scale": natural_scale(tail, recipe) if scheme.two_level else None})
    yield check.case("huge-offsets", alone.inputs | {"rows_above": (body, HUGE_ROWS)}, "index-overflow", twin=alone)
