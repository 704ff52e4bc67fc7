"""What goes into a checkpoint, whether it comes from files or from a model in memory."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fpsim.checkpoints.shards import Slot
from fpsim.checkpoints.writers import Planned
from fpsim.records import Packed


@dataclass
class Weight:
    """`source` gives rows of the float matrix, or is the weight already quantized.

    `input_scale` is the static one, which `input_divides` or else multiplies. Writing sets `global_scale`.
    """

    layer: Planned
    source: Callable[[slice], np.ndarray] | Packed
    shard: int
    input_scale: np.float32 | None = None
    input_divides: bool = False
    global_scale: np.float32 | None = None


@dataclass
class Copied:
    """A tensor that is stored as it is."""

    slot: Slot
    pieces: Callable[[], Iterable[np.ndarray]]
    shard: int


@dataclass
class Contents:
    """`exempt` are the layers that a loader must build in float, and `companions` the files that go along."""

    config: dict[str, Any]
    weights: list[Weight] = field(default_factory=list)
    copies: list[Copied] = field(default_factory=list)
    exempt: list[str] = field(default_factory=list)
    companions: list[Path] = field(default_factory=list)
    metadata: dict[str, str] = field(default_factory=dict)  # of the shards' headers


def sparing(exempt: list[str], quantized: list[str]) -> list[str]:
    """Loaders take an exempt module to cover the layers below it."""
    above = {name[:end] for name in quantized for end, letter in enumerate(name + ".") if letter == "."}
    return [name for name in dict.fromkeys(exempt) if name not in above]
