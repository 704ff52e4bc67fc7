"""One cast, spelled out."""

from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from fpsim.codec import decode, encode
from fpsim.records import OVERFLOWS, Format, FormatLike, get_format
from fpsim.records.arguments import CAST_DTYPES
from fpsim.records.names import choose
from fpsim.records.policies import ARITHMETIC_ROUNDINGS


def parse_number(text: str) -> float:
    """Decimal, a hexadecimal float such as 0x1.8p3, a fraction such as 1/3, inf or nan."""
    try:
        if "/" in text:
            return float(Fraction(text))
        return float.fromhex(text) if "x" in text.lower() and "p" in text.lower() else float(text)
    except (ValueError, ArithmeticError):
        raise ValueError(f"cannot read {text!r} as a number; write 0.3, 1e-3, 1/3, 0x1.8p3, inf or nan") from None


def _described(code: int, fmt: Format) -> str:
    digits = f"{code:0{fmt.bits}b}"
    fields = (
        digits[: fmt.signed],
        digits[fmt.signed : fmt.signed + fmt.exponent_bits],
        digits[fmt.bits - fmt.mantissa_bits :],
    )
    subnormal = not fmt.twos_complement and 0 < abs(float(decode(code, fmt))) < 2.0**fmt.min_exponent
    return f"0x{code:02x}  {' '.join(filter(None, fields))}  {float(decode(code, fmt))!r}{'  (subnormal)' * subnormal}"


def explain(
    value: float,
    format: FormatLike,
    *,
    dtype: str = "float64",
    rounding: str = "nearest-even",
    overflow: str = "saturate",
) -> Iterator[str]:
    fmt = get_format(format)
    with np.errstate(over="ignore"):
        x = np.array(value).astype(CAST_DTYPES[choose("dtype", dtype, CAST_DTYPES)])
    roundings = ARITHMETIC_ROUNDINGS
    rounding, overflow = choose("rounding", rounding, roundings), choose("overflow policy", overflow, OVERFLOWS)

    def code(rounding: str = rounding, overflow: str = overflow) -> int:
        return int(encode(x, fmt, rounding=rounding, overflow=overflow))

    wide, neighbours = float(x), (code("down", "saturate"), code("up", "saturate"))
    below, above = (float(decode(neighbour, fmt)) for neighbour in neighbours)
    yield (
        f"format    {fmt}: {'sign, ' * fmt.signed}{fmt.exponent_bits} exponent and {fmt.mantissa_bits} "
        f"mantissa bits, bias {fmt.bias}, max {fmt.max:g}"
    )
    yield f"input     {wide!r}  [{x.dtype} {int(x.view(f'u{x.itemsize}')):0{2 * x.itemsize}x}]"
    if below < wide < above:
        share = (wide - below) / (above - below)
        yield f"below     {_described(neighbours[0], fmt)}"
        yield f"above     {_described(neighbours[1], fmt)}"
        yield f"position  {'exactly halfway: a tie' if share == 0.5 else f'{share:.9g} of the way up'}"
    elif np.isnan(wide):
        yield f"position  NaN{'' if fmt.nan_code is not None else f', which {fmt} has no code for'}"
    else:
        yield f"position  {'exactly representable' if below == wide else 'outside the range of the format'}"
    yield f"result    {_described(code(), fmt)}  ({rounding}, {overflow})"
    if np.isfinite(error := float(decode(code(), fmt)) - wide) and error:
        yield f"error     {error:.6g}" + (f"  ({100 * abs(error / wide):.3g}%)" if wide else "")
    others = [(mode, code(rounding=mode)) for mode in roundings] + [
        (policy, code(overflow=policy)) for policy in OVERFLOWS
    ]
    for other in dict.fromkeys(other for _, other in others if other != code()):
        yield f"or        {_described(other, fmt)}  ({', '.join(name for name, same in others if same == other)})"
