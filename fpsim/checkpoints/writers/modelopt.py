"""The format of NVIDIA's Model Optimizer."""

from collections.abc import Sequence

from fpsim.checkpoints.exporters.base import Settings
from fpsim.checkpoints.exporters.modelopt import SIDE_FILE, ModelOpt
from fpsim.checkpoints.shards import Slot
from fpsim.checkpoints.writers.base import Planned, Slots, Writer, codes_slot, scale_dtype

# By the schemes of the weights and of the inputs, and whether the inputs have a static scale.
_ALGORITHMS = {
    ("nvfp4", "nvfp4", True): "NVFP4",
    ("nvfp4", None, False): "W4A16_NVFP4",
    ("mxfp4", None, False): "W4A16_MXFP4",
    ("mxfp8-e4m3", "mxfp8-e4m3", False): "MXFP8",
    ("fp8-e4m3fn-tensor", "fp8-e4m3fn-tensor", True): "FP8",
    ("fp8-e4m3fn-row", "fp8-e4m3fn-row", False): "FP8_PER_CHANNEL_PER_TOKEN",
    ("fp8-e4m3fn-128x128", None, False): "FP8_PB_WO",
}


class ModelOptWriter(Writer):
    name, reader = ModelOpt.name, ModelOpt
    schemes = tuple(dict.fromkeys(weights for weights, _, _ in _ALGORITHMS))

    def declares_inputs(self, layer: Planned) -> bool:
        return _algorithm(layer) is not None

    def slots(self, layer: Planned) -> Slots:
        name, scheme, shape = layer.name, layer.scheme, layer.scales_shape
        if scheme.tiled:
            shape = (shape[0], 1, shape[1], 1)
        elif scheme.block == (1, None):
            shape = shape[:1]
        return Slots(
            codes_slot(layer),
            Slot(f"{name}.weight_scale", scale_dtype(scheme), shape),
            Slot(f"{name}.weight_scale_2", "F32", ()) if scheme.two_level else None,
            Slot(f"{name}.input_scale", "F32", ()) if layer.static else None,
        )

    def settings(self, layers: Sequence[Planned], exempt: list[str]) -> Settings:
        entries = {layer.name: _entry(layer) for layer in layers}
        settings = entries[layers[0].name]
        if any(entry != settings for entry in entries.values()):
            settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": entries}
        return {"quant_method": self.name, "producer": {"name": self.name}, **settings, "ignore": exempt}

    def side_files(self, settings: Settings) -> dict[str, Settings]:
        repeated = {key: settings[key] for key in ("quant_algo", "group_size", "quantized_layers") if key in settings}
        quantization = repeated | {"kv_cache_quant_algo": None, "exclude_modules": settings["ignore"]}
        return {SIDE_FILE: {"producer": settings["producer"], "quantization": quantization}}


def _algorithm(layer: Planned) -> str | None:
    return _ALGORITHMS.get((layer.scheme.name, layer.inputs.name if layer.inputs else None, layer.static))


def _entry(layer: Planned) -> Settings:
    width = layer.scheme.block[1]
    return {"quant_algo": _algorithm(layer)} | ({"group_size": width} if width else {})
