"""torch's scaled products, with every scaling recipe on every device."""

from torch.nn.functional import ScalingType, SwizzleType

from fastpath.functional.grouped import scaled_grouped_mm
from fastpath.functional.scaled import scaled_mm

__all__ = ["ScalingType", "SwizzleType", "scaled_grouped_mm", "scaled_mm"]
