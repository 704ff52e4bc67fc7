"""The fastpath's layers, codecs and collectives as backend functions. torch is imported at the first call of one."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

import fastpath
from fastpath.dispatch import using
from fpsim.records.wire import BACKWARD, FORWARD, HFP8

FUNCTIONS = ("fake_quantize", "linear_step", "blockwise_linear", "wire_encode", "wire_decode", "run_collective")
# Between them: both kinds of scale, packed and whole-byte codes, and a global scale.
CODECS = [*HFP8, "nvfp4", "mxfp4", "fp8-e4m3fn-1x128"]
# The layers add nothing that depends on the recipe, so one of each kind is enough.
TRAINING_RECIPES = ["nvfp4:torchao", "mxfp8-e4m3:ocp", "nvfp4-2d:te", "fp8-e5m2-row:plain", "fp8-e4m3fnuz-1x128:plain"]


@dataclass(frozen=True)
class Layers:
    """`kernels` is fastpath.cpu or fastpath.gpu, and `device` is where they take their tensors."""

    kernels: Any
    device: str

    def fake_quantize(self, x: np.ndarray, recipe: str) -> Any:
        with self._torch():
            return fastpath.fake_quantize(self._tensor(x), recipe)

    def linear_step(
        self,
        x: Any,
        weight: Any,
        grad_output: Any,
        recipe: str,
        *,
        bias: Any = None,
        input_recipe: str | None = None,
        seed: int | None = None,
    ) -> tuple[Any, ...]:
        with self._torch():
            layer = fastpath.nn.convert(self._linear(weight, bias), recipe, input_recipe=input_recipe)
            x = self._tensor(x).requires_grad_()
            if seed is None:
                output = layer(x)
            else:  # the layer would draw a seed of its own
                output = fastpath.nn.quantized_linear(x, layer.weight, layer.bias, recipe, seed=seed)
            (output * self._tensor(grad_output)).sum().backward()
            return output, x.grad, layer.weight.grad, None if bias is None else layer.bias.grad

    def blockwise_linear(self, x: Any, weight: Any, dtype: str, *, bias: Any = None) -> tuple[Any, Any]:
        with self._torch():
            layer = fastpath.nn.BlockwiseQuantLinear.from_float(self._linear(weight, bias), dtype)
            return layer(self._tensor(x)), layer.weight

    def wire_encode(self, x: Any, codec: str = FORWARD, *, row_dim: int = 256) -> Any:
        with self._torch():
            return _codec(codec, row_dim, "float32").encode(self._tensor(x))

    def wire_decode(self, wire: Any, codec: str = FORWARD, *, row_dim: int = 256, output_dtype: str = "float32") -> Any:
        with self._torch():
            return _codec(codec, row_dim, output_dtype).decode(self._tensor(wire))

    def run_collective(
        self, name: str, inputs: list[Any], codec: str = FORWARD, *, row_dim: int = 256, output_dtype: str = "float32"
    ) -> list[Any]:
        with self._torch():
            plans, chosen = fastpath.comm.plans, _codec(codec, row_dim, output_dtype)
            given = [list(map(self._tensor, x)) if name == "all_to_all" else self._tensor(x) for x in inputs]
            start: Callable[..., Any] = getattr(plans, name)
            return _in_step([start(plans.Rank(index, len(given)), x, chosen) for index, x in enumerate(given)])

    @contextmanager
    def _torch(self) -> Iterator[None]:
        if find_spec("torch") is None:
            raise NotImplementedError('the layers and codecs need torch: pip install "torch>=2.11"')
        with using(self.kernels):
            yield

    def _tensor(self, array: np.ndarray) -> Any:
        from fpsim.records.arguments import to_torch

        return to_torch(array.copy()).to(self.device)

    def _linear(self, weight: np.ndarray, bias: np.ndarray | None) -> Any:
        from torch import nn

        linear = nn.Linear(weight.shape[1], weight.shape[0], bias is not None)
        linear.weight = nn.Parameter(self._tensor(weight))
        if bias is not None:
            linear.bias = nn.Parameter(self._tensor(bias))
        return linear


def _codec(name: str, row_dim: int, output_dtype: str) -> Any:
    if name in HFP8:
        return fastpath.comm.Fp8Codec(row_dim, output_dtype, backward=name == BACKWARD)
    return fastpath.comm.BlockCodec(name, row_dim, output_dtype)


def _in_step(plans: list[Any]) -> list[Any]:
    """Runs every rank's plan in this process, handing the messages over where torch.distributed would send them."""
    inboxes: list[Any] = [None] * len(plans)
    while True:
        exchanges, results = [], []
        for plan, inbox in zip(plans, inboxes, strict=True):
            try:
                exchanges.append(plan.send(inbox))
            except StopIteration as finished:
                results.append(finished.value)
        if results:
            return results
        inboxes = [list(column) for column in zip(*(exchange.messages for exchange in exchanges), strict=True)]
