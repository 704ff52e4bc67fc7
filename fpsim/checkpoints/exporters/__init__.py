"""A module for each exporter, and the choice among them."""

from fpsim.checkpoints.exporters.base import Exporter
from fpsim.checkpoints.exporters.compressed_tensors import CompressedTensors
from fpsim.checkpoints.exporters.fp8 import Fp8
from fpsim.checkpoints.exporters.gguf import Gguf
from fpsim.checkpoints.exporters.gpt_oss import GptOss
from fpsim.checkpoints.exporters.mlx import Mlx
from fpsim.checkpoints.exporters.modelopt import ModelOpt
from fpsim.checkpoints.exporters.quark import Quark
from fpsim.checkpoints.exporters.torchao import Torchao
from fpsim.checkpoints.files import Files

# Without a config, the first whose `marks` end a tensor's name.
_EXPORTERS = (Torchao, GptOss, Quark, CompressedTensors, ModelOpt, Fp8, Mlx)
_INTEGER_METHODS = ("gptq", "awq", "auto-round", "hqq", "quanto", "eetq", "bitnet", "exl2", "exl3", "marlin")


def exporter_of(files: Files) -> Exporter:
    """The one that the config names, or else the one that the tensors are named after."""
    if files.is_gguf:
        return Gguf(files, {})
    for kind in reversed(_EXPORTERS):  # MLX may keep the quant_method of the model that it converted
        if (settings := kind.settings_in(files)) is not None:
            return kind(files, settings)
    method = (Exporter.quantization_config(files) or {}).get("quant_method")
    if str(method).lower() in _INTEGER_METHODS or any(name.endswith(".qweight") for name in files.tensors):
        raise ValueError(f"{files.source} is integer-quantized ({method}); only FP4 and FP8 weights can be read")
    if method is not None:
        known = ", ".join(sorted([Gguf.name, *(kind.name for kind in _EXPORTERS)]))
        raise ValueError(f"{files.source} is from an unknown exporter, {method!r}; those that can be read are {known}")
    marked = (kind for kind in _EXPORTERS if any(name.endswith(kind.marks) for name in files.tensors))
    return next(marked, Exporter)(files, {})
