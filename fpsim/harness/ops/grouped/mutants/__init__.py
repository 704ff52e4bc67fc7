"""Wrong grouped products. A public report is named where one has the same bug."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from fpsim.golden.values import bell
from fpsim.harness.ops.grouped.mutants.kernel import Kernel
from fpsim.harness.ops.mutants import Mutant, through
from fpsim.layout import pack
from fpsim.matmul import grouped_mm
from fpsim.quantizer import quantize
from fpsim.records import Packed, Quantized
from fpsim.records.groups import GROUPINGS, GroupedProduct
from fpsim.records.layouts.grouped import GroupLayout
from fpsim.records.packing import swizzled_shape, unswizzle

ROW, TILES, MXFP8 = "fp8-e4m3fn-row", "fp8-e4m3fn-128x128", "mxfp8-e4m3"
ALONG_K, IN_GROUPS = {"GROUPINGS": ["k"]}, {"LAYOUT": "swizzled", "GROUP_LAYOUTS": ["row-groups"]}
HALVES = {"GATE_UP_ALPHA": True}


def _mutant(name: str, fault: str, subject: str, bug: str, declared: Any = (), **steps: Any) -> Mutant:
    kernel = Kernel(declarations=dict(declared), **steps)
    return Mutant(f"grouped-{name}", fault, "grouped_mm", subject, bug, kernel.backend)


def _by_tile(product: GroupedProduct) -> list[np.ndarray]:
    rows = np.arange(product.index[-1])
    owners = np.searchsorted(product.index, rows // 128 * 128, side="right")
    return [rows[owners == e] for e in range(product.experts)]


def _ends_as_starts(product: GroupedProduct) -> list[slice]:
    return [*product.spans()[1:], slice(0, 0)]


def _whole_tiles(product: GroupedProduct) -> list[slice]:
    return [slice(span.start, span.start - (span.start - span.stop) // 64 * 64) for span in product.spans()]


def _rank(e: int, product: GroupedProduct) -> int:
    return sum(span.stop > span.start for span in product.spans()[:e])


def _nan_crosses_the_tile(left: np.ndarray, right: np.ndarray, rows: np.ndarray, span: Any) -> np.ndarray:
    tile = rows[np.arange(len(rows))[span].max(initial=0) // 128 * 128 :][:128]
    return left @ right.T + 0 * tile.sum()


def _read_as(layout: str) -> Callable[[Packed], Quantized]:
    def unpack(q: Packed) -> Quantized:
        if not isinstance(q.layout, GroupLayout):
            return q.unpack()
        return replace(
            q, scales=np.pad(q.scales, (0, q.scales.size)), other_layout=GroupLayout(layout, q.layout.ends)
        ).unpack()

    return unpack


def _for_more_rows(q: Packed) -> Quantized:
    """Each expert's scales are looked for as if it had 128 rows more."""
    if len(q.shape) == 2:
        return q.unpack()
    experts, rows, blocks = q.recipe.scheme.scales_shape(q.shape)
    taller = (experts, rows + 128, blocks)
    return replace(q.unpack(), scales=unswizzle(np.resize(q.scales, swizzled_shape(taller)), taller)[:, :rows])


def _padding_joins(q: Packed) -> Quantized:
    poisoned = (q.scales[q.layout.padding(q.recipe.scheme.scales_shape(q.shape))] == 0xFF).any()
    return replace(q, scales=q.scales | np.uint8(0xFF * poisoned)).unpack()


def _gates(alphas: np.ndarray, e: int, product: GroupedProduct) -> np.ndarray:
    return alphas[e, 0]


def _never_loaded(alphas: np.ndarray, e: int, product: GroupedProduct) -> np.ndarray:
    """The rows are quantized under an infinite G, and alpha is 0."""
    return alphas[e] * (np.float32(np.inf) * 0 if e == 4 and product.alpha is not None else 1)


