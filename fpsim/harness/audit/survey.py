"""One pass over a matrix's codes and scales, which counts what the checks need."""

from dataclasses import dataclass

import numpy as np

from fpsim.codec import code_values
from fpsim.harness.audit.matrix import BAND, SAMPLE_ROWS, Matrix
from fpsim.harness.audit.orders import other_orders

SAMPLE_COLUMNS = 512
# A block's top code is at least this under every rule: 3 in FP4. FP8 loses little until its top is near 2.
_FILLED = {4: 3.0, 8: 2.0}
LEAST_COUNT = 100  # of a code in a sample, for it to be in common use
_NIBBLES = 0x1111_1111_1111_1111
# A large scale means an outlier among small codes, so in the right order the two correlate negatively.
CLEARLY_IN_ORDER = -0.45


@dataclass(frozen=True)
class Order:
    """How scales and codes correlate as stored, and in the order that suits them best."""

    cause: str
    words: str
    stored: float
    best: float
    blocks: int


@dataclass(frozen=True)
class Survey:
    """Under each of `scales`, the blocks that are `dead` (all zero), `thin` (low codes only) and `filled`.

    `rms`, `saturated` and `between` (the shares of the largest code, and of the other nonzero ones) are of a sample, as
    are the `unused_bits` of a byte of FP4 codes.
    """

    scales: np.ndarray
    dead: np.ndarray
    thin: np.ndarray
    filled: np.ndarray
    nan_codes: int
    top_code: int
    rms: float
    rms_if_inverted: float
    saturated: float
    between: float
    unused_bits: int
    order: Order | None

    @property
    def live(self) -> np.ndarray:
        return self.thin + self.filled

    @property
    def blocks(self) -> int:
        return int(self.dead.sum() + self.live.sum())

    @property
    def live_scales(self) -> np.ndarray:
        """The finite, positive ones that are in use."""
        return self.scales[(self.live > 0) & (self.scales > 0) & np.isfinite(self.scales)].astype(np.float64)


