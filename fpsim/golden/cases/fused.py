"""Inputs for fused kernels, a kind of row at a time. Gaussian rows alone hide a wrong eps, width or clamp."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fpsim.golden.cases.sizes import NOISE_LENGTH, PAST_16_BITS
from fpsim.golden.tensors import BF16
from fpsim.golden.values import bell, random_words, signs, uniform
from fpsim.records.producers import Producer

# Runs of this many columns differ in size, so that a scale in the wrong place shows.
RUN = 16
# For a gate with no clamp, where to look for one: gpt-oss's.
USUAL_LIMIT = 7.0
USUAL_EPS = 1e-6
# Every activation is all but the identity here, and no clamp has begun.
OPEN_GATE = 6.0


@lru_cache(maxsize=1)
def _noise() -> np.ndarray:
    return bell("fused", (NOISE_LENGTH,))


def _bell(label: str, shape: tuple[int, int]) -> np.ndarray:
    return np.resize(np.roll(_noise(), int(random_words(label, ())) % NOISE_LENGTH), shape)


def _varied(label: str, shape: tuple[int, int]) -> np.ndarray:
    """With an RMS near 1."""
    rows, columns = shape
    octaves = random_words(label + "/octave", (rows, -(-columns // RUN)), "uint8") % 4
    return _bell(label, shape) * np.ldexp(0.22, octaves).repeat(RUN, axis=1)[:, :columns]


def _octaves(rows: np.ndarray, low: int, high: int) -> np.ndarray:
    """The rows take turns at the powers of two from 2^low to 2^high."""
    return np.ldexp(rows, low + np.arange(len(rows))[:, None] % (high - low + 1))


def _with_outliers(label: str, rows: np.ndarray, size: float) -> np.ndarray:
    """One a row, which a sum or a maximum cannot miss unseen. The first rows have theirs at the ends."""
    count, columns = rows.shape
    places = random_words(label + "/places", (count,)) % columns
    places[:2] = [columns - 1, 0][:count]
    rows[np.arange(count), places] = size * signs(label, (count,))
    return rows


# From a label, rows with an RMS near 1, and eps.
_NORM_ROWS: dict[str, Callable[[str, np.ndarray, float], np.ndarray]] = {
    "gaussian": lambda label, rows, eps: _octaves(rows, -1, 2),
    "outliers": lambda label, rows, eps: _with_outliers(label, rows, 2 * np.sqrt(rows.shape[1])),
    "near-eps": lambda label, rows, eps: _octaves(rows * np.sqrt(eps), -1, 2),
    "off-centre": lambda label, rows, eps: rows + 2,
    "large": lambda label, rows, eps: _octaves(rows, 6, 9),  # squares overflow float16
    "zero": lambda label, rows, eps: rows * 0,
    "below-eps": lambda label, rows, eps: _octaves(rows * eps, -1, 3),  # where eps outside the root would count
}
# From a label, a bell of gates, varied rows for up, and the limit.
_GATE_ROWS: dict[str, Callable[[str, np.ndarray, np.ndarray, float], tuple[np.ndarray, np.ndarray]]] = {
    "gaussian": lambda label, gate, up, limit: (gate, up),
    "past-limit": lambda label, gate, up, limit: (gate * limit, up * limit),
    "outliers": lambda label, gate, up, limit: (np.abs(gate) + 1, _with_outliers(label, up, 60)),
    "tail": lambda label, gate, up, limit: (gate / 2 - 6, up),  # where a tanh cancels
    "large": lambda label, gate, up, limit: (gate * 40, up),  # exp overflows float32 at 89
    "zero": lambda label, gate, up, limit: (gate * 0, up * 0),
    "below-limit": lambda label, gate, up, limit: (gate / 3 - 1.5 * limit, up),  # a gate has no clamp there
    "small": lambda label, gate, up, limit: (gate / 16, _octaves(up, -9, -2)),  # where a floor on the scale counts
}


def row_kinds(producer: Producer) -> list[str]:
    """A user's own function gets those of a norm."""
    return list(_GATE_ROWS if producer.kind == "gate" else _NORM_ROWS)


