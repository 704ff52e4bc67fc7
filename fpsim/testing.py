"""Strategies and assertions for other projects' tests. Every assertion refuses to compare nothing but zeros."""

from typing import Any

import numpy as np

from fpsim.harness.backend import Backend, BackendError
from fpsim.harness.check import Settings, operations, run_check
from fpsim.harness.compare import VacuousComparison, abridged, differing, locate, shown
from fpsim.harness.diagnosis.examples import block_at, block_exhibit
from fpsim.harness.laws import pointwise
from fpsim.harness.laws.products import Product
from fpsim.harness.laws.sample import Sample
from fpsim.harness.laws.strategies import cast_inputs, global_scales, quantized_tensors, tensors
from fpsim.harness.quantizing import read_result
from fpsim.harness.results import Exhibit, Result
from fpsim.harness.summary import problem_lines
from fpsim.records import FormatLike, Packed, Quantized, get_format
from fpsim.records.arguments import as_codes, as_global_scale, as_input, to_numpy

__all__ = [
    "VacuousComparison",
    "assert_conforms",
    "assert_dequantized",
    "assert_lawful",
    "assert_same_bits",
    "cast_inputs",
    "global_scales",
    "quantized_tensors",
    "tensors",
]


def _failure(what: str, wrong: np.ndarray, exhibit: Exhibit) -> AssertionError:
    where = locate(wrong)
    lines = [f"  {name} = {abridged(item['values'])}  [{abridged(item['hex'])}]" for name, item in exhibit.items()]
    return AssertionError(
        "\n".join([f"{what}: {where['count']} of {where['total']}, first at {where['place']}", *lines])
    )


def assert_same_bits(got: Any, expected: Any, format: FormatLike = None) -> None:
    """Arrays or tensors of one shape and dtype; all NaNs count as one. With `format`, they hold its codes."""
    fmt = None if format is None else get_format(format)
    got, expected = (to_numpy(a) if fmt is None else as_codes(a, fmt) for a in (got, expected))
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(f"got {got.dtype} {got.shape}, expected {expected.dtype} {expected.shape}")
    if (wrong := differing(got, expected, fmt)).any():
        first = wrong.argmax()
        raise _failure(
            "bits differ", wrong, {"got": shown(got.flat[first], fmt), "expected": shown(expected.flat[first], fmt)}
        )


def assert_lawful(x: Any, q: Quantized | Packed, *, global_scale: Any = None, slack: float = 0.0) -> None:
    """The laws that one call can break, for `q = quantize(x, recipe, global_scale=global_scale)`.

    The dialect of `q.recipe` only says whether the global scale divides; any lawful bits pass.
    """
    x = as_input(x, cast=False)
    given = None if global_scale is None else as_global_scale(global_scale, q.recipe, x.shape)
    try:
        sample = Sample(x, given, read_result(q, q.recipe, x.shape), slack)
    except BackendError as error:
        raise AssertionError(f"the quantizer {error}") from None
    if found := pointwise.violations(sample):
        elements, scale = block_at(sample.scheme, found[0].wrong)
        exhibit = {"x": shown(x[elements])} | block_exhibit(sample.q, elements, scale)
        raise _failure(f"broken laws: {', '.join(violation.law for violation in found)}", found[0].wrong, exhibit)
    if not sample.judged.any():
        raise VacuousComparison("no block is non-zero and inside the laws' domain, so most laws could not fail")


def assert_dequantized(q: Quantized | Packed, values: Any, *, slack: float = 0.0) -> None:
    """`values` are element times scale times global scale, to the precision of their dtype."""
    q, values = (q.unpack() if isinstance(q, Packed) else q).checked(), as_input(values, cast=False)
    if values.shape != q.shape:
        raise AssertionError(f"got shape {values.shape}, expected {q.shape}")
    product = Product(q, values, slack)
    product.require_substance()
    if product.wrong.any():
        elements, scale = block_at(product.scheme, product.wrong)
        exhibit = block_exhibit(q, elements, scale) | {
            "got": shown(values[elements]),
            "exact": shown(product.y[elements]),
        }
        raise _failure("wrong values", product.wrong, exhibit)


def assert_conforms(backend: Any, *, examples: int | None = None) -> list[Result]:
    """The whole suite, on a module or object (in this process) or on anything `--backend` takes (in a worker)."""
    name = backend if isinstance(backend, str) else getattr(backend, "__name__", "backend")
    opened = Backend.open(backend) if isinstance(backend, str) else Backend.of(lambda: backend, name)
    try:
        checks = [(op.name, subject) for op in operations().values() for subject in op.subjects(opened.declared)]
        results = [run_check(opened, *check, Settings(examples=examples)) for check in checks]
    finally:
        opened.close()
    if lines := [text for text, _ in problem_lines(results, 100)]:
        raise AssertionError("\n".join(["the backend does not conform", "", *lines]))
    if not any(result.checked for result in results):
        raise VacuousComparison(
            "nothing was checked: the backend declares no FORMATS or RECIPES, or declines every case"
        )
    return results
