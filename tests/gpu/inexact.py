"""A kernel with planted faults, for the PTX lint to find."""

import triton
import triton.language as tl


@triton.jit
def kernel(values, FAULT: tl.constexpr):
    pointers = values + tl.arange(0, 128)
    x = tl.load(pointers)
    if FAULT == "slash":
        x = 3.0 / x
    elif FAULT == "flush":
        x = tl.exp2(x)
    elif FAULT == "sum":
        x += 3.0
    else:
        x = tl.div_rn(3.0, x) * x + 1.0
    tl.store(pointers, x)
