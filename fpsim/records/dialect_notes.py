"""What sets each dialect apart. These are lawful differences, never failures."""

from fpsim.records.recipes import RECIPES

_NOTES = {
    "nvfp4": {
        "torchao": "Multiplies elements by (1/g)/s, and keeps block scales at 2^-6 or above.",
        "modelopt": "Divides elements by s*g. Block scales go down to 2^-9, and a zero block gets scale 1.",
        "te": "The global scale divides. A block scale may round to zero.",
        "compressed-tensors": "The global scale divides, and is rounded to the input's dtype: 8 bits for bfloat16.",
        "jax": "XLA turns each division into a product with a reciprocal. A block scale may round to zero.",
    },
    "mx": {
        "ocp": "The exponent is floor(log2 amax) less the element's, so the largest element may clip.",
        "round-up": "The scale is the exact ceiling of amax/Q, so nothing clips.",
        "torchao-floor": "The same bits as ocp.",
        "torchao-ceil": "One exponent above ocp, unless amax is a power of two.",
        "torchao-even": "As ocp, after rounding amax to the element's precision.",
        "torchao-rceil": "The ceiling of a float32 log2(amax/Q). That logarithm rounds, so an amax a few ulp above "
        "Q times a large power of two is not rounded up.",
        "compressed-tensors": "The exponent goes up at a significand of 1.75, which is FP4's rounding threshold, "
        "for MXFP8 as well.",
        "jax": "The same bits as round-up.",
        "modelopt": "Element ties go toward zero, although its NVFP4 sends them to even, and zero is stored as -0.",
        "gguf": "Element ties go toward zero, and -0 is never stored. The floor is of a float32 log2, so an amax "
        "just below a power of two gets the next exponent.",
        "fbgemm": "Element ties go away from zero. The exponent goes up at a significand of about 1.75.",
    },
    "fp8": {
        "plain": "s = amax/Q, and elements are divided by s.",
        "rocm224": "As plain, with Q = 224.",
        "torchao": "s = amax/Q is rounded to the input's dtype, and elements are divided by it.",
        "torchao-training": "Multiplies elements by Q/max(amax, 1e-12), and stores the reciprocal of that.",
    },
}
FAMILY_NAMES = {"nvfp4": "NVFP4", "mx": "MX", "fp8": "FP8"}


def split_recipe(name: str) -> tuple[str, str, str]:
    """The family, the dialect and its note. A recipe from a later release has only its name."""
    if (recipe := RECIPES.get(name)) is None:
        scheme, _, dialect = name.partition(":")
        return scheme, dialect, ""
    family = recipe.scheme.family
    return FAMILY_NAMES[family], recipe.dialect, _NOTES[family][recipe.dialect]
