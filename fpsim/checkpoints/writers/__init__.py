"""A module for each format that can be written, and the choice among them."""

from fpsim.checkpoints.writers.base import Planned, Writer
from fpsim.checkpoints.writers.compressed_tensors import CompressedTensorsWriter
from fpsim.checkpoints.writers.fp8 import Fp8Writer
from fpsim.checkpoints.writers.modelopt import ModelOptWriter
from fpsim.records import Recipe
from fpsim.records.names import choose

__all__ = ["WRITERS", "Planned", "Writer", "writer_for"]

WRITERS = {writer.name: writer for writer in (CompressedTensorsWriter(), ModelOptWriter(), Fp8Writer())}


def writer_for(to: str | None, recipe: Recipe) -> Writer:
    """The one named; or else the one whose dialect the recipe is, and failing that compressed-tensors."""
    if to is not None:
        return WRITERS[choose("checkpoint format", to, WRITERS)]
    own = (writer for writer in WRITERS.values() if recipe.dialect.removesuffix("-ue8m0") == writer.reader.dialects[0])
    return next(own, WRITERS[CompressedTensorsWriter.name])
