"""An account of a checkpoint that was written."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from fpsim.checkpoints.names import patterns
from fpsim.checkpoints.writers import Planned


@dataclass
class Written:
    """`in_float` and `cautions` map a reason to the layers that it is about."""

    folder: Path
    format: str
    nbytes: int = 0
    layers: list[Planned] = field(default_factory=list)
    in_float: dict[str, list[str]] = field(default_factory=dict)
    cautions: dict[str, list[str]] = field(default_factory=dict)
    carried: list[str] = field(default_factory=list)
    left_behind: list[str] = field(default_factory=list)

    def caution(self, sentence: str, name: str) -> None:
        self.cautions.setdefault(sentence, []).append(name)

    def lines(self) -> list[str]:
        kinds = Counter(f"{layer.recipe}, with {inputs_in_words(layer)} inputs" for layer in self.layers)
        rows = [("weights", f"{count:,} layer{'' if count == 1 else 's'} in {kind}") for kind, count in kinds.items()]
        rows += [("in float", f"{patterns(names)}: {reason}") for reason, names in self.in_float.items()]
        rows.append(("carried", ", ".join(self.carried) or "no tokenizer or other file"))
        if self.left_behind:
            rows.append(("not copied", f"{', '.join(self.left_behind)}: other weights"))
        rows += [("caution", f"{patterns(names)}: {sentence}") for sentence, names in self.cautions.items()]
        heading = f"wrote {self.folder}: {self.format}, {self.nbytes / 1e6:,.1f} MB"
        return [heading, *(f"  {label:<10} {text}" for label, text in rows)]

    def __str__(self) -> str:
        return "\n".join(self.lines())


def inputs_in_words(layer: Planned) -> str:
    return "float" if layer.inputs is None else f"{'static' if layer.static else 'dynamic'} {layer.inputs}"
