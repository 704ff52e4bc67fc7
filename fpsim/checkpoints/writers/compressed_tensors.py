"""compressed-tensors, as llm-compressor writes it."""

from collections import defaultdict
from collections.abc import Sequence

from fpsim.checkpoints.exporters.base import Settings
from fpsim.checkpoints.exporters.compressed_tensors import FORMATS, CompressedTensors
from fpsim.checkpoints.shards import Slot
from fpsim.checkpoints.writers.base import Planned, Slots, Writer, codes_slot, scale_dtype
from fpsim.records import Scheme

_SCHEMES = ("nvfp4", "mxfp4", "mxfp8-e4m3", "fp8-e4m3fn-tensor", "fp8-e4m3fn-row")


class CompressedTensorsWriter(Writer):
    name, reader = CompressedTensors.name, CompressedTensors
    schemes = (*_SCHEMES, "fp8-e4m3fn-RxC")
    global_divides = True

    def declares_inputs(self, layer: Planned) -> bool:
        if (inputs := layer.inputs) is None:
            return True
        in_groups = inputs.name.startswith("fp8-e4m3fn-1x")
        whole_blocks = layer.shape[1] % (inputs.block[1] or 1) == 0
        return (inputs.name in _SCHEMES or in_groups) and whole_blocks and (layer.static or not inputs.two_level)

    def slots(self, layer: Planned) -> Slots:
        name, scheme = layer.name, layer.scheme
        # float16 would do as well, but for the scales that underflow in it.
        is_narrow = layer.dtype == "BF16" and layer.recipe.dialect == self.name
        scales = Slot(f"{name}.weight_scale", scale_dtype(scheme, "BF16" if is_narrow else "F32"), layer.scales_shape)
        input_ending = "input_global_scale" if layer.inputs and layer.inputs.two_level else "input_scale"
        return Slots(
            codes_slot(layer, "weight_packed" if scheme.element.bits == 4 else "weight"),
            scales._replace(shape=scales.shape or (1,)),
            Slot(f"{name}.weight_global_scale", "F32", (1,)) if scheme.two_level else None,
            Slot(f"{name}.{input_ending}", "F32", (1,)) if layer.static else None,
        )

    def settings(self, layers: Sequence[Planned], exempt: list[str]) -> Settings:
        alike = defaultdict(list)
        for layer in layers:
            alike[layer.scheme, layer.inputs, layer.static].append(layer.name)
        groups = [
            {
                "format": FORMATS[weights.name.partition("-")[0]],
                "targets": names if len(alike) > 1 else ["Linear"],
                "weights": _arguments(weights, "channel") | {"dynamic": False},
                "input_activations": inputs and _arguments(inputs, "token") | {"dynamic": _dynamic(inputs, static)},
                "output_activations": None,
            }
            for (weights, inputs, static), names in alike.items()
        ]
        formats = {str(group["format"]) for group in groups}
        return {
            "quant_method": self.name,
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": exempt,
            "kv_cache_scheme": None,
        }


def _dynamic(inputs: Scheme, static: bool) -> bool | str:
    return "local" if inputs.two_level else not static


def _arguments(scheme: Scheme, by_row: str) -> Settings:
    common = {"num_bits": scheme.element.bits, "type": "float", "symmetric": True}
    if scheme.tiled:
        return common | {"strategy": "block", "block_structure": list(scheme.block)}
    if scheme.block[1] is None:
        return common | {"strategy": "tensor" if scheme.per_tensor else by_row}
    common |= {"strategy": "tensor_group" if scheme.two_level else "group", "group_size": scheme.block[1]}
    narrow = {"nvfp4": "torch.float8_e4m3fn", "mx": "torch.uint8"}.get(scheme.family)
    return common | {"scale_dtype": narrow} if narrow else common
