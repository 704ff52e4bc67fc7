"""DeepSeek-style FP8, as transformers writes it."""

from collections.abc import Sequence

from fpsim.checkpoints.exporters.base import Settings
from fpsim.checkpoints.exporters.fp8 import Fp8
from fpsim.checkpoints.shards import Slot
from fpsim.checkpoints.writers.base import Planned, Slots, Writer, codes_slot, usual_inputs

_RAGGED = (
    "the tile does not divide their weights, which vLLM takes and transformers cannot dequantize; "
    "for transformers, choose a tile that does, or compressed-tensors"
)


class Fp8Writer(Writer):
    name, reader = Fp8.name, Fp8
    schemes = ("fp8-e4m3fn-RxC",)

    def check(self, layers: Sequence[Planned]) -> None:
        super().check(layers)
        if len({(layer.scheme, _has_exponents(layer)) for layer in layers}) > 1:
            recipes = ", ".join(sorted({layer.recipe.name for layer in layers}))
            raise ValueError(f"{self.name} has one tile and one kind of scale for all layers, and these have {recipes}")

    def declares_inputs(self, layer: Planned) -> bool:
        return layer.inputs == usual_inputs(layer.scheme)

    def cautions(self, layer: Planned) -> list[str]:
        sides = zip(layer.shape, layer.scheme.block, strict=True)
        return [_RAGGED] if any(side and size > side and size % side for size, side in sides) else []

    def slots(self, layer: Planned) -> Slots:
        dtype = "F8_E8M0" if _has_exponents(layer) else "F32"
        return Slots(codes_slot(layer), Slot(f"{layer.name}.weight_scale_inv", dtype, layer.scales_shape))

    def settings(self, layers: Sequence[Planned], exempt: list[str]) -> Settings:
        return {
            "quant_method": self.name,
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": list(layers[0].scheme.block),
            **({"scale_fmt": "ue8m0"} if _has_exponents(layers[0]) else {}),
            "modules_to_not_convert": exempt,
        }


def _has_exponents(layer: Planned) -> bool:
    return layer.recipe.dialect.endswith("ue8m0")
