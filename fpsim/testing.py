"""Strategies and assertions for other projects' tests. Every assertion refuses to compare nothing but zeros."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from fpsim.golden.strategies import cast_inputs, global_scales, quantized_tensors, tensors
from fpsim.harness.core.bits import VacuousComparison, differing, is_vacuous
from fpsim.harness.core.errors import BackendError, require
from fpsim.harness.core.exhibits import Exhibit, abridged, first_place, listed, shown
from fpsim.harness.core.results import Result
from fpsim.harness.ops.dequantize.call import Dequantization
from fpsim.harness.ops.quantize.call import block_exhibit
from fpsim.harness.ops.quantize.examples import part_at
from fpsim.harness.report.summary import problem_lines
from fpsim.harness.runner.direct import options_from, run_directly
from fpsim.harness.runner.recorded.diagnose import SCALE_SOURCES, Diagnosis, diagnose_dump
from fpsim.harness.runner.recorded.returned import judge_returned
from fpsim.harness.sources.declarations import GLOBAL_SCALES, NIBBLE_ORDERS, Pins, checked_slack, layout_names
from fpsim.harness.sources.dump import Dump, find_parts
from fpsim.records import FormatLike, Packed, Quantized, RecipeLike, get_format, get_recipe
from fpsim.records.arguments import as_codes, as_input, to_numpy
from fpsim.records.names import choose
from fpsim.tensor_files import all_tensors, named_arrays

__all__ = [
    "VacuousComparison",
    "assert_conforms",
    "assert_dequantized",
    "assert_lawful",
    "assert_same_bits",
    "cast_inputs",
    "diagnose",
    "global_scales",
    "quantized_tensors",
    "require",
    "tensors",
]


def _failure(what: str, wrong: np.ndarray, exhibit: Exhibit) -> AssertionError:
    lines = [f"  {name} = {abridged(item['values'])}  [{abridged(item['hex'])}]" for name, item in exhibit.items()]
    return AssertionError(
        "\n".join([f"{what}: {wrong.sum()} of {wrong.size}, first at {list(first_place(wrong))}", *lines])
    )


def assert_same_bits(got: Any, expected: Any, format: FormatLike = None) -> None:
    """Arrays or tensors of one shape and dtype; all NaNs count as one. With `format`, they hold its codes.

    Two quantized tensors are compared part by part, however each is packed.
    """
    if isinstance(got, Quantized | Packed) and isinstance(expected, Quantized | Packed):
        _assert_same_parts(*(q.unpack() if isinstance(q, Packed) else q for q in (got, expected)))
        return
    fmt = None if format is None else get_format(format)
    got, expected = (to_numpy(a) if fmt is None else as_codes(a, fmt) for a in (got, expected))
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(f"got {got.dtype} {got.shape}, expected {expected.dtype} {expected.shape}")
    if (wrong := differing(got, expected, fmt)).any():
        first = wrong.argmax()
        raise _failure(
            "bits differ", wrong, {"got": shown(got.flat[first], fmt), "expected": shown(expected.flat[first], fmt)}
        )


def _assert_same_parts(got: Quantized, expected: Quantized) -> None:
    ours, theirs = ((q.recipe.scheme.name, q.recipe.global_divides) for q in (got, expected))
    if ours != theirs:
        raise AssertionError(f"got {got.recipe}, expected {expected.recipe}")
    scheme = got.recipe.scheme
    assert_same_bits(got.codes, expected.codes, scheme.element)
    assert_same_bits(got.scales, expected.scales, scheme.scale_format)
    if scheme.two_level:
        assert_same_bits(got.global_scale, expected.global_scale)


def assert_lawful(
    x: Any, q: Any, recipe: RecipeLike | None = None, *, global_scale: Any = None, slack: float = 0.0
) -> None:
    """The laws that one call can break, for `q = quantize(x, recipe, global_scale=global_scale)`.

    `q` is a Quantized or a Packed, or whatever a bare function returns: its layout is detected, and without `recipe`
    its scheme is inferred. A dialect only says how `q` is read, such as whether the global scale divides; any lawful
    bits pass. A failure names its cause, as `fpsim check` would.
    """
    try:
        result = judge_returned(as_input(x, cast=False), q, recipe, global_scale, slack)
    except BackendError as error:
        raise AssertionError(f"the quantizer {error}") from None
    if result.findings:
        raise AssertionError("\n".join(text for text, _ in problem_lines([result], 120)).strip())


def diagnose(
    *saved: Any,
    recipe: RecipeLike | None = None,
    names: Mapping[str, str | None] | None = None,
    layout: str | None = None,
    nibble_order: str | None = None,
    global_scale: str | None = None,
    scale_from: str | None = None,
    slack: float = 0.0,
) -> Diagnosis:
    """The dialect or the fault of one saved call, as `fpsim diagnose` finds it. Print the result, or read its fields.

    `saved` is a file's path, a dict of tensors, `x` and a Quantized or Packed, or `x, codes, scales[, global scale]`.
    `names` says which tensor of a file or dict is "x", "codes", "scales" or "global". The rest are as the flags.
    """
    if len(saved) == 2 and isinstance(q := saved[1], Quantized | Packed):
        recipe, layout = recipe or q.recipe.scheme, layout or _layout_of(q)
        if get_recipe(recipe).scheme.two_level and ":" not in str(recipe):  # it is read as `dequantize` would read it
            global_scale = global_scale or ("divide" if q.recipe.global_divides else "multiply")
        saved = (saved[0], q.data if isinstance(q, Packed) else q.codes, q.scales, q.global_scale)
    if recipe is None:
        raise TypeError('diagnose needs the recipe, as in recipe="nvfp4"')
    pins = Pins(
        recipes=(str(recipe),),
        layout=layout and choose("layout", layout, layout_names()),
        nibble_order=nibble_order and choose("nibble order", nibble_order, NIBBLE_ORDERS),
        global_scale=global_scale and choose("global scale convention", global_scale, GLOBAL_SCALES),
    )
    source = scale_from and choose("source of the global scale", scale_from, SCALE_SOURCES)
    name = str(saved[0]) if len(saved) == 1 and isinstance(saved[0], str | PathLike) else "dump"
    for part in names or ():
        choose("part of a dump", part, ("x", "codes", "scales", "global"))
    return diagnose_dump(_dump_of(saved, recipe, names or {}), name, pins, source, checked_slack(slack))


def _layout_of(q: Quantized | Packed) -> str:
    if isinstance(q, Quantized):
        return "unpacked"
    return q.layout.name if q.layout.name in layout_names() else "packed"


def _dump_of(saved: tuple, recipe: RecipeLike, names: Mapping[str, str | None]) -> Dump:
    scheme = get_recipe(recipe).scheme
    if len(saved) == 1:
        held = all_tensors(Path(saved[0])) if isinstance(saved[0], str | PathLike) else dict(named_arrays(saved[0]))
        return find_parts(held, scheme, names)
    parts = ("x", "codes", "scales", "global")[: 3 + scheme.two_level]
    arrays = [to_numpy(array) for array in saved if array is not None]
    if len(arrays) != len(parts):
        raise TypeError(f"for {scheme}, give x, codes, scales{' and the global scale' if scheme.two_level else ''}")
    return replace(find_parts(dict(zip(parts, arrays, strict=True)), scheme, {part: part for part in parts}), found=())


def assert_dequantized(q: Quantized | Packed, values: Any, *, slack: float = 0.0) -> None:
    """`values` are element times scale times global scale, to the precision of their dtype."""
    q, values = (q.unpack() if isinstance(q, Packed) else q).checked(), as_input(values, cast=False)
    if values.shape != q.shape:
        raise AssertionError(f"got shape {values.shape}, expected {q.shape}")
    call = Dequantization("the call", {"q": q}, outputs={"values": values}, slack=slack)
    if is_vacuous(call.exact[call.judged]):
        raise VacuousComparison("every expected value is zero or outside the output's range")
    if call.wrong.any():
        elements, scale = part_at(call.scheme, call.wrong)
        shown_values = {"got": shown(values[elements]), "exact": shown(call.exact[elements])}
        raise _failure("wrong values", call.wrong, block_exhibit(q, elements, scale) | shown_values)


def assert_conforms(backend: Any, *, arg: Mapping[str, Any] | Sequence[str] = (), **options: Any) -> list[Result]:
    """The whole suite: on a function, module or object in this process, or on a name or path in a worker.

    The keywords are the options of `fpsim check`, as in `recipe="nvfp4", fail_on="minor"`; a repeatable one may be a
    list. `arg` holds a function's other arguments, as in `{"group_size": 128}`.
    """
    arguments, texts = (arg, ()) if isinstance(arg, Mapping) else ({}, arg)
    parsed = options_from(options | {"arg": texts})
    results, complaints = run_directly(backend, parsed, arguments)
    if failing := [result for result in results if result.fails(parsed.fail_on)]:
        lines = [text for text, _ in problem_lines(failing, 100)]
        raise AssertionError("\n".join(["the backend does not conform", "", *lines]))
    if complaints:
        raise AssertionError("\n".join(complaints))
    if not any(result.verdict != "unsupported" for result in results):
        cause = f"no case matches {', '.join(parsed.case)}" if parsed.case else "it declares no FORMATS or RECIPES"
        reasons = [reason for result in results for reason in result.unchecked]
        raise VacuousComparison(f"nothing was checked: {f'it declined {listed(reasons)}' if reasons else cause}")
    return results
