"""Which cases release 0.1.0 had. Rows that it wrote are verified against those, so their inputs must never change."""

from fpsim.golden.model import Case
from fpsim.golden.rows.ops import Blockwise, Op

_STEMS = {
    "encode": "codes midpoints sticky between subnormals overflow specials unrepresentable carries "
    "stochastic-uint8 stochastic-uint16 stochastic-uint32",
    "decode": "every-code",
    "quantize": "ordinary outliers ties-0 ties-1 ties-2 ties-3 zero-block zero-tensor vanishing subnormal-input "
    "top-of-range nan infinity ragged-one ragged-over ragged-short ragged-rows "
    "exact-ties-under exact-ties-at exact-ties-over",
    "quantize nvfp4": "ties-4 ties-5 ties-6 scale-ties underflow saturating small tiny large huge experts "
    "given-small given-near given-large given-subnormal narrow-global",
    "quantize mx": "thresholds wide least-scale",
    "quantize fp8": "small large",
    "dequantize": "every-code ragged experts small-global large-global scale-ends nan-scale",
}


def had(op: Op, piece: Case) -> bool:
    keys = [op.name, *([f"{op.name} {op.scheme.family}"] if isinstance(op, Blockwise) else [])]
    return any(piece.name.partition(".")[0] in _STEMS.get(key, "").split() for key in keys)
