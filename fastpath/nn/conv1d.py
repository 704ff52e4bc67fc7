"""GPT-2's linear layer, quantized. Only `convert` imports this, on meeting one, since it needs transformers."""

from torch import Tensor
from transformers.pytorch_utils import Conv1D

from fastpath.nn.linear import Quantizing


class QuantizedConv1D(Quantizing, Conv1D):
    """Its weight is stored [in_features, out_features], and blocks run along in_features as in any other layer."""

    @property
    def matrix(self) -> Tensor:
        return self.weight.T

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)  # under Conv1D's name for the argument

    def __repr__(self) -> str:
        return f"{type(self).__name__}(nf={self.nf}, nx={self.nx}, {self.settings()})"
