"""Turning a few wrong lines into a quantizer's backend."""

from collections.abc import Callable
from copy import copy
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from fpsim.dialects import dialect_of
from fpsim.harness.ops.mutants import Make, Mutant
from fpsim.quantizer import quantize, quantize_with
from fpsim.records import Quantized, get_recipe


def mutant(name: str, fault: str, subject: str, bug: str, make: Make) -> Mutant:
    return Mutant(f"quantize-{name}", fault, "quantize", subject, bug, make)


def quantizer(function: Callable[..., Any], **declarations: Any) -> Make:
    """`function(x, recipe, global_scale)` stands for `fpsim.quantize`."""

    def wrapped(x: np.ndarray, recipe: str, *, global_scale: Any = None) -> Any:
        return function(x, get_recipe(recipe), global_scale)

    return lambda subject: SimpleNamespace(RECIPES=[subject], quantize=wrapped, **declarations)


def arithmetic(**steps: Callable[..., np.ndarray]) -> Make:
    """A quantizer with some steps of its dialect replaced. Each gets the correct dialect as its first argument."""

    def altered(x: np.ndarray, recipe: Any, global_scale: Any) -> Quantized:
        right = dialect_of(recipe, x.dtype)
        wrong = copy(right)
        for name, step in steps.items():
            setattr(wrong, name, partial(step, right))
        return quantize_with(wrong, x, global_scale)

    return quantizer(altered)


def afterwards(change: Callable[[Quantized], Any], **declarations: Any) -> Make:
    """A quantizer whose right answer is then spoiled."""
    return quantizer(lambda x, recipe, g: change(quantize(x, recipe, global_scale=g)), **declarations)
