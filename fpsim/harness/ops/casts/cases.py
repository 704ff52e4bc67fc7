"""The cases of encode and decode."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np

from fpsim.golden.cases.casts import seeded_codes, seeded_inputs
from fpsim.golden.cases.sizes import CAST_SHAPES, repeated
from fpsim.golden.model import SHORT_NAMES
from fpsim.golden.store import cast_cases
from fpsim.harness.core.calls import BULK, LARGE, Call
from fpsim.harness.ops.check import Check
from fpsim.harness.sources.arguments import View
from fpsim.records import OVERFLOWS, ROUNDINGS
from fpsim.records.arguments import CAST_DTYPES

VIEWED = (slice(8), slice(24))


def golden_groups(check: Check) -> list[list[Call]]:
    """The wanted cases of each source dtype and policy, which go in one call."""
    groups = defaultdict(list)
    for case in cast_cases("encode", check.declared.format_named(check.subject)):
        if check.wants(case.id):
            dtypes = tuple(array.dtype.name for array in case.inputs.values())
            for variant in case.variants:
                groups[dtypes, *variant.options.values()].append(check.golden(case, variant.options, variant.outputs))

    def unusualness(group: list[Call]) -> tuple[bool, bool]:
        """A finding shows its first example, so the plainest policy and dtype come first."""
        return group[0].inputs["rounding"] != "nearest-even", group[0].inputs["x"].dtype != "float32"

    return sorted(groups.values(), key=unusualness)


def larger_encodings(check: Check, policy: dict[str, Any]) -> Iterator[Call]:
    dtype = "float32" if "float32" in check.declared.dtypes else check.declared.dtypes[0]
    seeded = seeded_inputs(check.declared.format_named(check.subject), dtype)
    yield check.case("seeded", {"x": seeded} | policy)
    yield from (check.case(name, inputs) for name, inputs in check.trials())
    yield from _views(check, {"x": seeded[VIEWED]} | policy)
    yield from _every_16_bit_input(check, policy)
    for name, shape in check.large_shapes(CAST_SHAPES):
        yield check.case(name, {"x": repeated(seeded, shape)} | policy, LARGE)
    for name, x in check.user_tensors():
        yield check.case(name, {"x": x} | policy, BULK)


def decodings(check: Check) -> Iterator[Call]:
    for case in cast_cases("decode", check.declared.format_named(check.subject)):
        yield check.golden(case, {}, case.variants[0].outputs)
    seeded = seeded_codes(check.declared.format_named(check.subject))
    yield check.case("seeded", {"codes": seeded})
    yield from (check.case(name, inputs) for name, inputs in check.trials())
    yield from _views(check, {"codes": seeded[VIEWED]})
    for name, shape in check.large_shapes(CAST_SHAPES):
        yield check.case(name, {"codes": repeated(seeded, shape)}, LARGE)


def _every_16_bit_input(check: Check, first: dict[str, Any]) -> Iterator[Call]:
    """Under the first policy that the backend takes, and with each other rounding or overflow in its place."""
    changes = [{"rounding": name} for name in ROUNDINGS if name not in ("stochastic", first["rounding"])]
    changes += [{"overflow": name} for name in OVERFLOWS if name != first["overflow"]]
    for dtype, change in product(("bfloat16", "float16"), [{}, *changes]):
        if dtype in check.declared.dtypes:
            x = np.arange(1 << 16, dtype=np.uint16).view(CAST_DTYPES[dtype])
            yield check.case(f"every-input.{SHORT_NAMES[dtype]}", {"x": x} | first | change)


def _views(check: Check, inputs: dict[str, Any]) -> Iterator[Call]:
    copy = check.case("copy", inputs)
    return (check.case(f"view-{kind}", inputs | {"view": kind}, "stride", twin=copy) for kind in View.KINDS)
