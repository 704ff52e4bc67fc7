"""llama.cpp's GGUF, where a block's scales lie before its codes and byte j holds elements j and j + half a block."""

import numpy as np

from fpsim.checkpoints.exporters.base import Exporter
from fpsim.checkpoints.flaws import Flaw, Unreadable
from fpsim.checkpoints.layers import ALL, Layer
from fpsim.records import Packed, get_recipe
from fpsim.records.formats import E4M3FN

# By scheme family: the scales that lead a run of blocks, and the bytes of one block's codes.
_RUNS = {"mx": (1, 16), "nvfp4": (4, 8)}
_SCHEMES = {"MXFP4": "mxfp4", "NVFP4": "nvfp4"}


class GgufLayer(Layer):
    def _runs(self, expert: int, rows: slice) -> tuple[np.ndarray, np.ndarray]:
        count, width = _RUNS[self.recipe.scheme.family]
        runs = super().read_codes(expert, rows).reshape(-1, count * (1 + width))
        return runs[:, :count], runs[:, count:]

    def read_codes(self, expert: int, rows: slice = ALL) -> np.ndarray:
        pairs = np.ascontiguousarray(self._runs(expert, rows)[1]).view("<u2")
        halves = [(pairs & 0xF) | (pairs >> 4 & 0xF0), (pairs >> 4 & 0xF) | (pairs >> 8 & 0xF0)]
        half_block = f"u{_RUNS[self.recipe.scheme.family][1] // 2}"
        joined = np.stack([half.astype(np.uint8).view(half_block) for half in halves], axis=-1)
        return joined.view(np.uint8).reshape(-1, self.shape[-1] // 2)

    def stored_scales(self, expert: int) -> np.ndarray:
        return np.ascontiguousarray(self._runs(expert, ALL)[0])

    def packed(self) -> Packed:
        """ggml reads the E4M3 scale 0x7F as zero."""
        q = super().packed()
        if self.recipe.scheme.scale_format == E4M3FN:
            q.scales[q.scales == E4M3FN.nan_code] = 0
        return q


class Gguf(Exporter):
    name = "gguf"
    dialects = ("gguf", "modelopt")
    scales = ()
    global_scales = (".scale",)
    fuses = builds_from_config = False

    def foreign_format(self, name: str) -> str | None:
        dtype = self.tensors[f"{name}.weight"].dtype
        return None if dtype in _SCHEMES else f"{dtype} integers"

    def needs_global_scale(self, name: str) -> bool:
        return False

    def layer(self, name: str) -> Layer:
        codes = self.tensors[f"{name}.weight"]
        if not codes.size or len(codes.shape) not in (2, 3):
            raise Unreadable(Flaw("shape", name, f"its weight is {codes}, which is no matrix or stack of matrices"))
        scheme, global_scale = self._with_global_scale(name, get_recipe(_SCHEMES[codes.dtype]).scheme, codes.shape)
        return GgufLayer(name, self.recipe_of(scheme), codes.shape, codes, codes, global_scale, self.input_scale(name))
