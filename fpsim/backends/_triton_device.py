"""Where Triton kernels run: in the emulator if that was asked for, on a GPU if there is one, or else interpreted.

Import this before triton, which reads TRITON_INTERPRET when it is imported.
"""

import os

import torch

from fpsim.emulator.session import current, in_progress
from fpsim.harness.sources import emulation

EMULATED = bool(in_progress)
if not (EMULATED or torch.cuda.is_available()):
    os.environ["TRITON_INTERPRET"] = "1"

import triton  # noqa: E402

INTERPRETED = bool(triton.knobs.runtime.interpret)
if EMULATED:
    TENSORS, DESCRIPTION = "cpu", current().description
elif INTERPRETED:
    TENSORS, DESCRIPTION = "cpu", emulation.INTERPRETED
else:
    TENSORS, DESCRIPTION = "cuda", f"ran on a GPU, {torch.cuda.get_device_name()}"
