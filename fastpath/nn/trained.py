"""What a saved layer ran with, where its format has no words for it: dialects, and scales the way that they went."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fastpath.checkpoints.contents import Weight
from fastpath.nn.packed import PackedLinear
from fpsim.checkpoints.files import Files
from fpsim.checkpoints.folders import RECIPES_FILE
from fpsim.checkpoints.shards import write_json

FORMAT_VERSION = 1


class Entry(NamedTuple):
    recipe: str
    global_scale: float | None
    input_recipe: str
    input_amax: float | None = None
    input_global_scale: float | None = None


def static_inputs(layer: Any) -> tuple[Tensor | None, Tensor | None]:
    """The amax and the global scale; a layer has one at most."""
    if isinstance(layer, PackedLinear):
        return layer.stored("input_amax"), layer.stored("input_global_scale")
    return getattr(layer, "input_amax", None), None


def entry_of(layer: Any, weight: Weight) -> Entry:
    """Once the weight has been written."""
    recipe = weight.layer.recipe
    name = recipe.name.replace(recipe.scheme.name, weight.layer.scheme.name)
    global_scale, amax, input_scale = (
        None if x is None else x.item() for x in (weight.global_scale, *static_inputs(layer))
    )
    return Entry(name, global_scale, layer.input_recipe, amax, input_scale)


def write(folder: Path, entries: dict[str, Entry]) -> None:
    layers = {name: entry._asdict() for name, entry in entries.items()}
    write_json(folder / RECIPES_FILE, {"format_version": FORMAT_VERSION, "layers": layers})


def read(files: Files) -> dict[str, Entry]:
    """Nothing, for a checkpoint that `save` did not write."""
    if not (document := files.json_beside(RECIPES_FILE)):
        return {}
    if (version := document.get("format_version")) != FORMAT_VERSION:
        raise ValueError(f"{RECIPES_FILE} has format_version {version}, and this fpsim reads {FORMAT_VERSION}")
    try:
        return {name: Entry(**entry) for name, entry in document["layers"].items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"the {RECIPES_FILE} of {files.source} is malformed: {error!r}") from None
