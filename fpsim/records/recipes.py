"""Recipes: a scheme fixes the formats and the block shape, a dialect the order of the float32 operations."""

from dataclasses import dataclass
from typing import TypeAlias

from fpsim.records.formats import E2M1, E2M3, E3M2, E4M3FN, E4M3FNUZ, E5M2, E5M2FNUZ, E8M0, Format
from fpsim.records.names import unknown_name


@dataclass(frozen=True)
class Scheme:
    """`block` is (rows, columns), None standing for the whole axis. The first of `dialects` is the default."""

    name: str
    family: str  # "nvfp4", "mx" or "fp8"
    element: Format
    block: tuple[int | None, int | None]
    scale_format: Format | None  # None: float32 scales
    dialects: tuple[str, ...]
    two_level: bool = False

    def __str__(self) -> str:
        return self.name

    @property
    def per_tensor(self) -> bool:
        return self.block[0] is None

    @property
    def tiled(self) -> bool:
        return self.block[0] not in (1, None)

    def scales_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of the scales of a tensor, which must have the axes that the blocks run along."""
        rows, columns = self.block
        if rows is None:
            return ()
        if len(shape) < 1 + self.tiled:
            axes = "two axes" if self.tiled else "one axis"
            raise ValueError(f"{self.name} needs a tensor with at least {axes}, got shape {tuple(shape)}")
        across = 1 if columns is None else -(-shape[-1] // columns)
        if self.tiled:
            return (*shape[:-2], -(-shape[-2] // rows), across)
        return (*shape[:-1], across)


@dataclass(frozen=True)
class Recipe:
    scheme: Scheme
    dialect: str

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Recipe({self.name!r})"

    @property
    def name(self) -> str:
        return f"{self.scheme.name}:{self.dialect}"

    @property
    def element_max(self) -> float:
        """Q, the value that a block's largest magnitude is scaled to."""
        return 224.0 if self.dialect == "rocm224" else self.scheme.element.max

    @property
    def global_divides(self) -> bool:
        """Whether the stored global scale is a divisor (about 2688/amax) rather than a multiplier."""
        return self.scheme.two_level and self.dialect in ("te", "compressed-tensors")


RecipeLike: TypeAlias = str | Recipe | Scheme


def _mx(name: str, element: Format, *own_dialects: str) -> Scheme:
    shared = ("ocp", "round-up", "torchao-floor", "torchao-ceil", "torchao-even", "torchao-rceil")
    return Scheme(name, "mx", element, (1, 32), E8M0, shared + own_dialects)


def _fp8(element: Format, granularity: str) -> Scheme:
    dialects = ("plain", "torchao", "torchao-training") + (("rocm224",) if element == E4M3FNUZ else ())
    return Scheme(f"fp8-{element}-{granularity}", "fp8", element, _FP8_BLOCKS[granularity], None, dialects)


_FP8_BLOCKS: dict[str, tuple[int | None, int | None]] = {
    "tensor": (None, None),
    "row": (1, None),
    "1x128": (1, 128),
    "128x128": (128, 128),
}
_NVFP4_DIALECTS = ("torchao", "modelopt", "te", "compressed-tensors", "jax")

SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("nvfp4", "nvfp4", E2M1, (1, 16), E4M3FN, _NVFP4_DIALECTS, two_level=True),
        Scheme("nvfp4-1level", "nvfp4", E2M1, (1, 16), E4M3FN, ("torchao",)),
        Scheme("nvfp4-2d", "nvfp4", E2M1, (16, 16), E4M3FN, ("te",), two_level=True),
        _mx("mxfp4", E2M1, "gguf", "modelopt", "fbgemm", "compressed-tensors"),
        _mx("mxfp6-e2m3", E2M3),
        _mx("mxfp6-e3m2", E3M2),
        _mx("mxfp8-e4m3", E4M3FN, "jax", "compressed-tensors"),
        _mx("mxfp8-e5m2", E5M2),
        *(_fp8(element, block) for element in (E4M3FN, E5M2, E4M3FNUZ, E5M2FNUZ) for block in _FP8_BLOCKS),
    )
}
RECIPES = {f"{scheme}:{dialect}": Recipe(scheme, dialect) for scheme in SCHEMES.values() for dialect in scheme.dialects}

# By family: the dialects that give the same bits as another on every input.
DIALECT_ALIASES = {"nvfp4": {}, "mx": {"torchao-floor": "ocp", "jax": "round-up"}, "fp8": {}}

_SPELLINGS = RECIPES | {name: Recipe(scheme, scheme.dialects[0]) for name, scheme in SCHEMES.items()}


def get_recipe(recipe: RecipeLike) -> Recipe:
    """The record for `scheme:dialect`; a bare scheme means its default dialect."""
    if isinstance(recipe, Recipe):
        return recipe
    name = str(recipe).strip().lower()
    if name in _SPELLINGS:
        return _SPELLINGS[name]
    scheme, _, dialect = name.partition(":")
    if scheme in SCHEMES:
        raise unknown_name(f"{scheme} dialect", dialect, SCHEMES[scheme].dialects)
    raise unknown_name("recipe", scheme, SCHEMES)
