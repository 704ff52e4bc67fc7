"""Runs a few lines of PTX with a thread for each set of operands. Values go in and come out as their bits."""

from itertools import product
from math import copysign, isnan

import gmpy2
import ml_dtypes
import numpy as np

from fpsim.emulator import Kernel, emulating

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
MODES = {"rn": gmpy2.RoundToNearest, "rz": gmpy2.RoundToZero, "rm": gmpy2.RoundDown, "rp": gmpy2.RoundUp}


def spelled(*parts):
    """Every opcode with one word from each part. A dash stands for none."""
    return [".".join(word for word in words if word != "-") for words in product(*map(str.split, parts))]


def width(kind):
    return 1 if kind == "pred" else int(kind.removesuffix("x2").lstrip("bsuf")) << kind.endswith("x2")


def launch(body, *arrays, grid=1, block=32, shared=0, rounding="nearest", outside="", **options):
    """In `body`, p0, p1 and so on point to the arrays, and `thread` counts along x through the grid."""
    numbers = range(len(arrays))
    ptx = f"""{outside}
    .entry test({", ".join(f".param .u64 a{n}" for n in numbers)}) {{
        .reg .b64 p<9>, at; .reg .b32 thread, r<9>; .reg .pred q<4>;
        {" ".join(f"ld.param.u64 p{n}, [a{n}];" for n in numbers)}
        mad.lo.u32 thread, %ctaid.x, %ntid.x, %tid.x;
        {body}
    }}"""
    with emulating("sm_100", rounding, triton=False) as emulation:
        Kernel(ptx, "test", **options)[grid, block, shared](*arrays)
    return emulation