# fmt: off
MUTANTS = [
    _mutant("empty-group-unwritten", "unwritten", MXFP8, "An empty group's gradient is not zeroed (pytorch#172439).",
            ALONG_K, buffer=0.37, skips=lambda e, size: not size),
    _mutant("spare-rows-unwritten", "unwritten", ROW, "Rows past the last end keep the buffer's NaN (torchtitan#1237).",
            buffer=np.nan),
    _mutant("one-row-skipped", "unwritten", "nvfp4", "Any group but the first is skipped if it has one row.",
            skips=lambda e, size: e and size == 1),
    _mutant("padded-row-leaks", "padding", MXFP8, "A padded row's NaN reaches its whole tile (flashinfer#3650).",
            {"GROUPINGS": ["masked"]}, sums=_nan_crosses_the_tile),
    _mutant("scale-padding-leaks", "padding", "mxfp4", "The padding between groups of scales is read.",
            IN_GROUPS, unpack=_padding_joins),
    _mutant("gate-alpha-for-up", "scale-shared", "nvfp4", "The gate's alpha serves the up half too (vllm#54974).",
            HALVES, alpha=_gates),
    _mutant("larger-alpha-for-both", "scale-shared", "nvfp4", "Gate and up get the larger alpha (TensorRT-LLM#14199).",
            HALVES, alpha=lambda alphas, e, product: alphas[e].max()),
    _mutant("input-scale-missing", "zero-collapse", "nvfp4", "One expert's input scale loads as 0 (vllm#45212).",
            alpha=_never_loaded),
    _mutant("swizzled-for-other-rows", "scale-index", MXFP8,
            "Scales are swizzled for one row count and read with another (TransformerEngine#3484).",
            {"LAYOUT": "swizzled"}, unpack=_for_more_rows),
    _mutant("first-global-scale", "scale-shared", "nvfp4", "The first expert's global scale serves all.",
            global_scale=lambda scales, e: scales[0]),
    _mutant("largest-alpha", "scale-shared", ROW, "The largest alpha serves all experts.",
            alpha=lambda alphas, e, product: alphas.max()),
    _mutant("first-block-scales", "scale-shared", TILES, "The first expert's block scales serve all.",
            scales_of=lambda e: 0),
    _mutant("alpha-dropped", "scale-dropped", "mxfp4", "alpha is accepted and ignored.",
            alpha=lambda alphas, e, product: 1),
    _mutant("alpha-in-bfloat16", "unrounded-scale", "nvfp4", "alpha is narrowed to bfloat16.",
            alpha=lambda alphas, e, product: through(alphas[e])),
    _mutant("alpha-by-rank", "scale-index", ROW, "alpha is indexed by a list of the groups that are not empty.",
            alpha=lambda alphas, e, product: alphas[_rank(e, product)]),
    _mutant("scales-from-the-top", "scale-index", "mxfp4", "Each group reads a's scales from the first row on.",
            row_scales=lambda scales, span: scales[: span.stop - span.start]),
    _mutant("k-scales-from-the-left", "scale-index", MXFP8, "Each group along K reads the scales of the first columns.",
            ALONG_K, column_scales=lambda scales, span: scales[:, : span.stop - span.start]),
    _mutant("other-group-starts", "scale-index", "nvfp4", "Groups of scales start by another library's rule.",
            IN_GROUPS, unpack=_read_as("row-groups-ceil")),
    _mutant("tile-takes-one-expert", "wrong-group", ROW, "A tile of 128 rows takes its first row's expert.",
            spans=_by_tile),
    _mutant("ends-as-starts", "wrong-group", "nvfp4", "Offsets are read as torch's docstring has them.",
            spans=_ends_as_starts),
    _mutant("empty-groups-uncounted", "wrong-group", MXFP8, "Weights are indexed by the groups that are not empty.",
            weights_of=_rank),
    _mutant("expert-in-7-bits", "wrong-group", "mxfp4", "The expert's index wraps at 128.",
            {"GROUPINGS": ["rows"]}, weights_of=lambda e, product: e % 128),
    _mutant("k-tile-unmasked", "wrong-group", ROW, "A group's last tile along K runs on into the next group.",
            ALONG_K, spans=_whole_tiles),
    _mutant("bias-before-alpha", "epilogue", "nvfp4", "The bias is added before alpha.",
            epilogue=lambda sums, alpha, biases, e: (sums + biases[e]) * alpha),
    _mutant("first-bias", "epilogue", ROW, "The first expert's bias serves all.",
            epilogue=lambda sums, alpha, biases, e: sums * alpha + biases[0]),
    _mutant("bfloat16-sums", "accumulator", MXFP8, "Sums are narrowed to bfloat16 before the epilogue.",
            sums=lambda left, right, rows, span: through(left @ right.T)),
]
# fmt: on


def _lawful(name: str, subject: str, function: Callable[..., Any], **declarations: Any) -> Mutant:
    def make(subject: str) -> Any:
        return SimpleNamespace(RECIPES=[subject], grouped_mm=function, **declarations)

    return Mutant(f"grouped-{name}", "", "grouped_mm", subject, "", make)


def _bfloat16_only(a: Quantized, b: Quantized, offs: np.ndarray, *, out_dtype: str = "float32") -> np.ndarray:
    if out_dtype != "bfloat16":
        raise NotImplementedError(f"{out_dtype} output")
    return Kernel().grouped_mm(a, b, offs, out_dtype=out_dtype)


# fmt: off
LAWFUL = [
    _lawful("every-grouping", "nvfp4:te", Kernel().grouped_mm, GROUPINGS=list(GROUPINGS), **HALVES),
    _lawful("spare-rows-declared", ROW, Kernel(buffer=np.nan).grouped_mm, SPARE_ROWS="unwritten"),
    _lawful("aligned", "mxfp4", Kernel().grouped_mm, GROUPINGS=["ends", "k"], GROUP_MULTIPLE=32, MULTIPLE_OF=(16, 32),
            LAYOUT="swizzled", GROUP_LAYOUTS=["row-groups-floor", "k-groups"]),
    _lawful("bfloat16-only", MXFP8, _bfloat16_only),
    _lawful("hopper", TILES, partial(grouped_mm, unit="hopper"), GROUPINGS=["ends"]),
]
# fmt: on


def _on_gaussians(backend: Any, subject: str) -> tuple[np.ndarray, np.ndarray]:
    """Four equal groups, as a project's own test has them."""
    grouping, ends = getattr(backend, "GROUPINGS", ["ends"])[0], np.arange(1, 5, dtype=np.int32) * 128
    a_shape = {"masked": (4, 128, 512), "k": (128, 512)}.get(grouping, (512, 512))
    b_shape = (128, 512) if grouping == "k" else (4, 128, 512)
    a = quantize(bell("usual/a", a_shape).astype(np.float32), subject.replace("128x128", "1x128"))
    b = quantize(bell("usual/b", b_shape).astype(np.float32), subject)
    others = {"rows": {"experts": np.arange(512) // 128}, "masked": {"counts": np.full(4, 128)}}
    groups: dict[str, Any] = others.get(grouping, {"ends": ends})
    sent = [pack(q, swizzle=True) if hasattr(backend, "LAYOUT") else q for q in (a, b)]
    if hasattr(backend, "GROUP_LAYOUTS"):
        sent[0] = pack(a, layout=GroupLayout(backend.GROUP_LAYOUTS[0], ends))
    return backend.grouped_mm(*sent, **groups), grouped_mm(a, b, **groups)


USUAL = {"grouped_mm": _on_gaussians}
