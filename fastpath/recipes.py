"""Which recipes the kernels have."""

from fpsim.records import RECIPES

_DIALECTS = {
    "nvfp4": ("torchao", "modelopt", "te", "compressed-tensors", "jax"),
    "mx": (
        *("ocp", "round-up", "torchao-floor", "torchao-ceil", "torchao-even", "torchao-rceil"),
        *("gguf", "modelopt", "fbgemm", "compressed-tensors", "jax"),
    ),
    "fp8": ("plain", "torchao", "torchao-training", "rocm224"),
}
DECLARED = [name for name, recipe in RECIPES.items() if recipe.dialect in _DIALECTS[recipe.scheme.family]]
