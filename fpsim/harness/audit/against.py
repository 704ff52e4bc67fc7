"""Judging one part of a model against the reference, where GPTQ, smoothing and rotation are healthy."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod
from statistics import median

import numpy as np

from fpsim.checkpoints.flaws import Flaw
from fpsim.checkpoints.names import is_embedding, parent, part_of
from fpsim.checkpoints.stored import Stored
from fpsim.harness.audit.causes import CAUSES
from fpsim.harness.audit.comparison import Error, dialects_of, error_of
from fpsim.harness.audit.evidence import Evidence
from fpsim.harness.audit.fits import Fit, column_factors, decibels, fit
from fpsim.harness.audit.matrix import Matrix
from fpsim.harness.audit.reference import Original, Reference
from fpsim.harness.audit.undoing import BETTER, ROUNDING, SHRINKAGE, Named, Suspect
from fpsim.harness.audit.weights import LEAST_RMS
from fpsim.harness.core.severity import MINOR

RELATED = 6.0  # dB, or a cosine of 0.87. GPTQ gives 14 dB and more
FAR_BELOW = 8.0  # dB under the median of its part
BELOW_ROUNDING = 3.0  # the same, where most of its part is the reference's, plainly rounded
UNCHANGED = 40.0  # dB, which a float keeps through any change of dtype
FLUSHED = 2.0**-24  # but for values that float16 makes zero, as those of unused tokens may be
FLOAT_BAND = 1 << 18  # elements

Pair = tuple[np.ndarray, np.ndarray]


@dataclass
class Compared:
    """`fit` is given where the matrix is further off than rounding explains, and `fault` where one restores it.

    The fit is of a sample. Where it finds factors, `rescaled` is the error of every weight under them.
    """

    name: str
    bits: int
    error: Error
    has_float_original: bool
    dialects: list[str] = field(default_factory=list)
    fit: Fit | None = None
    fault: Named | None = None
    rescaled: Error | None = None

    @property
    def has_column_factors(self) -> bool:
        return self.fit is not None and max(RELATED, self.fit.constant + 1) < self.fit.both <= self.fit.columns + BETTER

    @property
    def has_row_factors(self) -> bool:
        return self.fit is not None and self.fit.both > max(RELATED, self.fit.columns + BETTER)


class Comparer:
    def __init__(self, reference: Reference) -> None:
        self.reference, self.model = reference, reference.model
        self.rotated = self._is_rotated()

    def _is_rotated(self) -> bool:
        """By the config, or by an embedding whose rows have kept their lengths and nothing else."""
        if any(word in name.lower() for name in self.model.exporter.transforms for word in ("rot", "quarot", "spin")):
            return True
        for name, tensor in self.model.floats.items():
            if len(tensor.shape) == 2 and is_embedding(parent(name)) and (pair := self._first_rows(tensor)):
                # A rotation may follow the removal of each row's mean.
                lengths = [np.linalg.norm(x, axis=1, keepdims=True) for x in pair]
                if fit(*pair).both < RELATED and fit(*lengths).plain > 30:
                    return True
        return False

    def _first_rows(self, tensor: Stored) -> Pair | None:
        original = self.reference.find(tensor.name, None, tensor.shape)
        return next(_bands(tensor, None, original), None) if original and original.shape == tensor.shape else None

    def compare(self, matrix: Matrix, evidence: Evidence) -> Compared | None:
        layer, bits = matrix.layer, matrix.scheme.element.bits
        place = layer.name, matrix.expert if layer.stacked else None, matrix.shape
        if (original := self.reference.find(*place)) is None:
            return None
        if original.shape != matrix.shape:
            shapes = f"it is {list(matrix.shape)}, and the reference's {list(original.shape)}"
            evidence.flaws.append(Flaw("shape", matrix.name, shapes))
            return None
        read = original.reader()
        compared = Compared(matrix.name, bits, error := error_of(matrix, read), isinstance(original.source, Stored))
        if not np.isfinite(error.signal):
            evidence.decline("the reference holds NaN or infinity there", matrix.name)
            return None
        if error.sqnr > RELATED:
            compared.dialects = dialects_of(matrix, read, error)
        if error.sqnr >= ROUNDING[bits] and not error.stray_rows and abs(error.gain - 1) < SHRINKAGE:
            return compared
        row = error.worst_row if error.stray_rows and error.sqnr >= ROUNDING[bits] else matrix.rows // 2
        suspect = Suspect(matrix, read, row)
        compared.fit, compared.fault = suspect.fit, suspect.fault()
        if compared.fault is None and suspect.fit.both < RELATED and not self.rotated:
            compared.fault = suspect.mix_up(self.reference.neighbours(*place))
        if compared.fault is None and (compared.has_column_factors or compared.has_row_factors):
            compared.rescaled = error_of(matrix, read, column_factors(suspect.original, suspect.weights))
        return compared

    def judge(
        self, compared: list[Compared], floats: dict[str, Stored], flaws: dict[str, Flaw], evidence: Evidence
    ) -> None:
        """Settles `flaws`, which the files alone gave, and adds to them."""
        norms_changed = self._judge_floats(floats, evidence)
        for one in compared:
            self._settle(one, flaws, evidence)
        sound = [one for one in compared if one.name not in flaws and one.fault is None]
        by_columns = {parent(one.name) for one in sound if one.has_column_factors}
        by_rows = {parent(one.name) for one in sound if one.has_row_factors}
        declared = bool(self.model.exporter.transforms) and "GPTQ" not in self.model.exporter.transforms
        levels = {}
        for one in sound:
            # Smoothing moves a factor from one tensor to another, so something else must have changed too.
            if one.has_row_factors:
                smoothed = parent(one.name) in by_columns
            else:
                smoothed = one.has_column_factors and (norms_changed or declared or parent(one.name) in by_rows)
            level = min(one.fit.both, one.rescaled.sqnr) if smoothed and one.fit and one.rescaled else one.error.sqnr
            levels[one.name] = level, smoothed
        usual = {
            bits: median(levels[one.name][0] for one in sound if one.bits == bits) for bits in {o.bits for o in sound}
        }
        is_rounded = 2 * sum(bool(one.dialects) for one in sound) > len(sound) and not self.model.exporter.transforms
        for one in sound:
            least = min(usual[one.bits], ROUNDING[one.bits]) - (BELOW_ROUNDING if is_rounded else FAR_BELOW)
            if detail := self._unexplained(one, *levels[one.name], least, evidence):
                flaws[one.name] = Flaw("unexplained", one.name, detail)

    def _settle(self, one: Compared, flaws: dict[str, Flaw], evidence: Evidence) -> None:
        """A quantized reference may have the same fault, so it excuses none. A minor flaw hides no major one."""
        known = CAUSES[flaws[one.name].cause] if one.name in flaws else None
        is_minor = known is not None and known.severity == MINOR
        if known and known.inferred and one.fit is None and one.has_float_original:
            del flaws[one.name]
        elif one.fault and (known is None or known.inferred or is_minor):
            if one.fault[0] == "row-order" and self._is_gguf and "attn_" in one.name:
                evidence.decline("its rows are in another order, as llama.cpp's converter may mean", one.name)
            else:
                flaws[one.name] = Flaw(one.fault[0], one.name, one.fault[1])
        elif is_minor and one.error.sqnr < 0 and one.rescaled is None and not self.rotated:  # worse than zeros
            flaws[one.name] = Flaw("unexplained", one.name, f"its SQNR is {one.error.sqnr:.1f} dB")

    def _unexplained(self, one: Compared, level: float, smoothed: bool, least: float, evidence: Evidence) -> str | None:
        if one.fit is None:
            return None
        is_far = level < max(RELATED, least)
        stray = (one.rescaled if smoothed and one.rescaled else one.error).stray_rows
        if self.rotated:
            evidence.decline("rotated, so the reference's weights say nothing of them", one.name)
        elif smoothed and (is_far or stray):
            return _far_worse(stray) if stray else f"its SQNR is {level:.1f} dB, with smoothing allowed for"
        elif smoothed:
            evidence.remark("smoothed: they are the reference's, with columns or rows rescaled", one.name)
        elif one.has_row_factors or (one.has_column_factors and one.fit.both > one.fit.plain + BETTER):
            return f"its SQNR is {one.error.sqnr:.1f} dB; rows or columns are rescaled, and nothing makes up for it"
        elif is_far and not one.dialects:
            return f"its SQNR is {one.error.sqnr:.1f} dB"
        elif stray and not one.dialects:
            return _far_worse(stray)
        elif not one.dialects:
            evidence.remark("further from the reference than rounding goes, as after GPTQ or training", one.name)
        return None

    def _judge_floats(self, floats: dict[str, Stored], evidence: Evidence) -> bool:
        """Tells whether a vector, such as a norm's weight, has changed."""
        changed = False
        for name, tensor in floats.items():
            for expert, original in self.reference.find_float(tensor):
                shape = tensor.shape[expert is not None :]
                if original.shape == shape:
                    changed |= self._judge_float(tensor, expert, original, evidence) and len(tensor.shape) == 1
                elif self._is_gguf or sorted(original.shape) == sorted(shape):
                    evidence.decline("floats with other axes than the reference's", name)
                    break
                else:
                    shapes = f"it is {list(shape)}, and the reference's {list(original.shape)}"
                    evidence.flaws.append(Flaw("shape", name, shapes))
        return changed

    def _judge_float(self, tensor: Stored, expert: int | None, original: Original, evidence: Evidence) -> bool:
        """Tells whether it has changed."""
        name = tensor.name if expert is None else f"{tensor.name}[{expert}]"
        must_be_related = len(original.shape) > 1 and not self.rotated and not self._is_gguf
        changed, done = False, 0
        for ours, theirs in _bands(tensor, expert, original):
            first, done, error = done, done + len(ours), ours - theirs
            sqnr = decibels(float(np.vdot(theirs, theirs)), float(np.vdot(error, error)))
            if sqnr >= UNCHANGED or np.array_equal(ours, theirs) or np.abs(error).max() < FLUSHED:
                continue
            changed = True
            if not must_be_related:
                break
            if (lost := np.flatnonzero(~ours.any(axis=1) & (np.abs(theirs).max(axis=1) > LEAST_RMS))).size:
                detail = f"its row {first + lost[0]:,} is zero, unlike the reference's"
            elif sqnr < RELATED and fit(ours, theirs).both < RELATED:
                detail = f"its SQNR is {sqnr:.1f} dB in rows {first:,} to {done - 1:,}"
            else:
                continue
            evidence.flaws.append(Flaw("unexplained", name, f"{detail}, in float"))
            return True
        if changed:
            evidence.remark("floats that differ from the reference's", name)
        return changed

    @property
    def _is_gguf(self) -> bool:
        """llama.cpp's converter reshapes and recomputes some floats."""
        return self.model.files.is_gguf

    def absences(self, evidence: Evidence) -> Iterator[Flaw]:
        """Where a part has tensors that the reference lacks, those that seem missing may only have been renamed."""
        lacking, extra = self.reference.unmatched()
        if self.model and set(self.model) <= set(extra):
            raise ValueError(f"{self.reference.original.files.source} has none of the model's quantized layers")
        for name in extra:
            evidence.decline("not in the reference", name)
        renamed = {part_of(name).rpartition(".")[2] for name in extra if name in self.model}
        for name in lacking:
            if self.reference.has_no_name_here(name) or part_of(name).rpartition(".")[2] in renamed:
                evidence.decline("in the reference only, unless under another name", name)
            else:
                yield Flaw("missing-tensor", name, "the reference has it")


def _far_worse(rows: list[int]) -> str:
    return f"{len(rows):,} of its rows are far worse than the rest, the first being {rows[0]}"


def _bands(tensor: Stored, expert: int | None, original: Original) -> Iterator[Pair]:
    """Rows of a float tensor and of its original, as matrices."""
    count, *rest = original.shape or (1,)
    readers, step = (Original("", tensor, expert).reader(), original.reader()), max(1, FLOAT_BAND // (prod(rest) or 1))
    for start in range(0, count if tensor.size else 0, step):
        ours, theirs = (read(slice(start, min(start + step, count))).astype(np.float32) for read in readers)
        yield ours.reshape(len(ours), -1), theirs.reshape(len(ours), -1)
