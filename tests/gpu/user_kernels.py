"""A user's Triton quantizer, right and wrong, for `fpsim check`."""

import torch
import triton
import triton.language as tl

DTYPES, MULTIPLE_OF, NDIM, ARRAYS = ["float32"], "block", 2, "torch"


@triton.jit
def _kernel(source, codes, scales, FAULT: tl.constexpr):
    at = tl.program_id(0) * 128 + tl.arange(0, 128)
    values = tl.load(source + at + (FAULT == "stray"))  # the load
    if FAULT == "dot":
        square = tl.join(values, values).reshape(16, 16).to(tl.float16)
        values, _ = tl.dot(square, square).reshape(128, 2).split()
    amax = tl.reduce(tl.abs(values), 0, _larger)
    scale = (amax if FAULT == "no floor" else _larger(amax, 1e-10)) / 448.0
    tl.store(codes + at, (values / scale).to(tl.float8e4nv))
    tl.store(scales + tl.program_id(0), scale)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b, tl.PropagateNan.ALL)


def _quantizer(fault):
    def quantize(x):
        codes = torch.empty(x.shape, dtype=torch.float8_e4m3fn, device=x.device)
        scales = torch.empty(len(x), x.shape[1] // 128, device=x.device)
        _kernel[(scales.numel(),)](x.contiguous(), codes, scales, fault, num_warps=1)
        return codes, scales

    return quantize


right, stray, dot, no_floor = map(_quantizer, ("", "stray", "dot", "no floor"))
