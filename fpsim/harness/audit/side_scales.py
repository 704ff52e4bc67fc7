"""The static scales of inputs and of the KV cache, which can be seen to be there and usable, and no more."""

from collections.abc import Iterator

import numpy as np

from fpsim.checkpoints import Checkpoint
from fpsim.checkpoints.flaws import Flaw
from fpsim.checkpoints.layers import Layer
from fpsim.checkpoints.names import leaf, parent
from fpsim.checkpoints.stored import Stored

_TINY = float(np.finfo(np.float32).tiny)


def _unusable(scale: Stored) -> str | None:
    """A subnormal scale has an infinite reciprocal, or is flushed to zero."""
    if not scale.is_float or not scale.size:
        return f"{leaf(scale.name)} is {scale}"
    values = scale.read().astype(np.float64).ravel()
    wrong = values[~((values >= _TINY) & (values <= 1 / _TINY))]
    return f"{leaf(scale.name)} is {wrong[0]:g}" if wrong.size else None


def input_scale_flaws(checkpoint: Checkpoint, layer: Layer, others_have_them: bool) -> Iterator[Flaw]:
    """Where no config speaks, as in GGUF, a layer is held to the `others` of its scheme."""
    declared = [one for one in checkpoint.exporter.declared(layer.name) if not one.foreign]
    for scale in filter(None, (layer.input_scale, checkpoint.exporter.part(layer.name, (".pre_quant_scale",)))):
        if detail := _unusable(scale):
            yield Flaw("input-scale-invalid", layer.name, detail)
    if layer.input_scale is not None:
        return
    if declared and all(one.static_inputs for one in declared):
        yield Flaw("input-scale-missing", layer.name, "it has none, and the config says that its inputs have one")
    elif not declared and others_have_them:
        yield Flaw("input-scale-missing", layer.name, "it has none, and other layers of its scheme do")


def kv_scale_flaws(checkpoint: Checkpoint) -> Iterator[Flaw]:
    exporter, found = checkpoint.exporter, checkpoint.exporter.kv_scales()
    for module, pair in found.items():
        if len(pair) == 1:
            yield Flaw("kv-scale-lone", module, f"it has only {leaf(next(iter(pair.values())).name)}")
        for detail in dict.fromkeys(filter(None, map(_unusable, pair.values()))):
            yield Flaw("kv-scale-invalid", module, detail)
    if found or exporter.declares_kv_scales:
        why = "other attention modules have them" if found else "the config says that the cache is quantized"
        # A vision tower has no cache, so only modules named like those with scales are held to them.
        stems = {module.partition(".layers.")[0] for module in found}
        for name in checkpoint:
            module = parent(name)
            is_alike = not stems or module.partition(".layers.")[0] in stems
            if leaf(name) in ("k_proj", "qkv_proj") and module not in found and is_alike:
                yield Flaw("kv-scale-missing", module, f"it has none, and {why}")
