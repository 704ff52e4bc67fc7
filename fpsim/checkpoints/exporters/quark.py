"""AMD's Quark."""

from fnmatch import fnmatchcase
from functools import cached_property

from fpsim.checkpoints.exporters.base import Declared, Exporter, Settings
from fpsim.checkpoints.names import Patterns


class Quark(Exporter):
    name = method = "quark"
    dialects = ("quark",)
    marks = (".input_scale_2", "_proj.output_scale")
    global_scales = (".weight_scale_2",)
    input_scales = (".input_scale_2", ".input_scale")
    extras = (".output_scale", ".weight_zero_point")

    @cached_property
    def exempt(self) -> Patterns:
        return Patterns(self.settings.get("exclude"))

    @property
    def declares_kv_scales(self) -> bool:
        return bool(self.settings.get("kv_cache_quant_config"))

    @property
    def transforms(self) -> list[str]:
        return [str(algorithm.get("name")) for algorithm in self.settings.get("algo_config") or ()]

    def declared(self, name: str) -> list[Declared]:
        by_name = self.settings.get("layer_quant_config") or {}
        entries = (
            [by_name[name]] if name in by_name else [by_name[key] for key in self._globs if fnmatchcase(name, key)]
        )
        by_class = (self.settings.get("layer_type_quant_config") or {}).values()
        entries = entries or [self.settings.get("global_quant_config"), *by_class]
        return [_declaration(entry) for entry in entries if entry and entry.get("weight")]

    @cached_property
    def _globs(self) -> list[str]:
        return [key for key in self.settings.get("layer_quant_config") or {} if "*" in key]


def _stages(spec: Settings | list[Settings] | None) -> list[Settings]:
    """NVFP4 has a second stage, which quantizes the first one's scales."""
    return spec if isinstance(spec, list) else [spec] if spec else []


def _declaration(entry: Settings) -> Declared:
    weight, inputs = _stages(entry["weight"])[0], _stages(entry.get("input_tensors"))
    dtype, size = weight.get("mx_element_dtype") or weight["dtype"], weight.get("group_size")
    if dtype == "fp4":
        scheme = {16: "nvfp4", 32: "mxfp4"}.get(size or 0, f"FP4 in groups of {size}")
    elif (element := {"fp8_e4m3": "e4m3fn", "fp8_e5m2": "e5m2"}.get(dtype)) is None:
        return Declared(f"{dtype} (integers)" if "int" in dtype else dtype, foreign=True)
    elif weight["qscheme"] == "per_group":
        scheme = f"mxfp8-{element.removesuffix('fn')}" if size == 32 else f"fp8-{element}-1x{size}"
    elif weight["qscheme"] == "per_block":
        scheme = "fp8-{}-{}x{}".format(element, *weight["block_size"])
    else:
        scheme = f"fp8-{element}-{'row' if weight['qscheme'] == 'per_channel' else 'tensor'}"
    return Declared(scheme, any(not stage.get("is_dynamic") for stage in inputs), not inputs)
