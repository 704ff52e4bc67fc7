"""What only the simulator has."""

from typing import Any

from fpsim.records import Format, FormatLike, get_format
from fpsim.records.arguments import check_policy
from fpsim.records.formats import ROUND_TO_ODD


def kernel_format(format: FormatLike) -> Format:
    fmt = get_format(format)
    if fmt.specials == "extended" or fmt.twos_complement or fmt.mantissa_bits > 6:
        raise NotImplementedError(f"the fastpath has no kernels for {fmt}; use fpsim")
    return fmt


def kernel_policy(rounding: str, overflow: str, random_bits: Any, shape: tuple[int, ...]) -> tuple[str, str]:
    rounding, overflow = check_policy(rounding, overflow, random_bits, shape)
    if rounding == ROUND_TO_ODD:
        raise NotImplementedError(f"the fastpath has no kernels for rounding={rounding!r}; use fpsim")
    return rounding, overflow
