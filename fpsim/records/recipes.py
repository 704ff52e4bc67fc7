"""Recipes: a scheme fixes the formats and the block shape, a dialect the order of the float32 operations."""

import re
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from fpsim.records.dialects import DIALECTS, DialectFacts
from fpsim.records.formats import E2M1, E2M3, E3M2, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0, INT8, Format
from fpsim.records.names import unknown_name


@dataclass(frozen=True)
class Scheme:
    """`block` is (rows, columns), None standing for the whole axis.

    `dialects` are those that libraries ship for this scheme, the default first. It takes any of `all_dialects`.
    """

    name: str
    family: str  # "nvfp4", "mx", or "fp8" for any element under float32 scales
    element: Format
    block: tuple[int | None, int | None]
    scale_format: Format | None  # None: float32 scales
    dialects: tuple[str, ...]
    two_level: bool = False
    global_per_row: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def per_tensor(self) -> bool:
        return self.block == (None, None)

    @property
    def tiled(self) -> bool:
        """Whether a block spans rows of a matrix."""
        return self.block[0] != 1 and not self.per_tensor

    @property
    def all_dialects(self) -> tuple[str, ...]:
        key = self.name if self.family == "nvfp4" else self.element.name
        defined = [name for name, facts in DIALECTS[self.family].items() if not facts.only or key in facts.only]
        return tuple(dict.fromkeys([*self.dialects, *defined]))

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the scales of a tensor, which must have the axes that the blocks run along."""
        rows, columns = self.block
        if self.per_tensor:
            return ()
        if len(shape) < 1 + self.tiled:
            axes = "two axes" if self.tiled else "one axis"
            raise ValueError(f"{self.name} needs a tensor with at least {axes}, got shape {tuple(shape)}")
        across = 1 if columns is None else -(-shape[-1] // columns)
        if self.tiled:
            return (*shape[:-2], 1 if rows is None else -(-shape[-2] // rows), across)
        return (*shape[:-1], across)


@dataclass(frozen=True)
class Recipe:
    """Under float32 scales, a block's largest magnitude may be raised to a `floor` and cut to a `bound` first."""

    scheme: Scheme
    dialect: str
    floor: float | None = None
    bound: float | None = None

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Recipe({self.name!r})"

    @property
    def name(self) -> str:
        return f"{self.scheme.name}:{self.dialect}{self.limits}"

    @property
    def limits(self) -> str:
        """The floor and the bound as a name spells them: "+bound=1200", or "" for neither."""
        given = {name: value for name in _LIMITS if (value := getattr(self, name)) is not None}
        return "".join(f"+{name}={float(value)!r}".removesuffix(".0") for name, value in given.items())

    @property
    def facts(self) -> DialectFacts:
        return DIALECTS[self.scheme.family][self.dialect]

    @property
    def element_max(self) -> float:
        """Q, the value that a block's largest magnitude is scaled to."""
        return 224.0 if self.scheme.element == E4M3FNUZ and self.facts.halves_fnuz else self.scheme.element.max

    @property
    def span(self) -> int:
        """The amax that an automatic global scale brings a tensor to."""
        return 6 * self.facts.largest_scale

    @property
    def global_divides(self) -> bool:
        """Whether the stored global scale is a divisor (about 2688/amax) rather than a multiplier."""
        return self.scheme.two_level and self.facts.global_divides


RecipeLike: TypeAlias = str | Recipe | Scheme


def _mx(name: str, element: Format, *own_dialects: str) -> Scheme:
    shared = ("ocp", "round-up", "torchao-floor", "torchao-ceil", "torchao-even", "torchao-rceil")
    return Scheme(name, "mx", element, (1, 32), E8M0, shared + own_dialects)


def _and_ue8m0(*dialects: str) -> tuple[str, ...]:
    return tuple(name + ending for name in dialects for ending in ("", "-ue8m0"))


