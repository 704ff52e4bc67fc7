"""Prints what Triton's `.to()` gives for a few values. Run with TRITON_INTERPRET=1."""

import json

import torch
import triton
import triton.language as tl


@triton.jit
def convert(source, target):
    at = tl.program_id(0) + tl.arange(0, 1)
    tl.store(target + at, tl.load(source + at).to(target.dtype.element_ty))


def cast(values, source, target):
    x = torch.as_tensor(values).to(source)
    convert[(len(x),)](x, out := torch.empty_like(x, dtype=target))
    return out.float().tolist()


F32, E4M3, E5M2 = torch.float32, torch.float8_e4m3fn, torch.float8_e5m2
LOW_PAYLOAD = torch.tensor([0x7F800001], dtype=torch.int32).view(F32)
RESULTS = {
    "1.97, 31.5, 1.0625 to e4m3fn": cast([1.97, 31.5, 1.0625], F32, E4M3),
    "NaN to e4m3fn": cast([torch.nan], F32, E4M3),
    "NaN with a low payload to e5m2": cast(LOW_PAYLOAD, F32, E5M2),
    "NaN from e4m3fn": cast([torch.nan], E4M3, F32),
    "inf from e5m2": cast([torch.inf], E5M2, F32),
    "1.007 to bfloat16": cast([1.007], F32, torch.bfloat16),
}
print(json.dumps(RESULTS))
