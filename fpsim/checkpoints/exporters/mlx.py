"""mlx-lm: codes in 32-bit words, and no quant_method."""

import numpy as np

from fpsim.checkpoints.exporters.base import Declared, Exporter, Settings
from fpsim.checkpoints.files import Files
from fpsim.checkpoints.layers import Layer
from fpsim.checkpoints.stored import Stored

_MODES = {"nvfp4": ("nvfp4", 4, 16), "mxfp4": ("mxfp4", 4, 32), "mxfp8": ("mxfp8-e4m3", 8, 32)}


class MlxLayer(Layer):
    def read_global(self) -> np.ndarray | None:
        """MLX stores the amax itself, and its kernels divide that by 6 * 448."""
        amax = super().read_global()
        return None if amax is None else np.asarray(amax / np.float32(2688))


class Mlx(Exporter):
    name = "mlx"
    dialects = ("mlx", "torchao")
    marks = scales = (".scales",)
    global_scales = (".global_scale",)
    extras = (".biases",)
    layer_class = MlxLayer
    fuses = builds_from_config = False

    @classmethod
    def settings_in(cls, files: Files) -> Settings | None:
        settings = files.config.get("quantization")
        return settings if isinstance(settings, dict) and "bits" in settings else None

    def _entry(self, name: str) -> Settings:
        own = self.settings.get(name)
        return own if isinstance(own, dict) else self.settings

    def declared(self, name: str) -> list[Declared]:
        if not (entry := self._entry(name)):
            return []
        if self.settings.get(name) is False:
            return [Declared("float")]
        if (mode := entry.get("mode", "affine")) not in _MODES:
            return [Declared(f"{entry.get('bits')}-bit {mode} integers", foreign=True)]
        scheme, bits, size = _MODES[mode]
        stated = entry.get("bits", bits), entry.get("group_size", size)
        return [Declared(scheme if stated == (bits, size) else "{} of {} bits in groups of {}".format(mode, *stated))]

    def foreign_format(self, name: str) -> str | None:
        if self.part(name, self.extras) is None:
            return None
        return next((one.scheme for one in self.declared(name) if one.foreign), "affine integers")

    def element(self, name: str, codes: Stored) -> str:
        """Eight words to a scale are MXFP8's 32 elements; the FP4 modes have two or four."""
        scales = self.part(name, self.scales)
        if mode := self._entry(name).get("mode"):
            return "e4m3fn" if mode == "mxfp8" else "e2m1"
        return "e4m3fn" if scales and codes.size == 8 * scales.size else "e2m1"

    def needs_global_scale(self, name: str) -> bool:
        return bool(self._entry(name).get("global_scale"))
