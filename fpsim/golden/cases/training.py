"""Cases for linear_step, fake_quantize, blockwise_linear, quantize_stochastic and hadamard."""

from collections.abc import Iterator

import numpy as np

from fpsim.golden.cases.quantize import fields
from fpsim.golden.cases.summable import linear_inputs, summable
from fpsim.golden.model import SHORT_NAMES, Case, Variant
from fpsim.golden.tensors import BF16, F16, F32, block_width, varied
from fpsim.golden.values import both_signs, magnitudes
from fpsim.gradients import blockwise_linear, fake_quantize, hadamard, linear_step, quantize_stochastic
from fpsim.records import SCHEMES, Recipe, Scheme
from fpsim.records.formats import E2M1
from fpsim.records.operands import FP8_OUTPUTS
from fpsim.records.training import PRETRAINING_ROWS, blockwise_recipes

PRETRAINING = "nvfp4-pretraining"


def along_every_gap() -> np.ndarray:
    """Equal rows of blocks with amax 6, so that the scale is 1, and with values all along E2M1's grid and on it."""
    grid = magnitudes(E2M1)
    values = both_signs((grid[:-1, None] + np.diff(grid)[:, None] * np.arange(8) / 8).ravel())
    blocks = np.hstack([np.full((16, 1), 6.0), np.resize(values[values != 0], (16, 15))])
    return np.tile(blocks.ravel(), (256, 1))


def _scheme_cases(scheme: Scheme) -> Iterator[Case]:
    """Dialects with the same element maximum share their inputs. 4/6 has a maximum of its own."""
    recipes = [recipe for dialect in scheme.dialects if not (recipe := Recipe(scheme, dialect)).facts.searches]
    shape = (2, block_width(scheme) + 3)
    for top in dict.fromkeys(recipe.element_max for recipe in recipes):
        alike = [recipe for recipe in recipes if recipe.element_max == top]
        inputs = linear_inputs(alike[0], alike[0], shape, 3, F32)
        steps = (Variant({"recipe": r.name}, linear_step(recipe=r, **inputs)._asdict()) for r in alike)  # type: ignore[arg-type]
        why = "Every sum is exact, so each gradient has one right answer, which the unquantized operands do not give."
        yield Case(f"linear_step/{scheme}/summable-{top:g}", "gradient", why, inputs, tuple(steps))

        x = summable(f"{scheme}/fake", alike[0], shape, F32)
        fakes = tuple(Variant({"recipe": r.name}, {"values": fake_quantize(x, r)}) for r in alike)
        why = "Elements and block scales that need rounding: training must see the values that are deployed."
        yield Case(f"fake_quantize/{scheme}/rounded-{top:g}", "gradient", why, {"x": x}, fakes)


def _pretraining_step(name: str, rows: int, columns: int, outputs: int) -> Case:
    shapes = {"x": (rows, columns), "weight": (outputs, columns), "grad_output": (rows, outputs)}
    inputs = {key: varied(f"{name}/{key}", PRETRAINING_ROWS.scheme, shape, F32) for key, shape in shapes.items()}
    step = linear_step(inputs["x"], inputs["weight"], inputs["grad_output"], "nvfp4", seed=7)._asdict()
    del step["grad_bias"]
    why = "Square weight tiles, stochastic gradients, and the Hadamard transform on both operands of dW."
    variant = Variant({"recipe": "nvfp4", "seed": 7}, step)
    return Case(f"linear_step/{PRETRAINING}/{name}", "gradient", why, inputs, (variant,))


def _pretraining_cases() -> Iterator[Case]:
    yield _pretraining_step("aligned", 32, 32, 32)
    yield _pretraining_step("ragged", 19, 18, 17)
    for dtype in (F32, BF16, F16):
        x, short = varied("stochastic", PRETRAINING_ROWS.scheme, (3, 37), dtype), SHORT_NAMES[dtype.name]
        keys = [{"seed": 0}, {"seed": 2**40 + 1}, {"seed": 0, "stream": 1}]
        rounded = tuple(Variant(key, fields(quantize_stochastic(x, **key))) for key in keys)
        why = "The generator's bits, for a seed of zero, a 64-bit seed and a second stream."
        yield Case(f"quantize_stochastic/nvfp4/generator.{short}", "stochastic", why, {"x": x}, rounded, "edge")
        why = "Sums that round, and a short block."
        transformed = (Variant({}, {"values": hadamard(x)}),)
        yield Case(f"hadamard/16/rounding.{short}", "operation-order", why, {"x": x}, transformed, "edge")
    x, why = np.eye(16, dtype=F32), "The identity gives the matrix itself: its signs, its order and its factor of 1/4."
    yield Case("hadamard/16/matrix", "gradient", why, {"x": x}, (Variant({}, {"values": hadamard(x)}),))


def _blockwise_cases() -> Iterator[Case]:
    for fmt in FP8_OUTPUTS.values():
        inputs = linear_inputs(*blockwise_recipes(fmt), (2, 131), 3, F32)
        del inputs["grad_output"]
        output, weight = blockwise_linear(dtype=fmt, **inputs)
        variant = Variant({"dtype": fmt.name}, {"output": output, "weight": weight.view(np.uint8)})
        why = "The layer must store and multiply in the FP8 type that it was given."
        yield Case(f"blockwise_linear/{fmt}/summable", "wrong-format", why, inputs, (variant,))


def cases() -> Iterator[Case]:
    for scheme in SCHEMES.values():
        yield from _scheme_cases(scheme)
    yield from _pretraining_cases()
    yield from _blockwise_cases()