def _fp8(element: Format, granularity: str) -> Scheme:
    own = {E4M3FNUZ: ("rocm224",), E4M3FN: _E4M3FN_DIALECTS[granularity]}.get(element, ())
    dialects = ("plain", "torchao", "torchao-training", *own)
    return Scheme(f"fp8-{element}-{granularity}", "fp8", element, _FP8_BLOCKS[granularity], None, dialects)


_FP8_BLOCKS: dict[str, tuple[int | None, int | None]] = {
    "tensor": (None, None),
    "row": (1, None),
    "1x128": (1, 128),
    "128x128": (128, 128),
}
_E4M3FN_DIALECTS = {
    "tensor": ("vllm-token", "compressed-tensors", "quark"),
    "row": ("vllm", "vllm-token", "compressed-tensors"),
    "1x128": ("ue8m0", *_and_ue8m0("deepgemm", "deepseek", "vllm", "vllm-cuda", "vllm-triton", "sglang", "te")),
    "128x128": (*_and_ue8m0("deepgemm", "te", "transformers"), "compressed-tensors"),
}
_NVFP4_DIALECTS = (
    *("torchao", "modelopt", "te", "compressed-tensors", "jax", "vllm", "vllm-cuda", "flashinfer", "quark"),
    *("te-4over6", "te-4over6-mse", "flashinfer-4over6", "flashinfer-4over6-mse", "mlx-experts"),
)

SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("nvfp4", "nvfp4", E2M1, (1, 16), E4M3FN, _NVFP4_DIALECTS, two_level=True),
        Scheme("nvfp4-1level", "nvfp4", E2M1, (1, 16), E4M3FN, ("torchao", "mlx")),
        Scheme("nvfp4-2d", "nvfp4", E2M1, (16, 16), E4M3FN, ("te",), two_level=True),
        _mx("mxfp4", E2M1, "gguf", "modelopt", "fbgemm", "compressed-tensors", "triton-kernels", "quark", "mlx"),
        _mx("mxfp6-e2m3", E2M3),
        _mx("mxfp6-e3m2", E3M2),
        _mx("mxfp8-e4m3", E4M3FN, "jax", "compressed-tensors", "mlx"),
        _mx("mxfp8-e5m2", E5M2),
        *(_fp8(element, block) for element in (E4M3FN, E5M2, E4M3FNUZ, E5M2FNUZ) for block in _FP8_BLOCKS),
    )
}
RECIPES = {f"{scheme}:{dialect}": Recipe(scheme, dialect) for scheme in SCHEMES.values() for dialect in scheme.dialects}

_LIMITS = ("floor", "bound")
_LONGEST_SIDE = 1 << 16  # of a block; whole rows and columns have names of their own
_WHOLE_AXES = {"tensor": (None, None), "row": (1, None), "column": (None, 1)}
# Each is completed by a block, as in fp8-e4m3fn-1x64 and mxfp8-e4m3-32x32.
_STEMS = {
    **{name: scheme for name, scheme in SCHEMES.items() if scheme.family == "mx"},
    **{name.removesuffix("-row"): scheme for name, scheme in SCHEMES.items() if name.endswith("-row")},
    "fp4-e2m1": Scheme("", "fp8", E2M1, (1, None), None, ("plain",)),
}


def _with_block(name: str) -> Scheme | None:
    stem, _, ending = name.rpartition("-")
    sides = re.fullmatch(r"([1-9][0-9]{0,8})x([1-9][0-9]{0,8})", ending)
    like = _STEMS.get(stem)
    if like is None or not (sides or (like.family == "fp8" and ending in _WHOLE_AXES)):
        return None
    block = (int(sides[1]), int(sides[2])) if sides else _WHOLE_AXES[ending]
    if max(side or 1 for side in block) > _LONGEST_SIDE:
        raise ValueError(f"{name}: a block's sides are at most {_LONGEST_SIDE}")
    if like.family == "mx" and block == like.block:
        return like
    return replace(like, name=name, block=block, dialects=like.all_dialects)


