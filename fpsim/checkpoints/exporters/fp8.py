"""DeepSeek-style FP8, which transformers writes too. Despite its name, `weight_scale_inv` multiplies."""

from functools import cached_property

from fpsim.checkpoints.exporters.base import Declared, Exporter
from fpsim.checkpoints.exporters.fitting import FP8_DTYPES
from fpsim.checkpoints.names import Patterns
from fpsim.records import Recipe, Scheme


class Fp8(Exporter):
    name = method = "fp8"
    dialects = ("transformers",)
    marks = ("_scale_inv",)
    # A stack of experts is a parameter itself, with no `.weight`.
    codes = (".weight", "")
    scales = (".weight_scale_inv", ".weight_scale", ".scale", "_scale_inv")
    input_scales = (".input_scale", ".activation_scale")
    exempts_head = True

    @cached_property
    def exempt(self) -> Patterns:
        keys = ("modules_to_not_convert", "ignored_layers")
        return Patterns([entry for key in keys for entry in self.settings.get(key) or ()])

    @property
    def declares_kv_scales(self) -> bool:
        return self.settings.get("kv_cache_scheme") == "static"

    def layer_names(self) -> set[str]:
        """Scales and masks may be bytes too, but only FP8 is a stack."""
        names = super().layer_names()
        return {name for name in names if name not in self.tensors or self.tensors[name].dtype in FP8_DTYPES}

    def declared(self, name: str) -> list[Declared]:
        if not self.settings:
            return []
        if self.packs_in_int8(name):
            return [Declared("mxfp4")]
        block = self.settings.get("weight_block_size")
        element = "e5m2" if self.settings.get("fmt") == "e5m2" else "e4m3fn"
        scheme = "fp8-{}-{}x{}".format(element, *block) if block else f"fp8-{element}-tensor"
        static = self.settings.get("activation_scheme") == "static"
        return [Declared(scheme, static, power_of_two=self.settings.get("scale_fmt") == "ue8m0")]

    def packs_in_int8(self, name: str) -> bool:
        expert_dtype = self.settings.get("expert_dtype", self.files.config.get("expert_dtype"))
        return expert_dtype == "fp4" and ".experts." in name

    def recipe_of(self, scheme: Scheme) -> Recipe:
        rounds_up = scheme.family == "fp8" and self.settings.get("scale_fmt") == "ue8m0"
        return Recipe(scheme, "transformers-ue8m0") if rounds_up else super().recipe_of(scheme)