def execute(statement, results, operands, rounding="nearest"):
    """`results` gives each register's type, and `operands` its type and values. Returns a list for each result."""
    count = len(next(iter(operands.values()))[1])
    kinds = {name: kind for name, (kind, _) in operands.items()} | results
    arrays = {name: np.zeros(-(-count // 64) * 64, f"u{-(-width(kind) // 8)}") for name, kind in kinds.items()}
    before, after = [], []
    for number, (name, kind) in enumerate(kinds.items()):
        size = arrays[name].itemsize
        place = f"mad.wide.u32 at, thread, {size}, p{number};"
        if kind == "pred":
            load, store = f"ld.u8 r0, [at]; setp.ne.u32 {name}, r0, 0;", f"selp.u32 r0, 1, 0, {name}; st.u8 [at], r0;"
        else:
            load, store = f"ld.b{8 * size} {name}, [at];", f"st.b{8 * size} [at], {name};"
        before += [f".reg .{'pred' if kind == 'pred' else f'b{8 * size}'} {name};"]
        if name in operands:
            arrays[name][:count] = [int(value) % 2 ** width(kind) for value in operands[name][1]]
            before += [place, load]
        if name in results:
            after += [place, store]
    body = "\n".join([*before, f"{statement};", *after])
    launch(body, *arrays.values(), grid=-(-count // 64), block=64, rounding=rounding)
    return [arrays[name][:count].tolist() for name in results]


def check(opcode, result, kinds, rows, meaning, operands=None):
    """`opcode d, a, b, ...` on each row gives the low bits of `meaning` of that row, unless that is None."""
    names = "abce"[: len(kinds)]
    columns = dict(zip(names, zip(kinds, zip(*rows, strict=True), strict=True), strict=True))
    (got,) = execute(f"{opcode} {operands or ', '.join('d' + names)}", {"d": result}, columns)
    due = [meaning(*row) for row in rows]
    assert len(set(due) - {None}) > 1, "the operands tell nothing"
    for row, bits, expected in zip(rows, got, due, strict=True):
        if expected is not None and bits != expected % 2 ** width(result):
            raise AssertionError(f"{opcode} of {[hex(each) for each in row]} gave {bits:#x}, not {expected:#x}")


def wrapped(number, kind):
    number %= 2 ** width(kind)
    return number - 2 ** width(kind) if kind[0] == "s" and number >> width(kind) - 1 else number


def integers(kind):
    """The ends of the range, small numbers, and random ones of every length."""
    if kind == "pred":
        return [0, 1]
    rng, top = np.random.default_rng(0), 2 ** (width(kind) - 1)
    random = [int(rng.integers(2**64, dtype=np.uint64)) >> 64 - length for length in range(width(kind), 3, -5)]
    return [
        wrapped(number, kind) for number in (0, 1, 2, 7, -1, -2, -7, top, top - 1, top + 1, *random, -random[0] // 3)
    ]


def rows_of(*choices, most=400):
    """All combinations, or a seeded sample of them."""
    if np.prod([len(each) for each in choices], dtype=float) <= most:
        return list(product(*choices))
    rng = np.random.default_rng(1)
    return list(zip(*([each[at] for at in rng.integers(len(each), size=most)] for each in choices), strict=True))


def to_bits(number, kind):
    """Of a number that the type holds. NaN is NVIDIA's canonical one; the ISA leaves a float64's open."""
    if isnan(number):
        return None if kind == "f64" else 2 ** (width(kind) - 1) - 1
    return int(np.array(number, FLOATS[kind]).view(f"u{width(kind) // 8}"))


def to_float(bits, kind, flush=False):
    with np.errstate(invalid="ignore"):
        number = float(np.array(bits, f"u{width(kind) // 8}").view(FLOATS[kind]))
    return flushed(number, kind) if flush else number


def flushed(number, kind):
    return copysign(0, number) if abs(number) < float(ml_dtypes.finfo(FLOATS[kind]).smallest_normal) else number


def floats(kind):
    """Both signs of the special values, of neighbours and halves of a last place of 1, and of random ones."""
    info, rng = ml_dtypes.finfo(FLOATS[kind]), np.random.default_rng(2)
    one, normal, infinity = (to_bits(float(number), kind) for number in (1, info.smallest_normal, np.inf))
    plain = [to_bits(number, kind) for number in (0.5, 1.5, 2.5, 3, float(info.eps) / 2)]
    random = [one + int(step) for step in rng.integers(-4 * normal, 4 * normal, 4)]
    magnitudes = [
        0,
        1,
        normal - 1,
        normal,
        one - 1,
        one,
        one + 1,
        infinity - 1,
        infinity,
        infinity + 1,
        *plain,
        *random,
    ]
    return [sign | bits for bits in magnitudes for sign in (0, 2 ** (width(kind) - 1))]


def mpfr_context(kind, mode="rn"):
    info = ml_dtypes.finfo(FLOATS[kind])
    emin = info.minexp - info.nmant + 1
    return gmpy2.context(precision=info.nmant + 1, emin=emin, emax=info.maxexp, subnormalize=True, round=MODES[mode])


def rounded(operation, numbers, kind, mode="rn"):
    """One of MPFR's operations, rounded once."""
    return float(getattr(mpfr_context(kind, mode), operation)(*(gmpy2.mpfr(number, 64) for number in numbers)))


def clamp(number, words):
    if "sat" in words:
        return min(number, 1.0) if number > 0 else 0.0
    return 0.0 if "relu" in words and number <= 0 else number


def check_halves(opcode, kind, rows, meaning, result=None):
    """Like `check`, but a packed type gets another row in its upper halves."""
    result = result or kind
    if not kind.endswith("x2"):
        return check(opcode, result, [kind] * len(rows[0]), rows, meaning)
    half = width(kind) // 2
    pairs = [
        [a % 2**half | b % 2**half << half for a, b in zip(*both, strict=True)]
        for both in zip(rows, rows[::-1], strict=True)
    ]

    def of_both(*packed):
        low, high = (meaning(*(wrapped(each >> shift, kind[:-2]) for each in packed)) for shift in (0, half))
        return low % 2**half | high << half

    return check(opcode, result, [kind] * len(rows[0]), pairs, of_both)
