"""Cases for scaled_mm and dot. Any unit passes those of a scheme or a format; a unit's own cases need its bits."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fpsim.codec import code_values, encode
from fpsim.golden.cases.products import bias_for, gaussian, planted, stored_operands
from fpsim.golden.model import Case, Variant, bits_of
from fpsim.golden.problems import Problem
from fpsim.golden.values import bell, random_words
from fpsim.matmul import dot
from fpsim.records import SCHEMES, UNITS, Format, Quantized, Recipe, Unit, get_recipe
from fpsim.records.operands import output_dtype
from fpsim.records.units import unit_argument

DOT_FORMATS = tuple(dict.fromkeys(scheme.element for scheme in SCHEMES.values()))
DIVIDING = "dividing-"
_FP8_PAIRS = [("fp8-e4m3fn-tensor", "fp8-e5m2-tensor"), ("fp8-e4m3fn-row", "fp8-e4m3fn-row")]
UNIT_PAIRS = {
    "ada": _FP8_PAIRS,
    "hopper": [*_FP8_PAIRS, ("fp8-e4m3fn-1x128", "fp8-e4m3fn-128x128")],
    "mma-sync": _FP8_PAIRS,
    "blackwell": [_FP8_PAIRS[0], ("mxfp8-e4m3", "mxfp8-e4m3"), ("mxfp4", "mxfp6-e3m2")],
    "blackwell-fp4": [("nvfp4", "nvfp4"), ("mxfp4", "mxfp4")],
    "cdna3": [("fp8-e4m3fnuz-tensor", "fp8-e5m2fnuz-tensor"), ("fp8-e5m2fnuz-row", "fp8-e5m2fnuz-row")],
}


def _stored(out: np.ndarray) -> np.ndarray:
    return bits_of(out) if out.itemsize == 1 else out


def _variant(problem: Problem) -> Variant:
    outputs = {"out": _stored(problem.expected)}
    if not problem.exact:
        outputs |= dict(zip(("low", "high"), map(_stored, problem.interval()), strict=True))
    return Variant(problem.options, outputs)


def _product_cases(subject: object, problems: Iterable[Problem]) -> Iterator[Case]:
    by_name = defaultdict(list)
    for problem in problems:
        by_name[problem.name].append(problem)
    for name, variants in by_name.items():
        first = variants[0]
        inputs = {"summable": first.summable} | stored_operands(first.a, first.b)
        yield Case(f"scaled_mm/{subject}/{name}", first.catches, first.why, inputs, tuple(map(_variant, variants)))


def stored_problems(case: Case) -> Iterator[Problem]:
    """The problems of a scaled_mm case, which expect what the file says."""
    fields = ("codes", "scales", "global_scale", "recipe")
    a, b = (Quantized(*(case.inputs.get(f"{side}_{field}") for field in fields)) for side in "ab")  # type: ignore[arg-type]
    for variant in case.variants:
        name = case.id.split("/", 2)[2]
        recorded = variant.outputs["out"].view(output_dtype(variant.options.get("out_dtype", "float32")))
        yield Problem(name, case.catches, case.why, a, b, case.inputs["summable"], variant.options, recorded)


def unit_problems(unit: Unit, pair: tuple[Recipe, Recipe]) -> Iterator[Problem]:
    name = f"{pair[0].scheme}.{pair[1].scheme}"
    why = "Sums that round, so that the group size, the bits kept, the cut of K and the epilogue's order all show."
    problem = replace(gaussian(pair, name, (3, 3, 400)), why=why).but(unit=unit_argument(unit))
    yield problem
    yield problem.but(fast_accum=True)
    yield problem.but(split_k=3)
    yield problem.but(bias=bias_for(problem), out_dtype="bfloat16")


def _dot_case(name: str, catches: str, why: str, inputs: dict[str, Any], choices: Iterable[dict[str, Any]]) -> Case:
    variants = tuple(Variant(options, {"out": dot(**inputs, **options)}) for options in choices)
    return Case(f"dot/{name}", catches, why, inputs, variants)


def _summable_dot(fmt: Format) -> Case:
    sizes = np.array([1, 2, 3, 4, 4, 3, -1])
    a, b = (encode(sizes[random_words(f"dot/{fmt}/{side}", (4, 96)) % 7] / 1, fmt) for side in "ab")
    a[0], b[0], a[0, 1], b[0, 1] = encode(np.array([4.0, 4.0, 0.5, 0.5]), fmt)  # 1520.25 takes 13 bits
    inputs = {"a": a, "b": b, "a_format": fmt.name, "b_format": fmt.name}
    why = "Sums that are exact in any order and in 14 bits."
    return _dot_case(
        f"{fmt}/summable", "accumulator", why, inputs, [{}, {"c": np.array([2049, -1001, 77, 3], np.float32)}]
    )


def _unit_dots(unit: Unit) -> Iterator[Case]:
    kinds: list[tuple[Format | None, int]] = [(None, 0), *unit.block_scales]
    for scale_format, block in kinds:
        formats = unit.formats[-1 if block else 0], unit.formats[:2][-1]
        name, shape = f"{unit}/{f'{scale_format}-per-{block}' if block else 'unscaled'}", (16, 2 * unit.group + 16)
        inputs: dict[str, Any] = {"a_format": formats[0].name, "b_format": formats[1].name}
        for side, fmt in zip("ab", formats, strict=True):
            label = f"dot/{name}/{side}"
            inputs[side] = encode(bell(label, shape) * np.ldexp(1.5, np.arange(16) % 4 - 2)[:, None], fmt)
            inputs[side][-5:] = random_words(label + "/any", (5, shape[1]), "uint8") >> (8 - fmt.bits)
            inputs[side][-5:-1][~np.isfinite(code_values(fmt)[inputs[side][-5:-1]])] = 1
            if scale_format is not None:
                first, count = (112, 24) if scale_format.mantissa_bits == 0 else (1, 126)
                inputs[f"{side}_scales"] = (
                    first + random_words(label + "/s", (16, -(-shape[1] // block)), "uint8") % count
                )
                inputs["scale_format"] = scale_format.name
        c = np.ldexp(bell(f"dot/{name}/c", (16,)), np.resize([0, -9, 7, 3, -30], 16))
        choices = [{"unit": unit.name}, {"unit": unit.name, "c": c.astype(np.float32)}]
        if unit.min_exponent_float16 is not None and not block:
            choices.append({"unit": unit.name, "c": c.astype(np.float16), "accumulator": "float16"})
        why = "Near and far exponents, subnormals and an addend: every cut in the adder shows."
        yield _dot_case(name, "accumulator", why, inputs, choices)


def cases() -> Iterator[Case]:
    for scheme in SCHEMES.values():
        recipe = get_recipe(scheme)
        yield from _product_cases(scheme, planted((recipe, recipe)))
    divides = get_recipe("nvfp4:te")
    yield from _product_cases("nvfp4", (replace(p, name=DIVIDING + p.name) for p in planted((divides, divides))))
    yield from map(_summable_dot, DOT_FORMATS)
    for name, unit in UNITS.items():
        for left, right in UNIT_PAIRS[name]:
            yield from _product_cases(name, unit_problems(unit, (get_recipe(left), get_recipe(right))))
        yield from _unit_dots(unit)
