"""FP8 elements under float32 scales: per tensor, row, 1x128 block or 128x128 tile."""

import numpy as np

from fpsim.dialects.base import FLT_TRUE_MIN, ONE, Dialect, Floats


class Plain(Dialect):
    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        return np.where(a == 0, ONE, np.maximum(a / self.Q, FLT_TRUE_MIN))

    def scaled(self, x: Floats, a: Floats, s: Floats, g: Floats) -> Floats:
        return np.clip(x / s, -self.Q, self.Q)


class Torchao(Plain):
    """Float8Tensor, which divides in the input's dtype."""

    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        narrow = self.narrow(a / self.Q)
        return np.where(narrow == 0, super().stored_scale(a, g), narrow)  # the library goes on to divide by zero


class TorchaoTraining(Dialect):
    def multiplier(self, a: Floats) -> Floats:
        return (self.element.max / np.maximum(a.astype(np.float64), 1e-12)).astype(np.float32)

    def stored_scale(self, a: Floats, g: Floats) -> Floats:
        return ONE / self.multiplier(a)

    def scaled(self, x: Floats, a: Floats, s: Floats, g: Floats) -> Floats:
        return x * self.multiplier(a)


DIALECTS: dict[str, type[Dialect]] = {
    "plain": Plain,
    "rocm224": Plain,
    "torchao": Torchao,
    "torchao-training": TorchaoTraining,
}
