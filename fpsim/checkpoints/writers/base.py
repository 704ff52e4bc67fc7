"""What the formats that can be written share: a few tensors for each layer, and a config."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from fpsim.checkpoints.exporters.base import Exporter, Settings
from fpsim.checkpoints.shards import Slot
from fpsim.records import Recipe, RecipeLike, Scheme, get_recipe


@dataclass(frozen=True)
class Planned:
    """A layer before its weight is read. `dtype` is its float weight's, and `static` inputs have a stored scale."""

    name: str
    recipe: Recipe
    shape: tuple[int, int]
    dtype: str
    inputs: Scheme | None = None
    static: bool = False

    @property
    def scheme(self) -> Scheme:
        """As stored: NVFP4 in tiles is NVFP4 with a tile's scale repeated for each of its rows."""
        return get_recipe("nvfp4").scheme if self.recipe.scheme.name == "nvfp4-2d" else self.recipe.scheme

    @property
    def scales_shape(self) -> tuple[int, ...]:
        return self.scheme.scales_shape(self.shape)


class Slots(NamedTuple):
    codes: Slot
    scales: Slot
    global_scale: Slot | None = None
    input_scale: Slot | None = None


class Writer:
    name: ClassVar[str]
    reader: ClassVar[type[Exporter]]
    schemes: ClassVar[tuple[str, ...]]  # "fp8-e4m3fn-RxC" stands for tiles of any shape
    global_divides: ClassVar[bool] = False

    def recipe_of(self, recipe: RecipeLike) -> Recipe:
        """A bare scheme gets the arithmetic of this format's own exporter."""
        named = get_recipe(recipe)
        is_bare = not isinstance(recipe, Recipe) and str(recipe).strip().lower() == named.scheme.name
        return self.reader.own_recipe(named.scheme) if is_bare else named

    def holds(self, scheme: Scheme) -> bool:
        return scheme.name in self.schemes or (is_fp8_tile(scheme) and "fp8-e4m3fn-RxC" in self.schemes)

    def check(self, layers: Sequence[Planned]) -> None:
        """Raises ValueError unless the format can hold these weights."""
        for layer in layers:
            if not self.holds(layer.scheme):
                raise ValueError(f"{self.name} cannot hold {layer.scheme} weights; it has {', '.join(self.schemes)}")

    def declares_inputs(self, layer: Planned) -> bool:
        """Whether the config can say that the layer's inputs are as planned."""
        raise NotImplementedError

    def cautions(self, layer: Planned) -> list[str]:
        """What is known to go wrong in loading such a layer."""
        return []

    def slots(self, layer: Planned) -> Slots:
        raise NotImplementedError

    def settings(self, layers: Sequence[Planned], exempt: list[str]) -> Settings:
        """The `quantization_config`."""
        raise NotImplementedError

    def side_files(self, settings: Settings) -> dict[str, Settings]:
        return {}


def is_fp8_tile(scheme: Scheme) -> bool:
    return scheme.name.startswith("fp8-e4m3fn-") and None not in scheme.block and 1 not in scheme.block


def codes_slot(layer: Planned, ending: str = "weight") -> Slot:
    (rows, columns), name = layer.shape, f"{layer.name}.{ending}"
    if layer.scheme.element.bits == 4:
        return Slot(name, "U8", (rows, columns // 2))
    return Slot(name, "F8_E4M3", layer.shape)


def scale_dtype(scheme: Scheme, otherwise: str = "F32") -> str:
    return {"nvfp4": "F8_E4M3", "mx": "U8"}.get(scheme.family, otherwise)


def usual_inputs(weights: Scheme) -> Scheme | None:
    """Those that servers pair with 8-bit weights and that need no calibration. FP4 weights get float inputs."""
    if weights.element.bits == 4:
        return None
    return get_recipe(f"fp8-{weights.element}-1x{weights.block[1]}").scheme if weights.tiled else weights
