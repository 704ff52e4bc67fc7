"""What is quantized in a model, and what is not."""

from dataclasses import dataclass
from typing import Any

from torch import nn

from fastpath.nn.blockwise import BlockwiseQuantLinear
from fastpath.nn.conversion import matrices, obstacle, weighted_modules
from fastpath.nn.linear import Quantizing
from fastpath.nn.packed import PackedLinear
from fastpath.nn.tables import table


@dataclass(frozen=True)
class LayerStatus:
    name: str
    kind: str
    weights: int
    quantized: bool
    detail: str  # its settings, or why it is in float


class Summary(list[LayerStatus]):
    def __str__(self) -> str:
        rows = [
            [each.name, each.kind, f"{each.weights:,}", "quantized" if each.quantized else "float", each.detail]
            for each in self
        ]
        done = [each.weights for each in self if each.quantized]
        total = f"{len(done)} of {len(self)} modules are quantized, "
        total += f"with {sum(done):,} of their {sum(each.weights for each in self):,} weights."
        return table(["module", "class", "weights", "runs", ""], rows) + "\n" + total


def summary(model: nn.Module) -> Summary:
    """Each module that holds a weight matrix, embeddings apart, in the model's order. Print it for a table."""
    weighted = dict(weighted_modules(model))
    return Summary(
        _status(name, module)
        for name, module in model.named_modules()
        if name in weighted or isinstance(module, BlockwiseQuantLinear | PackedLinear)
    )


def _status(name: str, module: Any) -> LayerStatus:
    kind = type(module).__name__
    if isinstance(module, BlockwiseQuantLinear | PackedLinear):
        return LayerStatus(name, kind, module.in_features * module.out_features, True, f"stored as {module.recipe}")
    weights = sum(matrix.numel() for matrix in matrices(module))
    if isinstance(module, Quantizing):
        return LayerStatus(name, kind, weights, module.enabled, module.settings())
    return LayerStatus(name, kind, weights, False, obstacle(module) or "not converted")
