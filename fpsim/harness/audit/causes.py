"""Each cause that an audit can report, by the key that a `Flaw` gives."""

from typing import NamedTuple

from fpsim.harness.core.severity import MAJOR, MINOR


class Meaning(NamedTuple):
    """`fault` is the suite's class where one fits. A cause that is `inferred` yields to a reference that agrees."""

    fault: str
    sentence: str
    severity: str = MAJOR
    inferred: bool = False


CAUSES = {
    # From the headers.
    "config": Meaning("config", "The config is at odds with the tensors."),
    "mixed-group": Meaning("config", "Layers that loaders fuse are in different formats, which vLLM refuses."),
    "index": Meaning("index", "The index is at odds with the shards."),
    "shape": Meaning("shape", "A tensor's shape does not fit its layer."),
    "scale-dtype": Meaning("wrong-format", "Scales are stored in a type that their weight's format does not have."),
    "missing-tensor": Meaning("missing-tensor", "Tensors of the model are missing."),
    "missing-scales": Meaning("scale-dropped", "Quantized weights have lost their scales."),
    # From the scales of inputs and of the KV cache.
    "input-scale-missing": Meaning("input-scale", "Static input scales are missing, and may load as 0 or garbage."),
    "input-scale-invalid": Meaning("input-scale", "Static input scales cannot be divided by."),
    "kv-scale-lone": Meaning("kv-scale", "A KV cache scale is missing from its pair."),
    "kv-scale-missing": Meaning("kv-scale", "KV cache scales are missing, so loaders will use 1.", MINOR),
    "kv-scale-invalid": Meaning("kv-scale", "KV cache scales cannot be divided by."),
    # From the weights.
    "fused-scales": Meaning(
        "fused-scales", "Layers that servers fuse have unequal global scales; vLLM keeps only one."
    ),
    "global-dropped": Meaning("scale-dropped", "The global scale was dropped.", inferred=True),
    "global-inverted": Meaning(
        "scale-misapplied", "The global scale is inverted: it goes the other way than loaders apply it.", inferred=True
    ),
    "global-invalid": Meaning("special-value", "The global scale is NaN, infinite, zero or negative."),
    "scales-inverted": Meaning("scale-misapplied", "The scales are inverted; loaders multiply by them.", inferred=True),
    "exponents-as-numbers": Meaning(
        "e8m0-decode", "The scales are E8M0 bytes that were read as plain numbers.", inferred=True
    ),
    "magnitude": Meaning("magnitude", "The scales give weights of a size that no trained layer has.", inferred=True),
    "nan-scales": Meaning("special-value", "Scales are NaN or infinite."),
    "negative-scales": Meaning("special-value", "Scales are negative."),
    "zero-scales": Meaning("zero-collapse", "Scales are zero under codes that are not, so those weights are lost."),
    "nan-codes": Meaning("special-value", "Weights hold NaN or infinity."),
    "fn-as-fnuz": Meaning(
        "wrong-format", "fn bytes are labelled fnuz, where -0 is NaN and every other value is half as large."
    ),
    "zero-collapse": Meaning("zero-collapse", "Weights have collapsed to zero.", inferred=True),
    "scales-underflow": Meaning(
        "subnormal", "Block scales underflow in E4M3, and keep one bit or none; these weights are too small.", MINOR
    ),
    "underfilled": Meaning(
        "scale-misapplied", "The scales are too large for their blocks, which use only the lowest codes.", MINOR, True
    ),
    "unused-bits": Meaning("unwritten", "Some bits of the packed FP4 codes are never set.", inferred=True),
    "saturated": Meaning("overflow", "The scales are too small for their blocks, which are clipped.", inferred=True),
    "swizzled": Meaning("scale-index", "Swizzled scales are stored as plain ones.", inferred=True),
    "scale-order": Meaning("scale-index", "The scales are in another order than loaders read them in.", inferred=True),
    # From the reference.
    "nibble-order": Meaning("nibble-order", "The FP4 codes are packed in another order than loaders read them in."),
    "constant-factor": Meaning("scale-misapplied", "The weights are the reference's times a constant factor."),
    "exchanged": Meaning("exchanged", "Layers hold the weights of other layers."),
    "transposed": Meaning("stride", "The weights are transposed."),
    "row-order": Meaning("stride", "The rows are the reference's, in another order."),
    "truncated": Meaning("rounding", "The weights were rounded toward zero, not to nearest.", MINOR),
    "unexplained": Meaning(
        "unclassified", "Weights are far from the reference's, in a pattern that fits no known fault or transform."
    ),
}
