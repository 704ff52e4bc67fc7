"""Cases for wire_encode, wire_decode and run_collective."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from fpsim.golden.model import Case, Variant, canonical_nan
from fpsim.golden.tensors import BF16, F16, F32, filled
from fpsim.golden.values import both_signs, midpoints, uniform, with_neighbours
from fpsim.records.arguments import WIDE_DTYPES
from fpsim.records.wire import COLLECTIVES, FORWARD, HFP8, Hfp8
from fpsim.wire import run_collective, wire_decode, wire_encode

STORED_CODECS = (*HFP8, "nvfp4", "mxfp4", "fp8-e4m3fn-1x128")
RANKS, ROW_DIM = 3, 8
Message = tuple[str, str, str, np.ndarray, int]  # name, class, why, x, row_dim


def _messages(codec: str) -> Iterator[Message]:
    def rows(maxima: list[float], width: int, dtype: np.dtype = F32) -> np.ndarray:
        return filled(f"{codec}/{width}", maxima, width).astype(dtype)

    why = "Rows of unequal size, each under its own scale."
    yield "plain", "scale-shared", why, rows([2.9, 0.37, 41.0], 32), 32
    yield "plain.bf16", "scale-shared", why, rows([2.9, 0.37], 32, BF16), 32
    yield "plain.f16", "scale-shared", why, rows([2.9, 0.37], 32, F16), 32
    yield "padded", "padding", "Codes that do not fill a word: the padding is zero.", rows([1.3, 7.0], 5), 5
    yield "zero-row", "zero-amax", "A row of zeros beside an ordinary one.", rows([0.0, 1.7], 8), 8
    yield "short-row", "ragged", "A length that is not whole rows.", rows([1.3, 7.0], 16).ravel()[:19], 16
    if codec in HFP8:
        top, ties = np.float32(HFP8[codec].top), midpoints(HFP8[codec].element).astype(F32)
        x = np.append(top, both_signs(with_neighbours(ties[ties < top])))
        yield "ties", "rounding", "Every midpoint and its neighbours, under a multiplier of 1.", x, x.size
    x = rows([1.0, 1.0, 1e-30, 3.0], 8)
    x[0, 2], x[1, 7] = np.inf, np.nan
    yield "extremes", "special-value", "A non-finite element spoils its own block only; a tiny row survives.", x, 8


def _decoding(codec: str, name: str, catches: str, why: str, wire: np.ndarray, row_dim: int) -> Case:
    variants = tuple(
        Variant(
            {"output_dtype": dtype},
            {"values": canonical_nan(wire_decode(wire, codec, row_dim=row_dim, output_dtype=dtype))},
        )
        for dtype in WIDE_DTYPES
    )
    return Case(f"wire_decode/{codec}/{name}", catches, why, {"wire": wire, "row_dim": row_dim}, variants)


def _every_code(hfp8: Hfp8) -> np.ndarray:
    """Rows of 32 codes, under multipliers that differ."""
    codes = np.arange(256, dtype=np.uint8).reshape(8, 32)
    multipliers = (hfp8.top * (0.01 + uniform("every-code", (8, 1)))).astype("<f4").view(np.uint8)
    return np.hstack([codes, multipliers, np.zeros((8, 4), np.uint8)]).ravel()


def codec_cases(codec: str) -> Iterator[Case]:
    for name, catches, why, x, row_dim in _messages(codec):
        wire, domain = wire_encode(x, codec, row_dim=row_dim), "edge" if name == "extremes" else "core"
        variants = (Variant({}, {"wire": wire}),)
        yield Case(f"wire_encode/{codec}/{name}", catches, why, {"x": x, "row_dim": row_dim}, variants, domain)
        if x.dtype == F32 and name != "ties":
            yield _decoding(codec, name, catches, why, wire, row_dim)
    if codec in HFP8:
        why = "Every code, to each output type. HFP8 has no NaN and no infinity."
        yield _decoding(codec, "every-code", "wrong-format", why, _every_code(HFP8[codec]), 32)


def _held(label: str, length: int, amax: float) -> np.ndarray:
    """Every row starts with its largest element, so the rows of a sum have equal maxima too."""
    values = amax * (1.8 * uniform(label, (length,)) - 0.9)
    values[::ROW_DIM] = amax
    return values.astype(F32)


def by_name(ranks: list[Any]) -> dict[str, np.ndarray]:
    """A tensor, or a list of them, for each rank, under the names rank0 or rank0.1."""
    if isinstance(ranks[0], np.ndarray):
        return {f"rank{rank}": x for rank, x in enumerate(ranks)}
    return {f"rank{rank}.{peer}": x for rank, parts in enumerate(ranks) for peer, x in enumerate(parts)}


def by_rank(named: dict[str, np.ndarray]) -> list[Any]:
    """The inverse."""
    ranks = range(RANKS)
    return [named[f"rank{r}"] if "rank0" in named else [named[f"rank{r}.{peer}"] for peer in ranks] for r in ranks]


def _collective_cases(name: str) -> Iterator[Case]:
    unequal = (1.0, 37.0, 0.3)
    for stem, catches, why, maxima, lengths in (
        (
            "equal",
            "unclassified",
            "Ranks with one amax, on which a scale from the wrong rank is right.",
            (3.0,) * 3,
            (24,) * 3,
        ),
        (
            "unequal",
            "rank-scale",
            "Each rank has its own amax, and all must end with the same bits.",
            unequal,
            (24,) * 3,
        ),
        ("ragged", "ragged", "Shards that are uneven, empty, or not whole rows.", unequal, (11, 0, 2)),
    ):
        inputs: list[Any] = []
        for rank, amax in enumerate(maxima):
            label = f"{name}/{stem}/{rank}"
            if name == "all_to_all":
                inputs.append([_held(f"{label}/{to}", lengths[(rank + to) % RANKS], amax) for to in range(RANKS)])
            else:
                inputs.append(_held(label, lengths[rank if name == "all_gather" else 0], amax))
        choices: list[dict[str, Any]] = [{"output_dtype": "float32"}] + [{"output_dtype": "bfloat16"}] * (
            stem == "unequal"
        )
        choices = [{"codec": FORWARD, "row_dim": ROW_DIM} | options for options in choices]
        variants = tuple(Variant(options, by_name(run_collective(name, inputs, **options))) for options in choices)
        yield Case(f"run_collective/{name}/{stem}", catches, why, by_name(inputs), variants)


def cases() -> Iterator[Case]:
    for codec in STORED_CODECS:
        yield from codec_cases(codec)
    for name in COLLECTIVES:
        yield from _collective_cases(name)
