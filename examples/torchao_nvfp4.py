"""torchao's quantizer as a bare function: fpsim check examples/torchao_nvfp4.py:quantize --recipe nvfp4"""

from torchao.prototype.mx_formats.nvfp4_tensor import nvfp4_quantize, per_tensor_amax_to_scale

DTYPES, MULTIPLE_OF = ["float32", "bfloat16"], 16


def quantize(x):
    global_scale = per_tensor_amax_to_scale(x.abs().max())
    return *nvfp4_quantize(x, 16, global_scale), global_scale
