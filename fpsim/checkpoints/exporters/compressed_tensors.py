"""compressed-tensors, which llm-compressor writes."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np

from fpsim.checkpoints.exporters.base import Declared, Exporter, Settings
from fpsim.checkpoints.flaws import Flaw
from fpsim.checkpoints.names import Patterns, fused_name
from fpsim.checkpoints.stored import Stored

# By the start of a scheme's name.
FORMATS = {
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
    "mxfp8": "mxfp8-quantized",
    "fp8": "float-quantized",
}


class CompressedTensors(Exporter):
    name = method = "compressed-tensors"
    dialects = ("compressed-tensors",)
    marks = (".weight_packed", ".weight_global_scale")
    codes = (".weight_packed", ".weight")
    global_scales = (".weight_global_scale",)
    input_scales = (".input_global_scale", ".input_scale")
    extras = (".weight_zero_point", ".input_zero_point", ".weight_shape", ".weight_g_idx")

    @cached_property
    def exempt(self) -> Patterns:
        return Patterns(self.settings.get("ignore"), below=False)

    @property
    def declares_kv_scales(self) -> bool:
        scheme = self.settings.get("kv_cache_scheme")
        return bool(scheme and not scheme.get("dynamic"))

    @property
    def transforms(self) -> list[str]:
        reordered = any(group["weights"].get("actorder") for group in self._groups)
        return [
            name for name, done in (("GPTQ", reordered), ("rotation", self.settings.get("transform_config"))) if done
        ]

    @cached_property
    def _groups(self) -> list[Settings]:
        return [group for group in (self.settings.get("config_groups") or {}).values() if group.get("weights")]

    @cached_property
    def _targets(self) -> list[tuple[Patterns | None, Declared]]:
        """A class, such as Linear, is None: the files do not say what class a layer has."""
        found: list[tuple[Patterns | None, Declared]] = []
        for group in self._groups:
            classes = [target for target in group["targets"] if target.isidentifier() and target[0].isupper()]
            found.append((None if classes else Patterns(group["targets"]), declaration(group)))
        return found

    def declared(self, name: str) -> list[Declared]:
        """As in loaders, a group that names the layer comes before one that is for its class."""
        if named := [one for names, one in self._targets if names and names.names(name)]:
            return named
        return [one for names, one in self._targets if not names or names.match(name) or names.match(fused_name(name))]

    def foreign_format(self, name: str) -> str | None:
        if (kind := super().foreign_format(name)) or (groups := self.part(name, (".weight_g_idx",))) is None:
            return kind
        return "groups that weight_g_idx reorders" if (np.diff(groups.read().ravel()) < 0).any() else None

    def input_scale(self, name: str) -> Stored | None:
        """Loaders look for one name with NVFP4 inputs, and for the other with the rest."""
        static = [one.inputs for one in self.declared(name) if one.static_inputs]
        endings = tuple(".input_global_scale" if inputs == "nvfp4" else ".input_scale" for inputs in static)
        return self.part(name, endings or self.input_scales)

    def config_flaws(self) -> Iterator[Flaw]:
        yield from super().config_flaws()
        uncompressed = self.settings.get("quantization_status") in ("initialized", "calibration", "frozen")
        weights = (self.part(name, self.codes) for name in self.layer_names())
        if uncompressed and all(weight.is_float for weight in weights if weight):
            raise ValueError(f"{self.files.source} was saved without compression, so its weights are still floats")
        for group in self._groups:
            declared = declaration(group)
            for stated in {group.get("format"), self.settings.get("format")} & set(FORMATS.values()):
                if not declared.foreign and stated != FORMATS[declared.scheme.partition("-")[0]]:
                    yield Flaw("config", "config.json", f"its format is {stated}, and a group is of {declared.scheme}")


def declaration(group: Settings) -> Declared:
    """Of one of the config_groups."""
    weights, inputs = group["weights"], group.get("input_activations")
    if weights.get("type", "int") != "float":
        return Declared(_scheme(weights), foreign=True)
    static = bool(inputs and inputs.get("dynamic", False) in (False, "local"))
    return Declared(_scheme(weights), static, not inputs, inputs=_scheme(inputs) if inputs else None)


def _scheme(arguments: Settings) -> str:
    bits, size, strategy = arguments["num_bits"], arguments.get("group_size"), arguments.get("strategy")
    if arguments.get("type", "int") != "float":
        return f"{bits}-bit integers"
    if bits == 4:
        return {16: "nvfp4", 32: "mxfp4"}.get(size or 0, f"FP4 in groups of {size}")
    if bits != 8:
        return f"{bits}-bit floats"
    if strategy == "block":
        return "fp8-e4m3fn-{}x{}".format(*arguments["block_structure"])
    if strategy == "group":
        return "mxfp8-e4m3" if size == 32 else f"fp8-e4m3fn-1x{size}"
    return "fp8-e4m3fn-row" if strategy in ("channel", "token") else "fp8-e4m3fn-tensor"
