"""An audit, cut into parts that need nothing of each other: the structure, and each block of the model."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from threading import Event, Lock
from typing import Any

import numpy as np

from fpsim.checkpoints import Checkpoint
from fpsim.checkpoints.files import Source, open_files
from fpsim.checkpoints.flaws import Flaw
from fpsim.checkpoints.layers import Layer
from fpsim.checkpoints.names import leaf, natural, parent, part_of
from fpsim.checkpoints.stored import FLOATS, Stored
from fpsim.harness.audit import weights
from fpsim.harness.audit.against import Compared, Comparer
from fpsim.harness.audit.evidence import Evidence
from fpsim.harness.audit.matrix import Matrix
from fpsim.harness.audit.reference import Reference
from fpsim.harness.audit.side_scales import input_scale_flaws
from fpsim.harness.audit.structure import examine_structure
from fpsim.harness.audit.survey import survey
from fpsim.harness.audit.weights import Weight

STRUCTURE = "structure"
MOST_THREADS = 8  # beyond which they only wait for the interpreter


class Auditor:
    """Raises ValueError if the model cannot be audited. Only headers are read until a part is examined."""

    def __init__(self, model: Source, reference: Source | None = None) -> None:
        self.checkpoint = checkpoint = Checkpoint(open_files(model))
        if not checkpoint and not checkpoint.exporter.settings:
            raise ValueError(f"{model} has no FP4 or FP8 weights; `fpsim compare` and `quantize` take float models")
        self.reference = None if reference is None else str(reference)
        self._comparer, self._absences = None, Evidence()
        if reference is not None:
            with np.errstate(all="ignore"):
                self._comparer = Comparer(Reference(checkpoint, Checkpoint(open_files(reference))))
            self._absences.flaws += self._comparer.absences(self._absences)
        self._layers: dict[str, list[Layer]] = defaultdict(list)
        self._floats: dict[str, dict[str, Stored]] = defaultdict(dict)
        for name, layer in checkpoint.layers.items():
            self._layers[part_of(name)].append(layer)
        for name, tensor in checkpoint.floats.items():
            self._floats[part_of(name)][name] = tensor
        self._with_input_scales = {layer.recipe for layer in checkpoint.layers.values() if layer.input_scale}
        self.parts = [STRUCTURE, *sorted({*self._layers, *self._floats}, key=natural)]

    def examine_all(self, show: Callable[[int, int], None] = lambda done, total: None) -> list[Evidence]:
        """Every part, on several threads. `show` is told of the bytes done and of the whole."""
        layers, floats = self.checkpoint.layers.values(), self.checkpoint.floats.values()
        total = sum(layer.codes.nbytes for layer in layers) + sum(tensor.nbytes for tensor in floats)
        done, lock, stopped = 0, Lock(), Event()

        def advance(nbytes: int) -> None:
            nonlocal done
            if stopped.is_set():
                raise InterruptedError
            with lock:
                done += nbytes
                show(done, max(total, 1))

        with ThreadPoolExecutor(min(os.cpu_count() or 1, MOST_THREADS)) as threads:
            try:
                return list(threads.map(lambda part: self.examine(part, advance), self.parts))
            finally:
                stopped.set()

    def examine(self, part: str, advance: Callable[[int], None] = lambda nbytes: None) -> Evidence:
        with np.errstate(all="ignore"):
            return self._examine_structure() if part == STRUCTURE else self._examine_weights(part, advance)

    def _examine_structure(self) -> Evidence:
        evidence = examine_structure(self.checkpoint)
        if not self.checkpoint and not evidence.flaws:
            evidence.flaws.append(Flaw("config", "config.json", "it describes a quantization, and no weight has one"))
        evidence.absorb(self._absences)
        return evidence

    def _examine_weights(self, part: str, advance: Callable[[int], None]) -> Evidence:
        evidence, read, compared = Evidence(), [], {}
        for layer in self._layers.get(part, ()):
            evidence.flaws += input_scale_flaws(self.checkpoint, layer, layer.recipe in self._with_input_scales)
            for matrix in (Matrix(layer, expert) for expert in range(layer.experts)):
                read.append(Weight(matrix.name, layer, matrix.global_scale, matrix.multiplier, survey(matrix)))
                if self._comparer and (one := self._comparer.compare(matrix, evidence)):
                    compared[matrix.name] = one
                advance(layer.codes.nbytes // layer.experts)
        floats = self._floats.get(part, {})
        for tensor in floats.values():
            evidence.flaws += _nonfinite(tensor, self._is_parameter(tensor))
            advance(tensor.nbytes)

        exporter = self.checkpoint.exporter
        flaws = weights.judge(read, exporter, evidence)
        if self._comparer:
            self._comparer.judge(list(compared.values()), floats, flaws, evidence)
        unequal = list(weights.unequal_global_scales(read, flaws))
        evidence.flaws += [*flaws.values(), *(unequal if exporter.fuses else ())]
        for flaw in () if exporter.fuses else unequal:
            evidence.remark("unequal global scales in a group, which is sound unless a loader fuses it", flaw.name)
        evidence.layers = [_figures(weight, compared.get(weight.name)) for weight in read]
        return evidence

    def _is_parameter(self, tensor: Stored) -> bool:
        """GPT-2 calls its mask a bias too, but that has no weight beside it."""
        name, checkpoint = tensor.name, self.checkpoint
        if leaf(name) == "bias":
            return parent(name) in checkpoint or f"{parent(name)}.weight" in checkpoint.files.tensors
        return leaf(name) == "weight" or ".experts." in name


def _nonfinite(tensor: Stored, is_parameter: bool) -> Iterator[Flaw]:
    """A buffer may be a mask or a limit, and hold infinity."""
    dtype = np.dtype(FLOATS[tensor.dtype])
    unsigned = np.dtype(f"u{dtype.itemsize}")
    least = int(np.array(np.inf, dtype).view(unsigned)) + (not is_parameter)
    magnitudes = (piece.view(unsigned) << 1 for piece in tensor.pieces(1 << 20))
    if count := sum(np.count_nonzero(piece >= 2 * least) for piece in magnitudes if piece.max() >= 2 * least):
        yield Flaw("nan-codes", tensor.name, f"{count:,} values, in {dtype.name}")


def _figures(weight: Weight, compared: Compared | None) -> dict[str, Any]:
    """The scales are the least and the greatest in use, with the global scale applied."""
    scales = weight.survey.live_scales * weight.multiplier
    usable = scales.size and 0 < scales.min() <= scales.max() < np.inf
    return {
        "name": weight.name,
        "scheme": weight.layer.recipe.scheme.name,
        "scales": [float(scales.min()), float(scales.max())] if usable else None,
        "sqnr_db": compared and round(compared.error.sqnr, 2),
        "dialects": compared.dialects if compared else [],
    }
