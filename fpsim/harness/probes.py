"""The inputs of the quantize check: golden cases, larger seeded shapes, and the user's own tensors."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from fpsim.golden.model import Case
from fpsim.golden.store import shipped
from fpsim.golden.tensors import varied
from fpsim.harness.check import Check
from fpsim.records import Quantized, Recipe, Scheme, get_recipe
from fpsim.records.arguments import WIDE_DTYPES

# Libraries have shipped bugs on these inputs, so the laws that those break bind here, outside their domain.
EXTENDED_LAWS = {
    "least-scale": ("nearest-codes", "no-collapse"),
    "top-of-range": ("no-collapse",),
    "narrow-global": ("no-collapse",),
}
# Whole swizzle tiles, not square, with offsets past 2^16; part tiles and blocks; more axes; one axis.
SEEDED_SHAPES = {"tiles": (256, 384), "uneven": (130, 200), "stacked": (3, 5, 160), "vector": (416,)}


@dataclass(frozen=True)
class Probe:
    name: str
    x: np.ndarray
    given: np.ndarray | None = None
    references: dict[str, Quantized] = field(default_factory=dict)
    about_shape: bool = False

    @property
    def extended(self) -> tuple[str, ...]:
        return EXTENDED_LAWS.get(self.name.partition(".")[0], ())


def golden_probes(recipe: Recipe) -> Iterator[Probe]:
    for case in shipped().cases("quantize", recipe.scheme):
        yield _golden_probe(case, recipe.global_divides)


def _golden_probe(case: Case, divides: bool) -> Probe:
    alike = [v for v in case.variants if get_recipe(v.options["recipe"]).global_divides == divides]
    given = (alike or case.variants)[0].options.get("global_scale")
    if given is not None and not alike:
        given = np.asarray(1 / given)
    references = {
        v.options["recipe"]: Quantized(
            v.outputs["codes"], v.outputs["scales"], v.outputs.get("global_scale"), v.options["recipe"]
        )
        for v in alike
    }
    return Probe(case.id.split("/", 2)[2], case.inputs["x"], given, references, case.catches == "ragged")


@lru_cache(maxsize=8)
def seeded_probes(scheme: Scheme, dtypes: tuple[str, ...]) -> list[Probe]:
    """The backend's dtypes take turns."""
    usable = [WIDE_DTYPES[name] for name in ("float32", "bfloat16", "float16") if name in dtypes] or [
        WIDE_DTYPES["float32"]
    ]
    return [
        Probe(
            f"seeded-{name}",
            varied(f"{scheme}/{name}", scheme, shape, usable[turn % len(usable)]),
            about_shape=name == "uneven",
        )
        for turn, (name, shape) in enumerate(SEEDED_SHAPES.items())
        if len(shape) > scheme.tiled
    ]


def user_probes(check: Check, *, matrices: bool) -> Iterator[Probe]:
    for name, x in check.user_tensors():
        with np.errstate(over="ignore"):
            x = x.astype(np.float32) if x.dtype == np.float64 else x
        yield Probe(name, x.reshape(-1, x.shape[-1]) if matrices and x.ndim != 2 else x)
