"""The cases of scaled_mm and dot."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from fpsim.golden.cases import products as planted
from fpsim.golden.cases.matmul import DIVIDING, DOT_FORMATS, stored_problems, unit_problems
from fpsim.golden.cases.products import Pair
from fpsim.golden.cases.sizes import SINGLE_PRODUCT_SHAPES, product_shapes, single_products, sized_product, with_options
from fpsim.golden.problems import LEAST_BITS, Problem
from fpsim.golden.rows.dots.op import instructions
from fpsim.golden.rows.stream import Stream
from fpsim.golden.store import shipped
from fpsim.harness.core.calls import LARGE, Call
from fpsim.harness.ops.check import Check
from fpsim.harness.ops.matmul.source import declared_bits, multiples, narrow_output, plainest_mixed
from fpsim.harness.ops.quantize.source import reading_of
from fpsim.harness.sources.declarations import Declarations, scale_layout_of
from fpsim.harness.sources.fitting import POISONS
from fpsim.records import UNITS, Recipe, Unit, get_recipe, get_unit
from fpsim.records.layouts import ROW_MAJOR

EPILOGUE_OPTIONS = ("bias", "out_dtype", "out_scale")
WITHOUT_CASES = "products under a global scale for each row, or with blocks of under 16 along K"


def _units(declared: Declarations) -> dict[str, Unit]:
    """The units whose exact bits a backend promises, by name."""
    listed = declared.constants.get("MATRIX_UNITS") or ()
    units: dict[str, Unit] = {}
    for entry in [listed] if isinstance(listed, str | Unit) else listed:
        try:
            unit = get_unit(entry)
        except ValueError as error:
            raise ValueError(str(error).replace("unknown unit", "unknown unit in MATRIX_UNITS", 1)) from error
        if unit is None:
            raise ValueError("MATRIX_UNITS lists hardware, and exact is none")
        if units.setdefault(unit.name, unit) != unit:
            raise ValueError(f"MATRIX_UNITS has two different units called {unit}")
    return units


def product_recipes(declared: Declarations) -> list[str]:
    """One declared recipe for each scheme and each convention of its global scale."""
    first: dict[tuple[str, bool], str] = {}
    for name in declared.recipes:
        recipe = get_recipe(name)
        first.setdefault((recipe.scheme.name, recipe.global_divides), name)
    return list(first.values())


def product_subjects(declared: Declarations) -> list[str]:
    declared_bits(declared)  # a bad value stops the backend from loading
    if operands := declared.names("OPERANDS"):
        return operands[-1:]
    return [*product_recipes(declared), *_units(declared)]


def dot_subjects(declared: Declarations) -> list[str]:
    return [*(fmt.name for fmt in declared.formats if fmt in DOT_FORMATS), *_units(declared)]


def dots(check: Check) -> Iterator[Call]:
    unit = _units(check.declared).get(check.subject)
    if unit is None or unit in UNITS.values():
        for case in shipped().cases("dot", check.subject):
            for variant in case.variants:
                suffix = "".join(f".{name}" for name in variant.options if name != "unit")
                yield check.golden(case, variant.options, variant.outputs, suffix)
    # A device is given its own rows, by ops/rows.py.
    for op in instructions(unit) if unit and not check.declared.row_ops else ():
        scales = f".{op.scale_format}-per-{op.block}" if op.scale_format else ""
        for piece in Stream(op).pieces():
            name = f"{op.a_format}.{op.b_format}{scales}.{op.dtype}/{piece.name}"
            call = check.case(name, op.arguments(piece.inputs), piece.catches)
            if check.wants(call.case):
                yield replace(call, expected={"out": op.answer(piece.inputs)["out"].ravel()})


def products(check: Check) -> Iterator[Call]:
    if unit := _units(check.declared).get(check.subject):
        yield from _on_unit(check) if unit in UNITS.values() else _on_own_unit(check, unit)
        return
    recipe = reading_of(check.backend, check.subject)[0]
    if not has_cases(recipe):
        check.result.decline(WITHOUT_CASES)
        return
    left = reading_of(check.backend, (check.declared.names("OPERANDS") or [check.subject])[0])[0]
    for name, trial in check.trials():
        yield _case(check, name, _under(Problem(name, "", "", trial["a"], trial["b"]), left, recipe))
    if left != recipe:
        yield from _every_kind(check, (left, recipe), planted.planted((left, recipe)), "")
        return
    yield from _every_kind(check, (recipe, recipe), _golden(recipe), "")
    yield from _mixed(check, recipe)
    # A kernel that never met two widths may not notice them, so they are for one that says so or takes nothing else.
    for partner in wider_partners(check.subject, check.declared)[:1]:
        named = any("mixed-widths" in case.lower() for case in check.settings.cases)
        if check.declared.constants.get("MIXED_WIDTHS") or named or not (check.result.checked or check.settings.cases):
            pair = reading_of(check.backend, partner)[0], recipe
            yield from _every_kind(check, pair, planted.planted(pair), "mixed-widths.")
        else:
            check.result.decline("operands with blocks of two widths, unless MIXED_WIDTHS = True")


def has_cases(recipe: Recipe) -> bool:
    return not recipe.scheme.global_per_row and (recipe.scheme.block[1] or 16) >= 16


def _mixed(check: Check, recipe: Recipe) -> Iterator[Call]:
    # `checked` counts the cases that have been answered so far.
    alone = bool(check.result.checked) and not check.settings.cases
    for partner in partners(check.subject, check.declared):
        pair, before = (reading_of(check.backend, partner)[0], recipe), check.result.checked
        yield _case(check, "mixed.dense", plainest_mixed(pair))
        if alone and not recipe.scheme.tiled:
            yield _case(check, "mixed.scales", planted.with_distinct_scales(pair))
        elif check.result.checked > before or check.settings.cases:  # many kernels take one pairing and no other
            yield from _every_kind(check, pair, (p for p in planted.planted(pair) if p.name != "dense"), "mixed.")
        if alone or check.result.checked > before or check.settings.cases:
            return


def _case(check: Check, name: str, problem: Problem, *facts: str, **sending: Any) -> Call:
    options = [option for option in problem.options if option != "unit"]
    epilogue = "epilogue" if set(options) & set(EPILOGUE_OPTIONS) else None
    if "out_dtype" not in options and (only := narrow_output(check.declared)):
        problem = problem.but(out_dtype=only)
    return check.case(name, {"problem": problem} | sending, problem.catches, epilogue, *options, *facts)


def _every_kind(check: Check, pair: Pair, small: Iterable[Problem], prefix: str) -> Iterator[Call]:
    declared, scheme = check.declared, pair[1].scheme
    problems = [*small, *planted.large(pair, multiples(declared, pair))]
    if (bits := declared_bits(declared)) > LEAST_BITS:
        problems.append(planted.ladder(pair, bits))
    before = check.result.checked
    yield from (_case(check, prefix + problem.label, problem) for problem in problems)
    if declared.total:
        yield _case(check, f"{prefix}specials", planted.every_code(pair, specials=True), "edge")
    ragged = planted.coded(pair, "ragged", "padding", "", (3, 2, 2 * (scheme.block[1] or 16) + 8), sparse=False)
    yield _case(check, f"{prefix}view", ragged, "stride", view="sliced")
    for byte in POISONS if scale_layout_of(declared.layout, scheme) != ROW_MAJOR else ():
        yield _case(check, f"{prefix}padding-{byte:02x}", ragged, "scale-padding", padding=byte)
    yield _case(check, f"{prefix}every-code-b", planted.transposed(planted.every_code(pair[::-1], specials=False)))
    if check.result.checked > before or check.settings.cases:  # or else it does not take this pairing
        yield from _sized(check, pair, prefix)


def _sized(check: Check, pair: Pair, prefix: str) -> Iterator[Call]:
    for name, shape in check.large_shapes([*product_shapes(pair[1].scheme), *SINGLE_PRODUCT_SHAPES]):
        if shape in SINGLE_PRODUCT_SHAPES:
            yield _case(check, prefix + name, single_products(pair, shape), LARGE)
            continue
        problem, before = sized_product(pair, shape), check.result.checked
        yield _case(check, prefix + name, problem, LARGE)
        if check.result.checked == before and not check.settings.cases:
            continue
        # A narrow output hides small errors, so options come as well as the plain case: the most that are taken.
        for bias, out_dtype in (("bfloat16", "bfloat16"), (None, "bfloat16"), ("float32", None)):
            if bias and not check.declared.accepts("scaled_mm", "bias"):
                continue
            variant = with_options(problem, bias=bias and planted.bias_for(problem, bias), out_dtype=out_dtype)
            yield _case(check, f"{prefix}size-{variant.label}", variant, LARGE)
            if check.result.checked > before + 1:
                break


def _golden(recipe: Recipe) -> list[Problem]:
    scheme = recipe.scheme
    other_way = scheme.name != "nvfp4" and recipe.global_divides != get_recipe(scheme).global_divides
    if other_way or scheme.name not in shipped().subjects("scaled_mm"):
        return list(planted.planted((recipe, recipe)))
    problems = [p for case in shipped().cases("scaled_mm", scheme) for p in stored_problems(case)]
    return [_under(p, recipe, recipe) for p in problems if p.a.recipe.global_divides == recipe.global_divides]


def _under(problem: Problem, left: Recipe, right: Recipe) -> Problem:
    """With the dialects that the backend declared, which change nothing in a product."""
    a, b = replace(problem.a, recipe=left), replace(problem.b, recipe=right)
    return replace(problem, name=problem.name.removeprefix(DIVIDING), a=a, b=b, recorded=problem.expected)


def partners(subject: str, declared: Declarations) -> list[str]:
    """Other declared recipes for a: first the usual pairing of 1x128 with 128x128, then other element formats."""
    scheme = get_recipe(subject).scheme
    others = [n for n in product_recipes(declared) if get_recipe(n).scheme.block[1] == scheme.block[1] and n != subject]

    def worth(name: str) -> tuple[bool, ...]:
        other = get_recipe(name).scheme
        usual = scheme.tiled and not other.tiled and other.element == scheme.element
        same_vendor = (other.element.specials == "fnuz") == (scheme.element.specials == "fnuz")
        return (
            usual,
            same_vendor,
            other.element != scheme.element,
            (other.element.bits == 4) != (scheme.element.bits == 4),
        )

    return sorted(others, key=worth, reverse=True)


def wider_partners(subject: str, declared: Declarations) -> list[str]:
    """For MXFP4 weights, the declared FP8 recipes with wider blocks, widest first: kernels pair 1x128 with 1x32."""
    scheme, found = get_recipe(subject).scheme, {}
    for name in product_recipes(declared) if scheme.name == "mxfp4" else ():
        other = get_recipe(name).scheme
        if other.element.bits == 8 and not other.tiled and (other.block[1] or 0) > (scheme.block[1] or 0):
            found[name] = other.block[1] or 0
    return sorted(found, key=found.__getitem__, reverse=True)


def _on_unit(check: Check) -> Iterator[Call]:
    recipes = (reading_of(check.backend, name)[0] for name in product_recipes(check.declared))
    taken = {(recipe.scheme, recipe.global_divides): recipe for recipe in recipes}
    for case in shipped().cases("scaled_mm", check.subject):
        for problem in stored_problems(case):
            left, right = (taken.get((recipe.scheme, recipe.global_divides)) for recipe in problem.pair)
            if left and right:
                yield _case(check, problem.label, _under(problem, left, right))
            else:
                check.result.decline(f"{problem.name} needs recipes that are not declared")


def _on_own_unit(check: Check, unit: Unit) -> Iterator[Call]:
    for name in product_recipes(check.declared):
        recipe = reading_of(check.backend, name)[0]
        if missing := unit.lacks((recipe.scheme.element,), recipe.scheme.scale_format, recipe.scheme.block[1]):
            check.result.decline(f"unit {unit} lacks {missing}")
        else:
            yield from (_case(check, problem.label, problem) for problem in unit_problems(unit, (recipe, recipe)))