# Libraries ship these too. Like any other block shape, they are in neither SCHEMES nor RECIPES, which backends declare
# whole; unlike others, they have vectors.
_SHIPPED_BLOCKS = {
    "fp8-e4m3fn-1x32": ("plain", "deepgemm-ue8m0"),
    "fp8-e4m3fn-1x64": ("plain", "vllm"),
    "fp8-e4m3fn-128x1": ("plain", "deepgemm"),
    "fp8-e4m3fn-column": ("plain", "vllm-token"),
    "fp4-e2m1-1x32": ("plain", "deepgemm-ue8m0"),
    "mxfp4-1x16": ("ocp", "round-up"),
    "mxfp8-e4m3-32x1": ("ocp", "torchao-rceil"),
    "mxfp8-e4m3-32x32": ("ocp", "round-up"),
}
MORE_SCHEMES = {
    "nvfp4-row": replace(SCHEMES["nvfp4"], name="nvfp4-row", dialects=("flashinfer-token",), global_per_row=True),
    **{name: replace(s, dialects=dialects) for name, dialects in _SHIPPED_BLOCKS.items() if (s := _with_block(name))},
}


# For hardware: the simulator and hex rows have it, and the fastpath has no kernels for it.
MXINT8 = Scheme("mxint8", "mx", INT8, (1, 32), E8M0, ("ocp", "round-up"))
_NAMED = SCHEMES | MORE_SCHEMES | {MXINT8.name: MXINT8}


def _scheme_named(name: str) -> Scheme:
    if scheme := _NAMED.get(name) or _with_block(name):
        return scheme
    raise unknown_name("recipe", name, _NAMED)


def _limits_named(scheme: Scheme, words: list[str]) -> dict[str, float]:
    limits = {}
    for word in words:
        key, _, number = (part.strip() for part in word.partition("="))
        if key not in _LIMITS:
            raise unknown_name("recipe limit", key, _LIMITS)
        if scheme.family != "fp8":
            raise ValueError(f"a {key} is for schemes with float32 scales, and {scheme} has none")
        try:
            limits[key] = float(number)
        except ValueError:
            raise ValueError(f"a recipe's {key} is a number, as in +{key}=0.5; got {number!r}") from None
        if not float(np.finfo(np.float32).tiny) <= limits[key] <= float(np.finfo(np.float32).max):
            raise ValueError(f"a recipe's {key} must be a positive, normal float32, got {number}")
    if limits.get("floor", 0) > limits.get("bound", np.inf):
        raise ValueError(f"the floor {limits['floor']} is above the bound {limits['bound']}")
    return limits


@lru_cache(maxsize=1024)
def _recipe_named(name: str) -> Recipe:
    name, *limits = re.split(r"\+(?=\s*[a-z])", name)  # not at the sign in 1e+3
    scheme_name, qualified, dialect = name.strip().partition(":")
    scheme = _scheme_named(scheme_name)
    if qualified and dialect not in scheme.all_dialects:
        raise unknown_name(f"{scheme} dialect", dialect, scheme.all_dialects)
    return Recipe(scheme, dialect or scheme.dialects[0], **_limits_named(scheme, limits))


_SPELLINGS = RECIPES | {name: Recipe(scheme, scheme.dialects[0]) for name, scheme in SCHEMES.items()}


def get_recipe(recipe: RecipeLike) -> Recipe:
    """The record for `scheme:dialect`, perhaps with `+floor=F` or `+bound=B`. A bare scheme means its default."""
    if isinstance(recipe, Recipe):
        return recipe
    name = str(recipe).strip().lower()
    return _SPELLINGS.get(name) or _recipe_named(name)


def is_named(recipe: Recipe) -> bool:
    """Whether its name gives this record back, as it does unless the record was made by hand."""
    try:
        return get_recipe(recipe.name) == recipe
    except ValueError:
        return False
