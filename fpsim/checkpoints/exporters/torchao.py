"""torchao's safetensors, whose header describes each weight."""

import json
from collections.abc import Iterator
from functools import cached_property

from fpsim.checkpoints.exporters.base import Declared, Exporter, Settings
from fpsim.checkpoints.flaws import Flaw
from fpsim.checkpoints.names import Patterns
from fpsim.records.layouts import ROW_MAJOR, SWIZZLED, ScaleLayout


class Torchao(Exporter):
    name = method = "torchao"
    dialects = ("torchao", "torchao-rceil")
    marks = ("._weight_qdata",)
    codes = ("._weight_qdata",)
    scales = ("._weight_scale",)
    global_scales = ("._weight_per_tensor_scale",)
    input_scales = ("._weight_act_per_tensor_scale",)
    fuses = builds_from_config = False

    @cached_property
    def exempt(self) -> Patterns:
        return Patterns(self.settings.get("modules_to_not_convert"))

    def _described(self, name: str) -> Settings:
        try:
            return json.loads(self.files.metadata.get(f"{name}.weight", "{}"))
        except ValueError as error:
            raise ValueError(f"{self.files.source}: the header's entry for {name} is not JSON: {error}") from None

    def layer_names(self) -> set[str]:
        """The header may describe a weight whose tensors are all gone."""
        described = (key.removesuffix(".weight") for key in self.files.metadata if key.endswith(".weight"))
        return super().layer_names() | {name for name in described if self._described(name).get("_tensor_data_names")}

    def declared(self, name: str) -> list[Declared]:
        described, codes = self._described(name), self.part(name, self.codes)
        if (kind := described.get("_type")) == "NVFP4Tensor":
            size = described["_data"].get("block_size", 16)
            static = "act_per_tensor_scale" in described["_tensor_data_names"]
            return [Declared("nvfp4" if size == 16 else f"nvfp4 in groups of {size}", static)]
        if kind == "Float8Tensor" and codes is not None:
            block, element = tuple(described["_data"]["block_size"][-2:]), self.element(name, codes)
            whole = {codes.shape[-2:]: "tensor", (1, codes.shape[-1]): "row"}
            return (
                [Declared(f"fp8-{element}-{whole.get(block) or '{}x{}'.format(*block)}")] if element != "e2m1" else []
            )
        return [Declared(f"integers ({kind})", foreign=True)] if "Int" in str(kind) else []

    def layout(self, name: str) -> ScaleLayout:
        if described := self._described(name):
            return SWIZZLED if described["_data"].get("is_swizzled_scales") else ROW_MAJOR
        codes, scales = self.part(name, self.codes), self.part(name, self.scales)
        reshaped = codes and scales and not scales.is_float and codes.shape[:-1] != scales.shape[:-1]
        return SWIZZLED if reshaped else ROW_MAJOR

    def needs_global_scale(self, name: str) -> bool:
        return "per_tensor_scale" in self._described(name).get("_tensor_data_names", ())

    def config_flaws(self) -> Iterator[Flaw]:
        yield from super().config_flaws()
        stated = json.dumps(self.settings.get("quant_type", ""))
        families = [family for family in ("NVFP4", "Float8") if family in stated]
        for name in sorted(self.layer_names()):
            if not (kind := self._described(name).get("_type")):
                yield Flaw("config", name, "the header does not describe it, so torchao cannot rebuild it")
            elif families and kind.removesuffix("Tensor") in {"NVFP4", "Float8"} - set(families):
                yield Flaw("config", name, f"it is a {kind}, and the config says {families[0]}")
