"""Judging one part of a model against the reference, where GPTQ, smoothing and rotation are healthy."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import median

import numpy as np

from fpsim.checkpoints.flaws import Flaw
from fpsim.checkpoints.names import is_embedding, parent, part_of
from fpsim.checkpoints.stored import Stored
from fpsim.harness.audit.causes import CAUSES
from fpsim.harness.audit.comparison import Error, dialects_of, error_of
from fpsim.harness.audit.evidence import Evidence
from fpsim.harness.audit.fits import Fit, fit
from fpsim.harness.audit.matrix import Matrix
from fpsim.harness.audit.reference import Reference
from fpsim.harness.audit.undoing import BETTER, ROUNDING, SHRINKAGE, Named, Suspect

RELATED = 6.0  # dB, or a cosine of 0.87. GPTQ gives 14 dB and more
FAR_BELOW = 8.0  # dB under the median of its part
BELOW_ROUNDING = 3.0  # the same, where most of its part is the reference's, plainly rounded
UNCHANGED = 40.0  # dB, which a float keeps through any change of dtype
FLOAT_SAMPLE = 1 << 18  # elements


@dataclass
class Compared:
    """`fit` is given where the matrix is further off than rounding explains, and `fault` where one restores it."""

    name: str
    bits: int
    error: Error
    dialects: list[str] = field(default_factory=list)
    fit: Fit | None = None
    fault: Named | None = None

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
            if len(tensor.shape) == 2 and is_embedding(parent(name)) and (pair := self._samples(name, tensor)):
                # A rotation may follow the removal of each row's mean.
                lengths = [np.linalg.norm(x, axis=1, keepdims=True) for x in pair]
                if fit(*pair).both < RELATED and fit(*lengths).plain > 30:
                    return True
        return False

    def _samples(self, name: str, tensor: Stored) -> tuple[np.ndarray, np.ndarray] | None:
        """The first rows of a float tensor and of its original, as matrices."""
        original = self.reference.find(name, None, tensor.shape)
        if original is None or original.shape != tensor.shape or not tensor.size:
            return None
        rows = slice(0, max(1, FLOAT_SAMPLE * (tensor.shape or (1,))[0] // tensor.size))
        ours, theirs = np.atleast_1d(tensor.read())[rows], original.reader()(rows)
        if original.transposed and not self.model.files.is_gguf:  # both are stored the same way
            theirs = original.source.read()[rows]  # type: ignore[union-attr]
        return ours.astype(np.float32).reshape(len(ours), -1), theirs.astype(np.float32).reshape(len(ours), -1)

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
        compared = Compared(matrix.name, bits, error := error_of(matrix, read))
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
        return compared

    def judge(
        self, compared: list[Compared], floats: dict[str, Stored], flaws: dict[str, Flaw], evidence: Evidence
    ) -> None:
        """Settles `flaws`, which the files alone gave, and adds to them."""
        norms_changed = self._judge_floats(floats, evidence)
        for one in compared:
            known = flaws.get(one.name)
            if known and CAUSES[known.cause].inferred and one.fit is None:
                del flaws[one.name]
            elif one.fault and (known is None or CAUSES[known.cause].inferred):
                if one.fault[0] == "row-order" and self.model.files.is_gguf and "attn_" in one.name:
                    evidence.decline("its rows are in another order, as llama.cpp's converter may mean", one.name)
                else:
                    flaws[one.name] = Flaw(one.fault[0], one.name, one.fault[1])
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
            levels[one.name] = (one.fit.both if smoothed and one.fit else one.error.sqnr), smoothed
        usual = {
            bits: median(levels[one.name][0] for one in sound if one.bits == bits) for bits in {o.bits for o in sound}
        }
        is_rounded = 2 * sum(bool(one.dialects) for one in sound) > len(sound) and not self.model.exporter.transforms
        for one in sound:
            least = min(usual[one.bits], ROUNDING[one.bits]) - (BELOW_ROUNDING if is_rounded else FAR_BELOW)
            if detail := self._unexplained(one, *levels[one.name], least, evidence):
                flaws[one.name] = Flaw("unexplained", one.name, detail)

    def _unexplained(self, one: Compared, level: float, smoothed: bool, least: float, evidence: Evidence) -> str | None:
        if one.fit is None:
            return None
        is_far, stray = level < max(RELATED, least), one.error.stray_rows
        if self.rotated:
            evidence.decline("rotated, so the reference's weights say nothing of them", one.name)
        elif smoothed and not is_far:
            evidence.remark("smoothed: they are the reference's, with columns or rows rescaled", one.name)
        elif one.has_row_factors or (one.has_column_factors and one.fit.both > one.fit.plain + BETTER):
            return f"its SQNR is {one.error.sqnr:.1f} dB; rows or columns are rescaled, and nothing makes up for it"
        elif is_far and not one.dialects:
            return f"its SQNR is {one.error.sqnr:.1f} dB"
        elif stray and not one.dialects:
            return f"{len(stray):,} of its rows are far worse than the rest, the first being {stray[0]}"
        elif not one.dialects:
            evidence.remark("further from the reference than rounding goes, as after GPTQ or training", one.name)
        return None

    def _judge_floats(self, floats: dict[str, Stored], evidence: Evidence) -> bool:
        """Tells whether a vector, such as a norm's weight, has changed."""
        changed = False
        for name, tensor in floats.items():
            if (pair := self._samples(name, tensor)) is None:
                original = self.reference.find(name, None, tensor.shape)
                if original is not None and sorted(original.shape) != sorted(tensor.shape) and not self._is_gguf:
                    shapes = f"it is {list(tensor.shape)}, and the reference's {list(original.shape)}"
                    evidence.flaws.append(Flaw("shape", name, shapes))
            elif not np.array_equal(*pair) and (found := fit(*pair)).plain < UNCHANGED:
                changed |= len(tensor.shape) == 1
                if len(tensor.shape) > 1 and found.both < RELATED and not self.rotated and not self._is_gguf:
                    evidence.flaws.append(Flaw("unexplained", name, f"its SQNR is {found.plain:.1f} dB, in float"))
                else:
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
