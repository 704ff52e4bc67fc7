"""Which layers lose most to quantization, on the user's own batch."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from math import inf, isnan, sqrt
from typing import Any

import torch
from torch import Tensor, nn

from fastpath.nn import operands
from fastpath.nn.linear import quantizing_layers
from fastpath.nn.switching import observed, run_batch
from fastpath.nn.tables import table
from fastpath.operators.tracing import is_distributed
from fpsim.records.training import INPUT_STREAM, PRETRAINING_ROWS

SEED = 0  # of stochastic rounding, so that a ranking repeats and leaves torch's generator alone


@dataclass(frozen=True)
class Zeroed:
    """What quantization turned to zero. Some small values always go; whole rows going is a collapse."""

    values: float  # the share of the values that were not zero
    rows: int  # how many rows were not all zeros, and now are

    def __str__(self) -> str:
        return f"{self.values:.1%}" + (f", {self.rows} whole rows" if self.rows else "")


@dataclass(frozen=True)
class LayerError:
    """An error is the norm of the difference from float over the float result's norm. None: it was not measured."""

    name: str
    output_error: float | None
    weight_gradient_error: float | None
    input: Zeroed | None
    weight: Zeroed | None
    gradient: Zeroed | None  # of the output; None also if the layer does not quantize it

    @property
    def collapsed(self) -> list[str]:
        """The operands that lost whole rows."""
        return [role for role in ("input", "weight", "gradient") if getattr(getattr(self, role), "rows", 0)]


class Ranking(list[LayerError]):
    def __str__(self) -> str:
        headings = ["layer", "output error", "dW error", "input zeroed", "weight zeroed", "gradient zeroed", ""]
        return table(headings, [_row(each) for each in self])


def rank_layers(model: nn.Module, batch: Any, *, loss: Callable[[Any], Tensor] | None = None) -> Ranking:
    """Each converted layer's own error on the float model's activations, the worst first. Print it for a table.

    `batch` is as for `calibrate`. With `loss(model's output)`, the backward pass is measured too. The model is left as
    it was, gradients included.
    """
    layers, tallies = quantizing_layers(model), defaultdict[Any, _Tally](_Tally)
    probe = torch.zeros((), requires_grad=True)  # added to each output, it draws a backward pass through them all

    def observe(layer: Any, x: Tensor, output: Tensor) -> Tensor:
        rows, matrix = _as_rows(x), _as_rows(layer.matrix)
        tallies[layer].add_forward(layer, rows, matrix, _as_rows(output))
        if loss is None or not torch.is_grad_enabled():
            return output
        output, kept = output + probe, (rows.clone(), matrix)
        output.register_hook(lambda dy: tallies[layer].add_backward(layer, *kept, _as_rows(dy)))
        return output

    with torch.set_grad_enabled(loss is not None), observed(model, observe):
        result = run_batch(model, batch)
        if loss is not None:
            torch.autograd.grad(loss(result), probe)
    return Ranking(sorted((tallies[layer].result(name) for name, layer in layers.items()), key=_badness, reverse=True))


class _Tally:
    """Sums over the calls of one layer."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}

    @torch.no_grad()
    def add_forward(self, layer: Any, x: Tensor, matrix: Tensor, output: Tensor) -> None:
        bias = None if layer.bias is None else _as_rows(layer.bias)[0]
        self._compare("output", layer.product(x, matrix, bias, None), output)
        self._count("input", x, operands.quantized(x, layer.input_recipe, (), (), layer.input_amax), layer.input_recipe)
        if "weight" not in self.sums:
            self._count("weight", matrix, operands.quantized(matrix, layer.recipe), layer.recipe)

    def add_backward(self, layer: Any, x: Tensor, matrix: Tensor, dy: Tensor) -> None:
        with torch.enable_grad():
            leaf = matrix.detach().requires_grad_()
            (quantized,) = torch.autograd.grad(layer.product(x, leaf, None, SEED), leaf, dy)
        self._compare("weight gradient", quantized, dy.T.float() @ x.float())
        if layer.pretraining:
            rounded = operands.stochastic(dy, torch.tensor(SEED, device=dy.device), INPUT_STREAM, ())
            self._count("gradient", dy, rounded, PRETRAINING_ROWS.name)
        elif layer.grad_recipe is not None:
            self._count("gradient", dy, operands.quantized(dy, layer.grad_recipe), layer.grad_recipe)

    def result(self, name: str) -> LayerError:
        errors = self._error("output"), self._error("weight gradient")
        return LayerError(name, *errors, self._zeroed("input"), self._zeroed("weight"), self._zeroed("gradient"))

    def _compare(self, what: str, quantized: Tensor, wide: Tensor) -> None:
        self._add(what, (quantized.double() - wide.double()).square(), wide.double().square())

    def _count(self, what: str, wide: Tensor, operand: list[Tensor], recipe: str) -> None:
        before, after = wide != 0, operands.values(operand, recipe, wide.shape[1], torch.float32) != 0
        self._add(what, before & ~after, before, before.any(1) & ~after.any(1))

    def _add(self, what: str, *terms: Tensor) -> None:
        self.sums[what] = self.sums.get(what, 0) + torch.stack([term.sum(dtype=torch.float64) for term in terms])

    def _error(self, what: str) -> float | None:
        if what not in self.sums:
            return None
        difference, size = self.sums[what].tolist()
        return sqrt(difference / size) if size else inf if difference else 0.0

    def _zeroed(self, what: str) -> Zeroed | None:
        if what not in self.sums:
            return None
        lost, held, rows = self.sums[what].tolist()
        return Zeroed(lost / held if held else 0.0, int(rows))


def _as_rows(tensor: Any) -> Tensor:
    whole = tensor.detach().full_tensor() if is_distributed(tensor) else tensor.detach()
    return whole.reshape(-1, whole.shape[-1])


def _badness(layer: LayerError) -> float:
    if layer.output_error is None:
        return -1
    return inf if isnan(layer.output_error) else layer.output_error


def _row(layer: LayerError) -> list[str]:
    errors = ["-" if error is None else f"{error:.2%}" for error in (layer.output_error, layer.weight_gradient_error)]
    zeroed = [str(each or "-") for each in (layer.input, layer.weight, layer.gradient)]
    if layer.output_error is None:
        return [layer.name, *errors, *zeroed, "never called"]
    return [layer.name, *errors, *zeroed, f"zero-collapse: {', '.join(layer.collapsed)}" if layer.collapsed else ""]