def survey(matrix: Matrix) -> Survey:
    states, nan_codes, top_code = (_fp4_states if matrix.per_byte == 2 else _fp8_states)(matrix)
    if (scale_format := matrix.scheme.scale_format) is None:
        scales, counts = matrix.scales.ravel(), [(states.ravel() == state).astype(int) for state in range(3)]
    else:
        scales, counts = code_values(scale_format), _counts_by_byte(matrix.scales, states)
    middle = matrix.rows // 2
    rows = matrix.rows_around(middle if states[middle // matrix.height].any() else _live_row(matrix, states), BAND * 8)
    rows = slice(rows.start, min(rows.stop, rows.start + SAMPLE_ROWS))
    codes = matrix.codes(rows)[:, : SAMPLE_COLUMNS // matrix.per_byte]
    elements = np.nan_to_num(matrix.elements(codes), posinf=0)
    by_row, sizes = matrix.by_row(matrix.scales, rows), np.abs(elements)
    saturated = np.count_nonzero(sizes >= matrix.layer.recipe.element_max) / sizes.size
    rms = _rms(matrix.scaled(elements, by_row))
    return Survey(
        scales,
        counts[0],
        counts[1],
        counts[2],
        nan_codes,
        top_code,
        rms,
        rms_if_inverted=_rms(matrix.scaled(elements, 1 / by_row)) if scale_format is None and rms > 1 else np.inf,
        saturated=saturated,
        between=np.count_nonzero(sizes != 0) / sizes.size - saturated,
        unused_bits=_unused_bits(codes) if matrix.per_byte == 2 else 0,
        order=_order(matrix, rows, sizes),
    )


def _unused_bits(codes: np.ndarray) -> int:
    """Of the magnitudes. Weights with a few levels, such as ternary ones, may lawfully leave some."""
    if not (unused := 0x77 & ~int(np.bitwise_or.reduce(codes, axis=None))):
        return 0
    counts = np.bincount(np.concatenate([codes & 7, codes >> 4 & 7], axis=None), minlength=8)
    return unused if np.count_nonzero(counts > LEAST_COUNT) >= 4 else 0


def _live_row(matrix: Matrix, states: np.ndarray) -> int:
    return int(states.any(axis=1).argmax()) * matrix.height


def _rms(values: np.ndarray) -> float:
    """Of the values that are numbers."""
    total = np.vecdot(values, values).sum(dtype=np.float64)
    if not np.isfinite(total):
        total = np.nansum(np.square(values, dtype=np.float64))
    return float(np.sqrt(total / values.size))


def _counts_by_byte(scales: np.ndarray, states: np.ndarray) -> list[np.ndarray]:
    counts, scales, states = np.zeros(3 * 256, np.int64), scales.ravel(), states.ravel()
    for start in range(0, scales.size, BAND // 8):
        piece = slice(start, start + BAND // 8)
        counts += np.bincount(states[piece].astype(np.uint16) << 8 | scales[piece], minlength=counts.size)
    return list(counts.reshape(3, 256))


def _fp4_states(matrix: Matrix) -> tuple[np.ndarray, int, int]:
    """0, 1 or 2 for each block: dead, thin or filled. Sixteen codes are tested at once, as the nibbles of a word."""
    states, words_a_block = np.empty(matrix.scales.shape, np.uint8), matrix.width // 16
    least_filled = int(np.searchsorted(code_values(matrix.scheme.element)[:8], _FILLED[4]))
    for rows in matrix.bands(2 * BAND):
        codes = matrix.codes(rows)
        if ragged := -codes.shape[1] % (8 * words_a_block):
            codes = np.pad(codes, ((0, 0), (0, ragged)))
        words = codes.view(np.uint64) & np.uint64(7 * _NIBBLES)
        live = words != 0
        words += np.uint64((8 - least_filled) * _NIBBLES)
        words &= np.uint64(8 * _NIBBLES)
        state = live.view(np.uint8) + (words != 0).view(np.uint8)
        states[rows] = np.maximum(state[:, ::2], state[:, 1::2]) if words_a_block == 2 else state
    return states, 0, 0


def _fp8_states(matrix: Matrix) -> tuple[np.ndarray, int, int]:
    """The same, with the number of codes that are no finite number, and the largest magnitude's code."""
    element, starts = matrix.scheme.element, np.arange(0, matrix.columns, matrix.width)
    tops, nan_codes = np.empty((matrix.rows, starts.size), np.uint8), 0
    for rows in matrix.bands():
        codes = matrix.codes(rows)
        magnitudes = codes & 0x7F
        tops[rows] = np.maximum.reduceat(magnitudes, starts, axis=1)
        if element.nan_code == 0x80:
            nan_codes += int(np.count_nonzero(codes == 0x80))
        elif tops[rows].max() > element.max_code:
            nan_codes += int(np.count_nonzero(magnitudes > element.max_code))
    if matrix.height > 1:
        tops = np.maximum.reduceat(tops, np.arange(0, matrix.rows, matrix.height), axis=0)
    least_filled = int(np.searchsorted(code_values(element)[: element.max_code], _FILLED[8]))
    return (tops > 0).view(np.uint8) + (tops >= least_filled).view(np.uint8), nan_codes, int(tops.max())


def _order(matrix: Matrix, rows: slice, sizes: np.ndarray) -> Order | None:
    across = sizes.shape[1] // matrix.width
    if matrix.scheme.scale_format is None or matrix.height > 1 or across < 2:
        return None
    means = sizes[:, : across * matrix.width].reshape(len(sizes), across, -1) @ np.ones(matrix.width, np.float32)

    def correlation(scales: np.ndarray) -> float:
        """Within rows, whose own sizes would only blur it."""
        logs = np.log(matrix.scale_values(scales[rows, :across]))
        usable = (np.isfinite(logs) & (means > 0)).all(axis=1)
        x, y = (z[usable] - z[usable].mean(axis=1, keepdims=True) for z in (logs, means))
        return float(np.nan_to_num(np.vdot(x, y) / np.sqrt(np.vdot(x, x) * np.vdot(y, y))))

    if (stored := correlation(matrix.scales)) < CLEARLY_IN_ORDER:
        return None
    others = (Order(cause, words, stored, correlation(read), means.size) for cause, words, read in other_orders(matrix))
    return min(others, key=lambda order: order.best, default=None)
