"""Why a matrix is far from its original. A fault is named only if undoing it brings the weights back."""

from collections.abc import Iterable, Iterator
from itertools import islice
from math import log2

import numpy as np

from fpsim.harness.audit.comparison import Rows
from fpsim.harness.audit.fits import Fit, fit
from fpsim.harness.audit.matrix import BAND, Matrix
from fpsim.harness.audit.orders import other_orders
from fpsim.harness.audit.reference import Original
from fpsim.records.packing import pack_nibbles, unpack_nibbles

# By the bits of an element, in dB: the least that plain rounding gives, and the least that counts as restored.
ROUNDING, RESTORED = {4: 17.0, 8: 30.0}, {4: 12.0, 8: 20.0}
BETTER = 3.0  # dB: half the error
SHRINKAGE = 0.06  # rounding and clipping give a fitted gain of 0.96 to 1
MOST_NEIGHBOURS = 300
SAME = 0.9  # a cosine

Named = tuple[str, str]  # a cause, and the detail


class Suspect:
    """A sample of a matrix's rows, beside the reference's."""

    def __init__(self, matrix: Matrix, original: Rows, row: int) -> None:
        self.matrix, self.read_original = matrix, original
        self.rows = matrix.rows_around(row, 2 * BAND)
        self.codes, self.by_row = matrix.codes(self.rows), matrix.by_row(matrix.scales, self.rows)
        self.original = original(self.rows).astype(np.float32)
        self.elements = matrix.elements(self.codes)
        self.weights = matrix.scaled(self.elements, self.by_row)
        self.fit = fit(self.weights, self.original)
        self.restored = RESTORED[matrix.scheme.element.bits]

    def fault(self) -> Named | None:
        """Of the matrix's own bytes."""
        if np.count_nonzero(self.weights) < 0.1 * np.count_nonzero(self.original) and self.fit.plain < BETTER:
            return "zero-collapse", f"{np.mean(self.weights == 0):.0%} of its weights are zero, unlike the reference's"
        if self._is_truncated():
            return "truncated", "no weight is larger than the reference's"
        if self._is_off_by_a_factor(self.fit):
            return self._factor()
        undone = [(fit(weights, self.original), cause, how) for cause, how, weights in self._undoings()]
        for measure in ("constant", "both"):  # the second for a model that was smoothed too
            before = getattr(self.fit, measure)
            best, cause, how = max(undone, key=lambda one: getattr(one[0], measure), default=(self.fit, "", ""))
            if (after := getattr(best, measure)) >= max(self.restored, before + BETTER):
                also = f", over a factor of {best.gain:.4g}" if self._is_off_by_a_factor(best) else ""
                return cause, f"{how} takes the SQNR from {self.fit.plain:.1f} to {after:.1f} dB{also}"
        return None

    def _is_off_by_a_factor(self, found: Fit) -> bool:
        """A small factor gains little, so it counts only if factors for rows and columns gain next to nothing more."""
        gained, more = found.constant - found.plain, found.both - found.constant
        is_small = gained > 1 and more < gained / 4 and abs(found.gain - 1) > SHRINKAGE
        # Other faults shrink weights too, so a factor near 1 must leave no more error than rounding does.
        least = ROUNDING[self.matrix.scheme.element.bits] if 0.6 < found.gain < 1.6 else self.restored
        return found.constant >= least and more < BETTER and (gained >= BETTER or is_small)

    def _factor(self) -> Named:
        matrix, gain = self.matrix, self.fit.gain
        restores = f"takes the SQNR from {self.fit.plain:.1f} to {self.fit.constant:.1f} dB"
        detail = f"dividing by {gain:.4g} {restores}"
        if gain < 0:
            return "constant-factor", detail
        if matrix.global_scale is not None and abs(log2(gain / matrix.multiplier**2)) < 0.1 < abs(log2(gain)):
            return "global-inverted", f"it is {matrix.global_scale:g}, and its reciprocal {restores}"
        if matrix.scheme.family == "nvfp4" and matrix.multiplier == 1 and gain > 16:
            return "global-dropped", detail
        if "fnuz" in matrix.scheme.element.name and abs(log2(gain) + 1) < 0.1:
            return "fn-as-fnuz", f"doubling the scales {restores}"
        if matrix.scheme.scale_format is None and (self.by_row == 1).all():
            return "missing-scales", f"every scale is exactly 1, and {detail}"
        if matrix.scheme.scale_format is None and (np.abs(np.log2(gain / self.by_row) + self.by_row - 127) < 0.1).all():
            return "exponents-as-numbers", f"decoding them {restores}"
        if matrix.scheme.scale_format is None and (np.abs(np.log2(gain / self.by_row**2)) < 0.1).all():
            return "scales-inverted", f"taking their reciprocals {restores}"
        if matrix.scheme.family == "mx" and abs(log2(gain) - (octaves := round(log2(gain)))) < 0.1:
            return "constant-factor", f"every exponent is {abs(octaves)} too {'low' if gain < 1 else 'high'}: {detail}"
        return "constant-factor", detail

    def _is_truncated(self) -> bool:
        sizes, due = np.abs(self.weights), np.abs(self.original)
        shrunk = (sizes <= due * (1 + 2**-7)).all() and np.mean(sizes < due * (1 - 2**-7)) > 0.5
        return bool(shrunk and self.fit.gain > 0.7 and np.mean(sizes > due * (1 - 2**-6)) > 0.01)

    def _undoings(self) -> Iterator[tuple[str, str, np.ndarray]]:
        matrix = self.matrix
        if matrix.per_byte == 2 and matrix.columns % matrix.width == 0:
            for how, codes in self._other_packings():
                yield "nibble-order", how, matrix.scaled(matrix.elements(codes), self.by_row)
        for cause, words, scales in other_orders(matrix):
            yield cause, f"reading them as {words}", matrix.scaled(self.elements, matrix.by_row(scales, self.rows))
        if matrix.scheme.scale_format is None:
            yield "scales-inverted", "taking their reciprocals", matrix.scaled(self.elements, 1 / self.by_row)
            yield "exponents-as-numbers", "decoding them", matrix.scaled(self.elements, np.exp2(self.by_row - 127))

    def _other_packings(self) -> Iterator[tuple[str, np.ndarray]]:
        codes, half = unpack_nibbles(self.codes, self.matrix.columns), self.matrix.width // 2
        orders = {
            "swapping the nibbles of each byte": codes.reshape(-1, 2)[:, ::-1],
            "exchanging the halves of each block, which swaps ggml's nibbles,": codes.reshape(-1, 2, half)[:, ::-1],
            "reading a byte as elements half a block apart": codes.reshape(-1, half, 2).swapaxes(1, 2),
            "reading a byte as neighbouring elements": codes.reshape(-1, 2, half).swapaxes(1, 2),
            "reversing the nibbles of each 32-bit word": codes.reshape(-1, 8)[:, ::-1],
            "reversing the bytes of each 32-bit word": codes.reshape(-1, 4, 2)[:, ::-1],
        }
        return ((how, pack_nibbles(order.reshape(codes.shape))) for how, order in orders.items())

    def mix_up(self, neighbours: Iterable[Original]) -> Named | None:
        """Sound bytes, of something else than was meant."""
        matrix, few = self.matrix, slice(self.rows.start, min(self.rows.start + 8, self.rows.stop))
        weights = np.nan_to_num(self.weights[: few.stop - few.start])
        for other in islice(neighbours, MOST_NEIGHBOURS):
            if _cosines(weights.reshape(1, -1), other.reader()(few).reshape(1, -1)).item() > SAME:
                return "exchanged", f"it matches the reference's {other.name}"
        nearest, columns = [], []
        for rows in matrix.bands():
            band = self.read_original(rows)
            nearest.append(_cosines(weights, band))
            columns.append(band[:, few].astype(np.float32))
        if matrix.rows == matrix.columns and (np.diag(_cosines(weights, np.concatenate(columns).T)) > SAME).all():
            return "transposed", "its rows are the reference's columns"
        cosines = np.concatenate(nearest, axis=1)
        moved = np.flatnonzero(np.diag(cosines[:, few]) < SAME)
        if moved.size and (cosines.max(axis=1) > SAME).all():
            return "row-order", f"its row {few.start + moved[0]} is the reference's row {cosines[moved[0]].argmax()}"
        return None


def _cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Of each row of one with each of the other."""
    a, b = a.astype(np.float32), b.astype(np.float32)
    return np.nan_to_num(a @ b.T / np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=1)))