def joined(producer: Producer, gate: np.ndarray, up: np.ndarray) -> np.ndarray:
    return np.stack([gate, up], axis=-1 if producer.interleaved else -2).reshape(*gate.shape[:-1], -1)


def _rows(label: str, producer: Producer, kind: str, shape: tuple[int, int], eps: float) -> np.ndarray:
    if producer.kind != "gate":
        return _NORM_ROWS[kind](label, _varied(label, shape), eps)
    gate, up = _bell(label + "/gate", shape), _varied(label, shape)
    return joined(producer, *_GATE_ROWS[kind](label, gate, up, producer.limit or USUAL_LIMIT))


def planted(label: str, producer: Producer, kinds: Sequence[str], shape: tuple[int, int], eps: float) -> np.ndarray:
    """x, whose rows take turns at the kinds. A gate's has twice the columns of `shape`."""
    rows, columns = shape
    x = np.empty((rows, columns * producer.inputs_per_output))
    for turn, kind in enumerate(kinds[:rows]):
        part = x[turn :: len(kinds)]
        part[...] = _rows(f"{label}/{kind}", producer, kind, (len(part), columns), eps)
    return x


def stored(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """With bfloat16's precision in any dtype, so that a kernel may begin by casting to it."""
    return values.astype(BF16).astype(np.float32).astype(dtype)


def operands_for(label: str, x: np.ndarray, names: Sequence[str], eps: float) -> dict[str, Any]:
    """x, and those of weight, bias, residual and eps that are named. The residual is about as large as its row."""
    columns = x.shape[-1]
    size = np.ldexp(
        1 + uniform(label + "/weight", (columns,)),
        random_words(label, (-(-columns // RUN),), "uint8").repeat(RUN)[:columns].astype(int) % 4 - 2,
    )
    operands: dict[str, Any] = {
        "weight": stored(np.where(np.arange(columns) % 7 == 3, -size, size), x.dtype),
        "bias": stored(bell(label + "/bias", (columns,)) / 4, x.dtype),
        "eps": eps,
    }
    if "residual" in names:
        rows = x.astype(np.float64).reshape(-1, columns)
        typical = np.nan_to_num(np.median(np.abs(rows[:, :256]), axis=1, keepdims=True), posinf=0)
        operands["residual"] = stored(2 * typical * _bell(label + "/residual", rows.shape), x.dtype).reshape(x.shape)
    return {"x": x} | {name: operands[name] for name in names}


def idle_operands(
    producer: Producer, y: np.ndarray, names: Sequence[str], dtype: np.dtype, eps: float
) -> dict[str, Any]:
    """x and the named operands, on which the producer only scales each row of `y`."""
    if producer.kind == "gate":
        limit = producer.limit or USUAL_LIMIT
        gate = np.full_like(y, min(OPEN_GATE, limit))
        return {"x": stored(joined(producer, gate, np.clip(y / gate - producer.offset, -limit, limit)), dtype)}
    h = np.nan_to_num(4 * y / np.sqrt(np.square(y).mean(axis=-1, keepdims=True)))
    ones, x = np.ones(y.shape[-1]), h / 2 if "residual" in names else h
    arrays = {"x": x, "residual": x, "weight": ones - producer.offset, "bias": 0 * ones}
    return {name: eps if name == "eps" else stored(arrays[name], dtype) for name in ("x", *names)}


def fused_shapes(width: int, *, tall: bool) -> list[tuple[int, int]]:
    """Of y, under blocks of this width: the hidden sizes of real models, for a decode, a batch and a prefill."""
    decode = [(1, 7168), (3, 14336), (7, 2880), (16, 4096 + width), (33, 8192 + 3 * width)]
    prefill = [(512, 1024), (300, 2048 + width), (1031, 512 + 3 * width), (4099, 128 + width)]
    longest = [(2, PAST_16_BITS + 5 * width), (PAST_16_BITS + 3, width)]
    return [*decode, *prefill, *longest[: 1 + tall]]
