"""gpt-oss: stacks of MXFP4 experts, with an axis for the 16 bytes of each block."""

from functools import cached_property

from fpsim.checkpoints.exporters.base import Declared, Exporter
from fpsim.checkpoints.names import Patterns
from fpsim.checkpoints.stored import Stored


class GptOss(Exporter):
    name, method = "gpt-oss", "mxfp4"
    dialects = ("triton-kernels",)
    marks = ("_blocks", "_weight.blocks")
    codes = ("_blocks", ".blocks")
    scales = ("_scales", ".scales")
    fuses = False
    exempts_head = True

    @cached_property
    def exempt(self) -> Patterns:
        return Patterns(self.settings.get("modules_to_not_convert"))

    def declared(self, name: str) -> list[Declared]:
        return [Declared("mxfp4")]

    def shape(self, name: str, codes: Stored) -> tuple[int, ...]:
        return (*codes.shape[:-2], 2 * codes.shape[-2] * codes.shape[-1]) if len(codes.shape) > 2 else ()
