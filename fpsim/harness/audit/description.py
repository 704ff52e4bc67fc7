"""What a model is, in a few lines."""

from collections import Counter
from statistics import median
from typing import Any

from fpsim.checkpoints import Checkpoint
from fpsim.checkpoints.layers import Layer
from fpsim.checkpoints.names import patterns
from fpsim.records.layouts import ROW_MAJOR


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def describe(checkpoint: Checkpoint) -> list[tuple[str, str]]:
    """Each line with its label."""
    exporter, layers = checkpoint.exporter, checkpoint.layers.values()
    made = " ".join(str(word) for word in (exporter.name, exporter.version) if word)
    lines = [("exporter", ", with ".join([made, *exporter.transforms]))]
    for words, count in Counter(map(_convention, layers)).most_common():
        lines.append(("weights", f"{counted(count, 'layer')} in {words}"))
    if checkpoint.unreadable:
        lines.append(("weights", f"{counted(len(checkpoint.unreadable), 'layer')} that cannot be read"))
    inputs = list(dict.fromkeys(filter(None, (_inputs(checkpoint, layer) for layer in layers))))
    if kv_scales := exporter.kv_scales():
        inputs.append(f"KV cache scales in {counted(len(kv_scales), 'module')}")
    if inputs:
        lines.append(("inputs", "; ".join(inputs)))
    matrices = [name.removesuffix(".weight") for name, tensor in checkpoint.floats.items() if len(tensor.shape) > 1]
    vectors = counted(len(checkpoint.floats) - len(matrices), "vector")
    return [*lines, ("in float", f"{patterns(matrices)}, and {vectors}" if matrices else vectors)]


def _convention(layer: Layer) -> str:
    value = "code * scale"
    if layer.global_scale is not None:
        value += " / global scale" if layer.recipe.global_divides else " * global scale"
    order = "" if layer.layout == ROW_MAJOR else f", scales {layer.layout.words}"
    return f"{layer.recipe.scheme}: {value}{order}"


def _inputs(checkpoint: Checkpoint, layer: Layer) -> str | None:
    if layer.input_scale is not None:
        return f"static scales, which {'divide' if layer.recipe.global_divides else 'multiply'}"
    declared = checkpoint.exporter.declared(layer.name)
    if not declared or not checkpoint.exporter.fuses or any(one.static_inputs for one in declared):
        return None
    return "float" if all(one.weight_only for one in declared) else "quantized at run time"


def dialects_in(layers: list[dict[str, Any]]) -> dict[str, int]:
    """The fewest that cover the layers which have any, with the number that each is the first to cover."""
    left, cover = [layer["dialects"] for layer in layers if layer["dialects"]], {}
    while left:
        dialect, cover[dialect] = Counter(name for names in left for name in names).most_common(1)[0]
        left = [names for names in left if dialect not in names]
    return cover


def against_reference(layers: list[dict[str, Any]]) -> list[tuple[str, str]]:
    compared = [layer for layer in layers if layer["sqnr_db"] is not None]
    lines = []
    for scheme in dict.fromkeys(layer["scheme"] for layer in compared):
        same = [layer for layer in compared if layer["scheme"] == scheme]
        figures, worst = [layer["sqnr_db"] for layer in same], min(same, key=lambda layer: layer["sqnr_db"])
        spread = f"SQNR {min(figures):.1f} to {max(figures):.1f} dB, median {median(figures):.1f}"
        lines.append(("error", f"{scheme}: {spread}; least in {worst['name']}"))
    shares = [f"{name} for {count:,}" for name, count in dialects_in(layers).items()]
    sampled = f"{', '.join(shares)} of {len(compared):,} matrices, bit for bit on a band of rows"
    return [*lines, ("dialect", sampled if shares else "none gives the bytes from the reference's weights")]
