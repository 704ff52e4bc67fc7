"""What exporters share: a layer is a few tensors named after it, and a config says what to expect of them."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from fpsim.checkpoints.exporters import fitting
from fpsim.checkpoints.files import Files
from fpsim.checkpoints.flaws import Flaw, Unreadable
from fpsim.checkpoints.layers import Layer
from fpsim.checkpoints.names import Patterns
from fpsim.checkpoints.stored import Stored
from fpsim.records import Recipe, Scheme, get_recipe
from fpsim.records.layouts import ROW_MAJOR, ScaleLayout

Settings = dict[str, Any]

_KV_SCALE = re.compile(
    r"(?P<module>.*?)\.(?:(?:[kv]_proj\.)?(?P<own>kv|k|v)_scale|(?P<output>[kv])_proj\.output_scale)"
)


@dataclass(frozen=True)
class Declared:
    """What a config says of a layer. `scheme` is ours, or the words for a `foreign` one."""

    scheme: str
    static_inputs: bool = False
    weight_only: bool = False
    foreign: bool = False
    power_of_two: bool = False
    inputs: str | None = None  # their scheme, where the config names one of its own


class Exporter:
    """As it stands, this reads a file with no config whose tensors have the commonest names."""

    name: ClassVar[str] = "no named exporter"
    method: ClassVar[str] = ""  # the config's quant_method
    dialects: ClassVar[tuple[str, ...]] = ()  # a layer gets the first that its scheme has
    marks: ClassVar[tuple[str, ...]] = ()
    # The endings of the names of a layer's tensors.
    codes: ClassVar[tuple[str, ...]] = (".weight",)
    scales: ClassVar[tuple[str, ...]] = (".weight_scale",)
    global_scales: ClassVar[tuple[str, ...]] = ()
    input_scales: ClassVar[tuple[str, ...]] = (".input_scale",)
    extras: ClassVar[tuple[str, ...]] = ()
    layer_class: ClassVar[type[Layer]] = Layer
    fuses: ClassVar[bool] = True  # whether its loaders fuse q/k/v and gate/up
    builds_from_config: ClassVar[bool] = True  # whether they take every layer that it does not exempt for quantized
    exempts_head: ClassVar[bool] = False  # whether lm_head stays in float without the config's saying so

    def __init__(self, files: Files, settings: Settings) -> None:
        self.files, self.settings, self.tensors = files, settings, files.tensors

    @staticmethod
    def quantization_config(files: Files) -> Settings | None:
        places = (files.config, files.config.get("text_config") or {})
        found = (place.get(key) for place in places for key in ("quantization_config", "compression_config"))
        return next(filter(None, found), None)

    @classmethod
    def settings_in(cls, files: Files) -> Settings | None:
        """The config, if it is this exporter's."""
        settings = cls.quantization_config(files) or {}
        return settings if str(settings.get("quant_method")).lower().replace("_", "-") == cls.method else None

    @property
    def version(self) -> str | None:
        return self.settings.get("version")

    @cached_property
    def exempt(self) -> Patterns:
        """The layers that the config leaves in float."""
        return Patterns(())

    @property
    def declares_kv_scales(self) -> bool:
        return False

    @property
    def transforms(self) -> list[str]:
        """What the config says was done to the weights besides rounding."""
        return []

    def declared(self, name: str) -> list[Declared]:
        """All that the config could mean for a layer that it does not exempt."""
        return []

    def config_flaws(self) -> Iterator[Flaw]:
        if self.files.config and not self.settings and self.layer_names():
            yield Flaw("config", "config.json", "it has no quantization_config, and the weights are quantized")

    def part(self, name: str, endings: tuple[str, ...]) -> Stored | None:
        return next((self.tensors[name + ending] for ending in endings if name + ending in self.tensors), None)

    def parts_of(self, name: str) -> list[Stored]:
        endings = (*self.codes, *self.scales, *self.global_scales, *self.input_scales, *self.extras)
        return [self.tensors[name + ending] for ending in endings if name + ending in self.tensors]

    def layer_names(self) -> set[str]:
        """Of all that have codes or weight scales. A bare `.scale` may be a norm's."""
        names = set()
        for name, tensor in self.tensors.items():
            endings = self.codes if fitting.may_be_codes(tensor) else ()
            for ending in (*self.scales, *self.global_scales, *endings):
                if name.endswith(ending) and ending != ".scale":
                    names.add(name.removesuffix(ending))
                    break
        return names

    def kv_scales(self) -> dict[str, dict[str, Stored]]:
        """For each attention module that has any, its "k" and "v" scales."""
        found: dict[str, dict[str, Stored]] = defaultdict(dict)
        for name, tensor in self.tensors.items():
            if name.endswith("_scale") and (named := _KV_SCALE.fullmatch(name)):
                found[named["module"]] |= dict.fromkeys(named["own"] or named["output"], tensor)
        return dict(found)

    def foreign_format(self, name: str) -> str | None:
        codes, declared = self.part(name, self.codes), self.declared(name)
        if codes is None or codes.dtype in fitting.FP8_DTYPES:
            return None
        if codes.dtype in ("I16", "I32", "I64") or (codes.dtype == "I8" and not self.packs_in_int8(name)):
            return next((one.scheme for one in declared if one.foreign), "integers")
        return declared[0].scheme if declared and all(one.foreign for one in declared) else None

    def packs_in_int8(self, name: str) -> bool:
        return False

    def element(self, name: str, codes: Stored) -> str:
        return fitting.FP8_DTYPES.get(codes.dtype, "e2m1")

    def shape(self, name: str, codes: Stored) -> tuple[int, ...]:
        row_bytes = codes.nbytes * codes.shape[-1] // codes.size
        return (*codes.shape[:-1], row_bytes * (2 if self.element(name, codes) == "e2m1" else 1))

    def layout(self, name: str) -> ScaleLayout:
        return ROW_MAJOR

    def input_scale(self, name: str) -> Stored | None:
        return self.part(name, self.input_scales)

    def needs_global_scale(self, name: str) -> bool:
        return True

    @classmethod
    def own_recipe(cls, scheme: Scheme) -> Recipe:
        own = (dialect for dialect in cls.dialects if dialect in scheme.all_dialects)
        return Recipe(scheme, next(own, scheme.dialects[0]))

    def recipe_of(self, scheme: Scheme) -> Recipe:
        return self.own_recipe(scheme)

    def layer(self, name: str) -> Layer:
        """Raises Unreadable if a tensor is missing, or they fit no scheme."""
        codes, scales = self.part(name, self.codes), self.part(name, self.scales)
        if codes is None:
            raise Unreadable(Flaw("missing-tensor", name, "it has scales, and its weight is missing"))
        if codes.is_float:
            raise Unreadable(Flaw("config", name, f"its weight is {codes}, and yet it has scales"))
        if scales is None:
            self._require_known_names(name, codes)
            raise Unreadable(Flaw("missing-scales", name, f"its weight is {codes}, and it has no {self.scales[0][1:]}"))
        if not codes.size or len(shape := self.shape(name, codes)) not in (2, 3):
            raise Unreadable(Flaw("shape", name, f"its weight is {codes}, which is no matrix or stack of matrices"))
        declared = [one.scheme for one in self.declared(name) if not one.foreign]
        scheme = fitting.scheme_of(name, self.element(name, codes), shape, scales, self.layout(name), declared)
        scheme, global_scale = self._with_global_scale(name, scheme, shape)
        recipe, input_scale = self.recipe_of(scheme), self.input_scale(name)
        return self.layer_class(name, recipe, shape, codes, scales, global_scale, input_scale, self.layout(name))

    def _require_known_names(self, name: str, codes: Stored) -> None:
        """Scales under a name that is not known here are not missing."""
        for other in (f"{name}.scale_weight", f"{name}.scales", f"{name}.SCB", f"{codes.name}.absmax"):
            if other in self.tensors:
                raise ValueError(f"{self.files.source} is from an unknown exporter, which names scales like {other}")

    def _with_global_scale(self, name: str, scheme: Scheme, shape: tuple[int, ...]) -> tuple[Scheme, Stored | None]:
        if scheme.family != "nvfp4":
            return scheme, None
        if (stored := self.part(name, self.global_scales)) is None:
            if self.needs_global_scale(name):
                raise Unreadable(Flaw("global-dropped", name, "the tensor of its global scale is missing"))
            return get_recipe("nvfp4-1level").scheme, None
        if not stored.is_float or stored.size not in (1, *shape[:-2]):
            raise Unreadable(Flaw("shape", name, f"its global scale is {stored}, for a weight of {list(shape)}"))
        return scheme, stored

    def disagreements(self, layer: Layer) -> Iterator[Flaw]:
        """Between the config and a layer's tensors."""
        if not self.settings:
            return
        declared, scheme = self.declared(layer.name), layer.recipe.scheme
        if self.exempt.match(layer.name):
            yield Flaw("config", layer.name, f"it is stored in {scheme}, and the config leaves it in float")
        elif declared and not any(fitting.is_alike(one.scheme, scheme) for one in declared):
            yield Flaw("config", layer.name, f"it is stored in {scheme}, and the config says {declared[0].scheme}")
        elif not declared and self.fuses:
            yield Flaw("config", layer.name, f"it is stored in {scheme}, and no group of the config covers it")
