"""Wrong fake quantizers of their own kind. The tests also put every wrong quantizer through `as_fake`."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from fpsim.blocks import block_amax, spread
from fpsim.codec import decode, encode
from fpsim.dialects import dialect_of
from fpsim.gradients import fake_quantize
from fpsim.harness.ops.mutants import Make, Mutant
from fpsim.harness.ops.quantize.source import read_result
from fpsim.quantizer import dequantize_with
from fpsim.records import RECIPES, get_recipe


def _faker(function: Callable[[np.ndarray, str], np.ndarray]) -> Make:
    return lambda subject: SimpleNamespace(RECIPES=[subject], fake_quantize=function)


def as_fake(make: Make, subject: str) -> Any:
    """A quantizer's backend as a fake quantizer's, whatever its scales hold."""
    backend = make(subject)

    def fake(x: np.ndarray, recipe: str, *, global_scale: Any = None) -> np.ndarray:
        q = read_result(backend.quantize(x, recipe, global_scale=global_scale), get_recipe(recipe), x.shape)
        return dequantize_with(dialect_of(q.recipe, x.dtype), q)

    return SimpleNamespace(RECIPES=[subject], fake_quantize=fake)


def under_exact_scales(x: np.ndarray, recipe: str) -> np.ndarray:
    """Under amax / Q itself, which no deployed tensor can store."""
    scheme = get_recipe(recipe).scheme
    scales = spread(block_amax(x, scheme), scheme, x.shape) / np.float32(scheme.element.max)
    scaled = np.where(scales > 0, x.astype(np.float32) / scales, 0)
    return (decode(encode(scaled, scheme.element), scheme.element) * scales).astype(x.dtype)


def _straight_through(x: np.ndarray, recipe: str) -> np.ndarray:
    wide = x.astype(np.float32)
    return (wide + (fake_quantize(x, recipe).astype(np.float32) - wide)).astype(x.dtype)


def _speaking(recipe: str, x: np.ndarray, _: str) -> np.ndarray:
    return fake_quantize(x, recipe)


def _mutant(name: str, fault: str, subject: str, bug: str, function: Callable[[np.ndarray, str], np.ndarray]) -> Mutant:
    return Mutant(name, fault, "fake_quantize", subject, bug, _faker(function))


MUTANTS = [
    _mutant("exact-scale-fake", "unrounded-scale", "nvfp4", "The block scale is not rounded.", under_exact_scales),
    _mutant("identity-fake", "rounding", "mxfp4", "Nothing is rounded.", lambda x, _: x),
]
_SCHEMES = ("nvfp4", "mxfp4", "fp8-e4m3fnuz-row")
LAWFUL = [
    _mutant("straight-through-sum", "", "mxfp8-e4m3", "", _straight_through),
    *(
        _mutant(f"fake_quantize in {name}", "", recipe.scheme.name, "", partial(_speaking, name))
        for name, recipe in RECIPES.items()
        if recipe.scheme.name in _SCHEMES
    ),
]
