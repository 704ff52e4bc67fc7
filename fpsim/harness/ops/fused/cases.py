"""The cases of a fused kernel: each kind of row alone, and then mixed, at many shapes."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fpsim.blocks import whole_blocks
from fpsim.golden.cases.fused import USUAL_EPS, fused_shapes, operands_for, row_kinds, stored
from fpsim.golden.tensors import F16, block_width
from fpsim.harness.core.calls import BULK, LARGE, Call
from fpsim.harness.ops.check import Check
from fpsim.harness.ops.fused.source import FusedKernel
from fpsim.harness.sources.arguments import View
from fpsim.records.layouts import SWIZZLED

ROWS = 16
# A taller tensor repeats its rows, with a period that no tile divides.
TALL, PERIOD = 8192, 509
# Those of real models, and one so large that a kernel cannot ignore it.
OTHER_EPS = (1e-5, 2.0**-7)
# These give blocks that a scale of float16 cannot hold.
_TOO_SMALL_FOR_FLOAT16 = ("below-eps", "tail", "below-limit", "small")


def cases(check: Check, source: FusedKernel) -> Iterator[Call]:
    if not source.dtypes:
        return
    scheme, kinds = source.scheme, row_kinds(source.producer)
    # Three blocks are no power of two, so a mean over a padded width shows.
    usual = source.aligned((ROWS, 3 * max(block_width(scheme), 128)))

    def case(name: str, chosen: list[str], shape: tuple[int, int], *tags: str, **options: Any) -> Call:
        dtype = options.pop("dtype", source.dtypes[0])
        chosen = [kind for kind in chosen if dtype != F16 or kind not in _TOO_SMALL_FOR_FLOAT16] or kinds[:1]
        inputs = source.inputs(name, chosen, shape, dtype, options.pop("eps", USUAL_EPS))
        return check.case(name, inputs | options, *tags)

    for kind in kinds:
        yield case(kind, [kind], usual, "zero-amax" if kind == "zero" else kind)
    if "eps" in source.operands and source.fixed_eps is None:
        for eps in OTHER_EPS:
            yield case(f"eps-{eps:g}", ["near-eps", "below-eps", "gaussian"], usual, "near-eps", eps=eps)
    width = block_width(scheme)
    for name, shape in {"narrow": (ROWS, width), "one-row": (1, 5 * width), "tall": (131, 5 * width)}.items():
        yield case(name, kinds[1:] + kinds[:1], source.aligned(shape))
    for dtype in source.dtypes[1:]:
        yield case(dtype.name, kinds, usual, dtype=dtype)
    if scheme.two_level or source.needs_block_scales or check.declared.takes(source.function, "scales"):
        tag = "given" if scheme.two_level else "static"
        for name, headroom in {tag: 3, f"{tag}-saturating": 0.4}.items():
            yield case(name, kinds[:1], usual, tag, headroom=headroom)
    if check.declared.takes(source.function, "swizzle") and SWIZZLED.holds(scheme):
        yield case("swizzled", kinds, source.aligned((131, 5 * width)), "swizzle", swizzle=True)
    for view in View.KINDS:
        yield case(f"view-{view}", kinds[:2], usual, "stride", view=view)
    if check.declared.multiple_of[1] == 1 and not check.declared.whole_blocks:
        yield case("ragged", kinds[:3], (source.aligned((5, 1))[0], 2 * width + 10), "ragged")
    if check.declared.ndim is None:
        yield _in_three_axes(case("three-axes", kinds, (2 * usual[0], usual[1])))
    if scheme.block[0] == 1 and (source.needs_scale or not scheme.two_level):
        yield _with_lost_rows(case("non-finite-rows", kinds[:1], usual, "edge"))
    for name, (rows, columns) in check.large_shapes(fused_shapes(width, tall=scheme.block[0] == 1)):
        large = case(name, kinds[1:] + kinds[:1], source.aligned((PERIOD if rows > TALL else rows, columns)), LARGE)
        yield _repeated(large, rows) if rows > TALL else large
    for name, inputs in check.trials():
        shape = (len(inputs["x"]), inputs["x"].shape[-1] // source.inputs_per_output)
        yield check.case(name, inputs, "conventions", "ragged" if whole_blocks(scheme, shape) != shape else None)
    yield from _user_tensors(check, source)


def _repeated(case: Call, rows: int) -> Call:
    period = len(case.inputs["x"])
    tall = {
        name: np.tile(case.inputs[name], (-(-rows // period), 1)) for name in case.inputs.keys() & {"x", "residual"}
    }
    return case.but(**tall, period=period)


def _in_three_axes(case: Call) -> Call:
    for name in case.inputs.keys() & {"x", "residual"}:
        case.inputs[name] = case.inputs[name].reshape(2, -1, case.inputs[name].shape[-1])
    return case


def _with_lost_rows(case: Call) -> Call:
    """Padding tokens hold anything, and the rows beside them must not suffer."""
    case.inputs["x"][1, 0], case.inputs["x"][4, -1] = np.nan, np.inf
    return case


def _user_tensors(check: Check, source: FusedKernel) -> Iterator[Call]:
    """Each is x, cut to whole blocks and to pieces that are quick to judge."""
    height, width = source.aligned((1, 1))
    width *= source.inputs_per_output
    eps = USUAL_EPS if source.fixed_eps is None else source.fixed_eps
    for name, tensor in check.user_tensors():
        rows = tensor.reshape(-1, tensor.shape[-1])
        rows = rows[: len(rows) // height * height, : rows.shape[1] // width * width]
        if not rows.size or not np.isfinite(rows.astype(np.float32)).all():
            check.result.decline("your tensors that are not finite, or are smaller than a block")
            continue
        step = max((1 << 19) // rows.shape[1] // height, 1) * height
        for start in range(0, len(rows), step):
            x = stored(rows[start : start + step].astype(np.float32), source.dtypes[0])
            yield check.case(f"{name}/{start}", operands_for(name, x, source.operands, eps), BULK)
