"""Instructions that pass values between lanes, against the PTX ISA's definitions worked out lane by lane."""

import operator
from functools import reduce
from math import isnan

import numpy as np
import pytest

from tests.emulator.support import execute, launch, spelled, to_bits, to_float, wrapped

THREADS = range(128)
VALUES = np.random.default_rng(7).integers(2**32, size=len(THREADS)).tolist()
# Each thread's mask, when a warp works as one, in halves, and as its even and odd lanes.
GROUPINGS = {
    "whole": [0xFFFFFFFF for _ in THREADS],
    "halves": [0xFFFF << (thread & 16) for thread in THREADS],
    "alternate": [0x55555555 << (thread & 1) for thread in THREADS],
}


def members(thread, masks):
    return [thread // 32 * 32 + lane for lane in range(32) if masks[thread] >> lane & 1]


def source_lane(mode, lane, b, c):
    """The lane that is read, and whether it was in range."""
    b, last, segment = b & 31, c & 31, c >> 8 & 31
    highest, lowest = lane & segment | last & ~segment, lane & segment
    wanted = {"up": lane - b, "down": lane + b, "bfly": lane ^ b, "idx": lowest | b & ~segment}[mode]
    in_range = wanted >= highest if mode == "up" else wanted <= highest
    return wanted if in_range else lane, in_range


@pytest.mark.parametrize("opcode", spelled("shfl.sync", "up down bfly idx", "b32"))
@pytest.mark.parametrize("segment", [32, 8, 2])
@pytest.mark.parametrize("step", ["0", "1", "5", "16", "35", "b"])
def test_shuffles(opcode, segment, step):
    mode = opcode.split(".")[2]
    limits = 32 - segment << 8 | (0 if mode == "up" else 31)
    steps = [value % 37 if step == "b" else int(step) for value in VALUES]
    operands = {"a": ("b32", VALUES), "b": ("b32", steps)}
    values, in_range = execute(f"{opcode} d|e, a, {step}, {limits}, -1", {"d": "b32", "e": "pred"}, operands)
    origins = [source_lane(mode, thread % 32, steps[thread], limits) for thread in THREADS]
    assert values == [VALUES[thread // 32 * 32 + origins[thread][0]] for thread in THREADS]
    assert in_range == [valid for _, valid in origins]


def test_a_shuffle_from_outside_the_mask_gives_neither_lanes_value():
    operands = {"a": ("b32", VALUES), "m": ("b32", GROUPINGS["halves"])}
    assert execute("shfl.sync.bfly.b32 d, a, 8, 31, m", {"d": "b32"}, operands) == [[VALUES[t ^ 8] for t in THREADS]]
    assert not set(execute("shfl.sync.bfly.b32 d, a, 16, 31, m", {"d": "b32"}, operands)[0]) & set(VALUES)


@pytest.mark.parametrize(
    "opcode", spelled("redux.sync", "add min max", "s32 u32") + spelled("redux.sync", "and or xor", "b32")
)
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_integer_reductions(opcode, grouping):
    *_, name, kind = opcode.split(".")
    combine = {"min": min, "max": max}.get(name) or getattr(operator, f"__{name}__")
    sparse = [1 << value % 32 for value in VALUES]  # or every `and` would be zero, and every `or` all ones
    values = [wrapped(value, kind) for value in {"and": [~bit for bit in sparse], "or": sparse}.get(name, VALUES)]
    masks = GROUPINGS[grouping]
    (got,) = execute(f"{opcode} d, a, m", {"d": kind}, {"a": (kind, values), "m": ("b32", masks)})
    assert got == [reduce(combine, (values[other] for other in members(t, masks))) % 2**32 for t in THREADS]


@pytest.mark.parametrize("opcode", spelled("redux.sync", "min max", "- abs", "- NaN", "f32"))
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_float_reductions(opcode, grouping):
    values, masks = [value & 0xBFFFFFFF for value in VALUES], GROUPINGS[grouping]
    values[5], values[96:] = 0xFFC00001, [0x7FC00000] * 32

    def meaning(thread):
        given = [to_float(values[other], "f32") for other in members(thread, masks)]
        numbers = [abs(x) if "abs" in opcode else x for x in given if not isnan(x)]
        if len(numbers) < (len(given) if "NaN" in opcode else 1):
            return 0x7FFFFFFF
        return to_bits(min(numbers) if "min" in opcode else max(numbers), "f32")

    (got,) = execute(f"{opcode} d, a, m", {"d": "f32"}, {"a": ("f32", values), "m": ("b32", masks)})
    assert got == list(map(meaning, THREADS))


@pytest.mark.parametrize("opcode", spelled("vote.sync", "all.pred any.pred uni.pred ballot.b32"))
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_votes(opcode, grouping):
    *_, name, kind = opcode.split(".")
    votes, masks = [0] * 32 + [1] * 32 + [1, 0] * 16 + [value & 1 for value in VALUES[:32]], GROUPINGS[grouping]

    def meaning(thread):
        cast = {other % 32: votes[other] for other in members(thread, masks)}
        outcomes = {"all": all(cast.values()), "any": any(cast.values()), "uni": len(set(cast.values())) == 1}
        return outcomes.get(name, sum(vote << lane for lane, vote in cast.items()))

    (got,) = execute(f"{opcode} d, a, m", {"d": kind}, {"a": ("pred", votes), "m": ("b32", masks)})
    assert got == list(map(meaning, THREADS))


@pytest.mark.parametrize("opcode", ["activemask.b32"])
def test_the_active_mask_leaves_out_lanes_that_branched(opcode):
    operands = {"a": ("pred", [thread % 4 != 1 for thread in THREADS])}
    (got,) = execute(f"mov.b32 d, 0; @a bra past; {opcode} d; past: bar.warp.sync -1", {"d": "b32"}, operands)
    assert got == [0x22222222 * (thread % 4 == 1) for thread in THREADS]


@pytest.mark.parametrize("opcode", ["bar.warp.sync"])
def test_a_warp_waits_for_lanes_whose_code_comes_later(opcode):
    cells = np.zeros(2, np.uint32)
    body = f"""setp.eq.u32 q0, thread, 7; @q0 bra late;
        meet: {opcode} -1; ld.u32 r0, [p0]; st.u32 [p0+4], r0; ret;
        late: st.u32 [p0], 9; bra meet;"""
    launch(body, cells)
    assert cells.tolist() == [9, 9]


@pytest.mark.parametrize(
    "opcode", spelled("ldmatrix stmatrix", "sync.aligned.m8n8", "x1 x2 x4", "- trans", "shared.b16")
)
def test_matrix_moves(opcode):
    """Lane 8m + r gives the address of row r of matrix m. Lane 4r + c holds columns 2c and 2c + 1 of each row r."""
    count, rng = int(opcode.split(".")[4][1]), np.random.default_rng(1)
    memory, rows = rng.integers(1, 2**16, (2, 32, 8), np.uint16), rng.permutation(32).astype(np.uint32)
    held, written = np.zeros((2, 32, 4, 2), np.uint16), np.zeros_like(memory)
    for warp, lane, matrix, half in np.ndindex(2, 32, count, 2):
        row, column = (lane // 4, lane % 4 * 2 + half)[:: -1 if "trans" in opcode else 1]
        place = warp, rows[8 * matrix + row], column
        held[warp, lane, matrix, half] = written[place] = memory[place]

    registers, four = "{" + ", ".join(f"r{n}" for n in range(count)) + "}", "{r0, r1, r2, r3}"
    zeros = "mov.b32 r0, 0; mov.b32 r1, 0; mov.b32 r2, 0; mov.b32 r3, 0;"
    if opcode.startswith("ld"):
        given, expected = memory, held
        middle = f"st.shared.v4.b32 [r5], {four}; bar.sync 0; {zeros} {opcode} {registers}, [r4];"
    else:
        given, expected = held, written
        middle = f"st.shared.v4.b32 [r5], {{0, 0, 0, 0}}; bar.sync 0; {opcode} [r4], {registers}; bar.sync 0;"
        middle += f"ld.shared.v4.b32 {four}, [r5];"
    body = f""".shared .align 16 .b8 tile[1024];
        mad.wide.u32 at, %laneid, 4, p1; ld.u32 r4, [at]; mad.lo.u32 r4, %warpid, 32, r4;
        mov.u32 r5, tile; mad.lo.u32 r4, r4, 16, r5; mad.lo.u32 r5, thread, 16, r5;
        mad.wide.u32 at, thread, 16, p0; ld.v4.b32 {four}, [at]; {middle} st.v4.b32 [at], {four};"""
    launch(body, got := given.copy(), rows, block=64)
    assert got.tobytes() == expected.tobytes()
