"""The facts of each dialect. Its arithmetic is in the simulator, and again in each fastpath."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class DialectFacts:
    """What sets a dialect apart. These are lawful differences, never failures."""

    note: str
    only: tuple[str, ...] = ()  # the element formats that it is defined for, or the NVFP4 schemes; () for all
    alias: str | None = None  # a dialect that gives the same bits on every input
    global_divides: bool = False
    power_of_two: bool = False  # of a float32 scale
    halves_fnuz: bool = False  # whether Q is 224 in e4m3fnuz, so that the bytes are those of e4m3fn
    largest_scale: int = 448  # the E4M3 block scale that the automatic global scale aims at
    searches: bool = False  # whether a block's largest magnitude may be scaled to 4 in place of 6
    narrows_elements: bool = False  # whether a scaled element is rounded to the input's dtype before the cast


def _alias(of: str, *only: str) -> DialectFacts:
    return DialectFacts(f"The same bits as {of}.", only, alias=of)


_TWO_LEVEL = ("nvfp4", "nvfp4-row")
_FP4, _FP8 = ("e2m1",), ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz")


def _four_over_six(largest_scale: int, errors: str) -> DialectFacts:
    note = (
        f"As te, but a block's amax is scaled to 4 in place of 6 where that lowers the sum of its {errors} errors. "
        f"The global scale aims at a block scale of {largest_scale}."
    )
    return DialectFacts(note, _TWO_LEVEL, global_divides=True, largest_scale=largest_scale, searches=True)


def _with_ue8m0(name: str, note: str, rounding: str, only: tuple[str, ...] = _FP8) -> Mapping[str, DialectFacts]:
    halves_fnuz = name.startswith("vllm")
    rounded = f"As {name}, with the scale rounded up to a power of two {rounding}."
    return {
        name: DialectFacts(note, only, halves_fnuz=halves_fnuz),
        f"{name}-ue8m0": DialectFacts(rounded, only, power_of_two=True, halves_fnuz=halves_fnuz),
    }


_BY_BITS, _BY_LOG2 = "exactly", "through a float32 log2"

DIALECTS: dict[str, dict[str, DialectFacts]] = {
    "nvfp4": {
        "torchao": DialectFacts(
            "Multiplies elements by (1/g)/s, and keeps block scales at 2^-6 or above.", (*_TWO_LEVEL, "nvfp4-1level")
        ),
        "modelopt": DialectFacts(
            "Divides elements by s*g. Block scales go down to 2^-9, and a zero block gets scale 1.", _TWO_LEVEL
        ),
        "te": DialectFacts(
            "The global scale divides. A block scale may round to zero.", (*_TWO_LEVEL, "nvfp4-2d"), global_divides=True
        ),
        "compressed-tensors": DialectFacts(
            "The global scale divides, and is rounded to the input's dtype: 8 bits for bfloat16.",
            _TWO_LEVEL,
            global_divides=True,
        ),
        "jax": DialectFacts(
            "XLA turns each division into a product with a reciprocal. A block scale may round to zero.", _TWO_LEVEL
        ),
        "vllm": DialectFacts("As vllm-cuda, but an exact -0 is stored as +0.", _TWO_LEVEL, global_divides=True),
        "vllm-cuda": DialectFacts(
            "The order of vLLM's CUDA kernel, with exact reciprocals. The global scale divides, and a block whose "
            "scale rounds to zero gets zero codes.",
            _TWO_LEVEL,
            global_divides=True,
        ),
        "flashinfer": DialectFacts(
            "As vllm-cuda, but a block whose scale rounds to zero gets saturated codes. TensorRT-LLM does the same.",
            _TWO_LEVEL,
            global_divides=True,
        ),
        "flashinfer-token": DialectFacts(
            "As te, but a row near underflow loses its precision to the cap on multipliers.",
            ("nvfp4-row",),
            global_divides=True,
        ),
        "flashinfer-4over6": _four_over_six(448, "absolute"),
        "flashinfer-4over6-mse": _four_over_six(448, "squared"),
        "te-4over6": _four_over_six(256, "absolute"),
        "te-4over6-mse": _four_over_six(256, "squared"),
        "quark": DialectFacts("As modelopt, but -0 is never stored.", _TWO_LEVEL),
        "mlx": DialectFacts("Divides elements by s, which has no floor.", ("nvfp4-1level",)),
        "mlx-experts": DialectFacts(
            "The global scale divides. x/s is rounded to the input's dtype before it is multiplied by that.",
            ("nvfp4",),
            global_divides=True,
            narrows_elements=True,
        ),
    },
    "mx": {
        "ocp": DialectFacts("The exponent is floor(log2 amax) less the element's, so the largest element may clip."),
        "round-up": DialectFacts("The scale is the exact ceiling of amax/Q, so nothing clips."),
        "torchao-floor": _alias("ocp"),
        "torchao-ceil": DialectFacts("One exponent above ocp, unless amax is a power of two."),
        "torchao-even": DialectFacts("As ocp, after rounding amax to the element's precision."),
        "torchao-rceil": DialectFacts(
            "The ceiling of a float32 log2(amax/Q). That logarithm rounds, so an amax a few ulp above "
            "Q times a large power of two is not rounded up."
        ),
        "gguf": DialectFacts(
            "Element ties go toward zero, and -0 is never stored. The floor is of a float32 log2, so an amax "
            "just below a power of two gets the next exponent.",
            _FP4,
        ),
        "modelopt": DialectFacts(
            "Element ties go toward zero, although its NVFP4 sends them to even, and zero is stored as -0.", _FP4
        ),
        "fbgemm": DialectFacts(
            "Element ties go away from zero. The exponent goes up at a significand of about 1.75.", _FP4
        ),
        "jax": _alias("round-up", "e4m3fn"),
        "compressed-tensors": DialectFacts(
            "The exponent goes up at a significand of 1.75, which is FP4's rounding threshold, for MXFP8 as well.",
            ("e2m1", "e4m3fn"),
        ),
        "triton-kernels": DialectFacts("As round-up, with element ties away from zero. It quantized gpt-oss.", _FP4),
        "quark": DialectFacts("As torchao-even, but -0 is never stored.", _FP4),
        "mlx": _alias("round-up", "e2m1", "e4m3fn"),
    },
    "fp8": {
        "plain": DialectFacts("s = amax/Q, and elements are divided by s."),
        "torchao": DialectFacts("s = amax/Q is rounded to the input's dtype, and elements are divided by it.", _FP8),
        "torchao-training": DialectFacts(
            "Multiplies elements by Q/max(amax, 1e-12), and stores the reciprocal of that.", _FP8
        ),
        "rocm224": DialectFacts("As plain, with Q = 224.", ("e4m3fnuz",), halves_fnuz=True),
        "ue8m0": DialectFacts("s is the least power of two that is at least amax/Q.", power_of_two=True),
        **_with_ue8m0(
            "deepgemm",
            "s = max(amax, 1e-4)/Q, and elements are multiplied by 1/s. In FP4, ties go toward zero.",
            _BY_BITS,
            (*_FP8, *_FP4),
        ),
        **_with_ue8m0("deepseek", "s = max(amax, 1e-4)/Q, and elements are divided by s.", _BY_LOG2),
        **_with_ue8m0("vllm", "s = max(amax/Q, 1/(512 Q)), and elements are divided by s.", _BY_LOG2),
        "vllm-token": DialectFacts(
            "As vllm, but elements are multiplied by 1/s, as they are under vLLM's static scales.",
            _FP8,
            halves_fnuz=True,
        ),
        **_with_ue8m0("vllm-cuda", "s = max(amax, 1e-10)/Q, and elements are multiplied by 1/s.", _BY_BITS),
        **_with_ue8m0("vllm-triton", "s = max(amax, 1e-10) * (1/Q), and elements are divided by s.", _BY_LOG2),
        **_with_ue8m0("sglang", "Stores max(amax, 1e-10) * (1/Q), and multiplies elements by Q over that.", _BY_BITS),
        **_with_ue8m0("te", "Multiplies elements by Q/amax, and stores the reciprocal of that.", _BY_BITS),
        **_with_ue8m0(
            "transformers", "Multiplies elements by (1/amax) * Q, and stores the reciprocal of that.", _BY_LOG2
        ),
        "compressed-tensors": DialectFacts(
            "As torchao, but x/s is rounded to the input's dtype too, which moves 3% of bfloat16's codes.",
            _FP8,
            narrows_elements=True,
        ),
        "quark": DialectFacts(
            "The same bits as compressed-tensors.", _FP8, alias="compressed-tensors", narrows_elements=True
        ),
    },
}

# By family: the dialects that give the same bits as another on every input.
DIALECT_ALIASES = {
    family: {name: facts.alias for name, facts in dialects.items() if facts.alias}
    for family, dialects in DIALECTS.items()
}
