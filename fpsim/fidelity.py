"""How much of a user's tensors each recipe keeps: the logic of `fpsim compare`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from math import log10
from typing import Any

import numpy as np

from fpsim.blocks import Grid
from fpsim.checkpoints.files import Source
from fpsim.harness.core.bits import values_of
from fpsim.harness.ops.quantize.call import EPSILON, as_multiplier
from fpsim.quantizer import quantize
from fpsim.records import Recipe
from fpsim.tensor_files import Weights

FORMAT_VERSION = 1
DEFAULT_RECIPES = ("nvfp4", "mxfp4", "mxfp6-e2m3", "mxfp8-e4m3", "fp8-e4m3fn-row", "fp8-e4m3fn-128x128")


@dataclass(frozen=True)
class Loss:
    """Sums, so that the loss of several tensors is the sum of theirs. `signal` and `noise` are sums of squares."""

    elements: int = 0
    nonzero: int = 0
    flushed: int = 0
    saturated: int = 0
    signal: float = 0.0
    noise: float = 0.0
    bits: int = 0

    def __add__(self, other: "Loss") -> "Loss":
        return Loss(*(mine + theirs for mine, theirs in zip(astuple(self), astuple(other), strict=True)))

    def figures(self) -> dict[str, Any]:
        """The SQNR is None where nothing is lost."""
        return {
            "sqnr_db": 10 * log10(self.signal / self.noise) if self.noise else None,
            "flushed": self.flushed / max(self.nonzero, 1),
            "saturated": self.saturated / max(self.nonzero, 1),
            "bits_per_element": self.bits / max(self.elements, 1),
        }


def loss(x: np.ndarray, recipe: Recipe) -> Loss:
    """Of a finite tensor. Beside `x` and its codes, only a window at a time is in memory."""
    q, scheme = quantize(x, recipe), recipe.scheme
    grid = Grid(scheme, x.shape)
    stacked, codes, scales = (
        x.reshape(grid.stacked),
        q.codes.reshape(grid.stacked),
        q.scales.reshape(grid.stacked_scales),
    )
    g = as_multiplier(q.global_scale, recipe.global_divides, 0)
    total = Loss(x.size, bits=x.size * scheme.element.bits + 8 * q.scales.nbytes + 32 * scheme.two_level)
    for window in grid.windows():
        given = values_of(window.cut(stacked))
        unit = values_of(window.per_block(scales), scheme.scale_format) * g
        kept = values_of(window.cut(codes), scheme.element) * unit
        # A scale that is amax/Q, rounded to float32, does not clip the amax.
        clipped = (np.abs(given) > recipe.element_max * (1 + EPSILON) * unit) & (kept != 0)
        total += Loss(
            nonzero=int(np.count_nonzero(given)),
            flushed=int(np.count_nonzero((given != 0) & (kept == 0))),
            saturated=int(np.count_nonzero(clipped)),
            signal=float(np.square(given).sum()),
            noise=float(np.square(kept - given).sum()),
        )
    return total


def compare_recipes(paths: Sequence[Source], recipes: Sequence[Recipe], advance: Callable[[], None]) -> dict[str, Any]:
    """The JSON of `fpsim compare`. `advance` is called after each tensor and recipe."""
    tensors, totals = [], dict.fromkeys(recipes, Loss())
    passed_over = []
    for path in paths:
        weights = Weights(path)
        passed_over += [f"{path}: {what}" for what in weights.passed_over]
        for name, x in weights:
            entry: dict[str, Any] = {"file": str(path), "name": name, "shape": list(x.shape), "dtype": x.dtype.name}
            x, entry["nonfinite"] = _finite_matrix(x)
            entry["recipes"] = {}
            for recipe in recipes:
                totals[recipe] += (lost := loss(x, recipe))
                entry["recipes"][recipe.name] = lost.figures()
                advance()
            tensors.append(entry)
            del x  # or it would stay while the next is read
    overall = {recipe.name: total.figures() for recipe, total in totals.items()}
    return {"format_version": FORMAT_VERSION, "tensors": tensors, "overall": overall, "passed_over": passed_over}


@np.errstate(all="ignore")
def _finite_matrix(x: np.ndarray) -> tuple[np.ndarray, int]:
    """With two axes or more, and zero for each NaN and infinity, which are counted: they would spoil whole blocks."""
    x = np.atleast_2d(x.astype(np.float32) if x.dtype == np.float64 else x)
    finite = np.isfinite(x)
    spoiled = x.size - int(np.count_nonzero(finite))
    return np.where(finite, x, x.dtype.type(0)) if spoiled else x, spoiled


def table_lines(comparison: dict[str, Any]) -> Iterator[str]:
    """A heading for each tensor and a row for each recipe; then the same for all tensors together."""
    tensors = comparison["tensors"]
    several_files = len({tensor["file"] for tensor in tensors}) > 1
    groups = [(_heading(tensor, several_files), tensor["recipes"]) for tensor in tensors]
    if len(tensors) > 1:
        groups.append((f"all {len(tensors)} tensors", comparison["overall"]))
    width = max(map(len, comparison["overall"]))
    row = f"  {{:<{width}}}  {{:>7}}  {{:>8}}  {{:>9}}  {{:>6}}".format
    yield row("recipe", "SQNR dB", "flushed", "saturated", "bits")
    for heading, recipes in groups:
        yield heading
        for name, of in recipes.items():
            sqnr = "exact" if of["sqnr_db"] is None else f"{of['sqnr_db']:.2f}"
            yield row(name, sqnr, f"{of['flushed']:.3%}", f"{of['saturated']:.3%}", f"{of['bits_per_element']:.2f}")
    yield from comparison.get("passed_over", ())


def _heading(tensor: dict[str, Any], with_file: bool) -> str:
    spoiled = f", {tensor['nonfinite']} NaN or infinite taken as 0" if tensor["nonfinite"] else ""
    return (
        f"{tensor['file']}: " if with_file else ""
    ) + f"{tensor['name']}  {tensor['dtype']} {tensor['shape']}{spoiled}"
