"""Loads, stores and atomics, and the faults that they can show."""

import operator

import numpy as np
import pytest

from fpsim.emulator import KernelError, KernelFault
from tests.emulator.support import launch, spelled, width, wrapped


@pytest.mark.parametrize(
    "opcode",
    spelled("ld st", "global", "- v2 v4", "b8 u16 s32 f32")
    + spelled("ld st", "- volatile.global global.cs relaxed.gpu.global global.L1::evict_last", "b64")
    + spelled("ld st", "global", "v2.f64 v8.b32 v4.b64")
    + spelled("ldu.global ld.global.nc ld.global.nc.L2::128B", "u32"),
)
def test_an_access_moves_its_elements_in_order_and_no_others(opcode):
    words, loads = opcode.split("."), opcode.startswith("ld")
    count, bits = int(words[-2][1]) if words[-2] in ("v2", "v4", "v8") else 1, width(words[-1])
    size = bits // 8
    source = np.random.default_rng(0).integers(1, 256, (32, 2, count * size), np.uint8)
    names = [f"v{n}" for n in range(count)]
    registers = "{" + ", ".join(names) + "}"
    whole = f"{opcode} {registers}, [p2+{count * size}];" if loads else f"{opcode} [p3+{count * size}], {registers};"
    single = f"st.b{bits} [p3+{{at}}], {{name}};" if loads else f"ld.b{bits} {{name}}, [p2+{{at}}];"
    singly = " ".join(single.format(at=(count + n) * size, name=name) for n, name in enumerate(names))
    places = " ".join(f"mad.wide.u32 p{n + 2}, thread, {2 * count * size}, p{n};" for n in (0, 1))
    target = np.zeros_like(source)
    launch(f".reg .b{bits} v<8>; {places} {whole + singly if loads else singly + whole}", source, target)
    assert np.array_equal(target[:, 1], source[:, 1]) and not target[:, 0].any()


def test_a_narrow_load_extends_by_its_type():
    cells = np.array([0xF0, 0, 0], np.uint32)
    launch("ld.s8 r0, [p0]; ld.u8 r1, [p0]; st.u32 [p0+4], r0; st.u32 [p0+8], r1;", cells)
    assert cells.tolist() == [0xF0, 0xFFFFFFF0, 0xF0]


@pytest.mark.parametrize("opcode", ["createpolicy.fractional.L2::evict_last.b64"])
def test_a_cache_policy_changes_nothing(opcode):
    cells = np.array([5, 0], np.uint32)
    launch(f"{opcode} p1, 1.0; ld.global.L2::cache_hint.u32 r0, [p0], p1; st.u32 [p0+4], r0;", cells)
    assert cells.tolist() == [5, 5]


@pytest.mark.parametrize("opcode", spelled("cvta", "shared local", "u64"))
def test_shared_memory_is_a_blocks_own_and_local_memory_a_threads(opcode):
    space, out = opcode.split(".")[1], np.zeros((3, 64), np.uint32)
    body = f""".{space} .align 4 .b8 cell[4]; mov.u64 p1, cell; {opcode} p1, p1;
        setp.eq.u32 q0, %tid.x, 40; st.u32 [p1], 0; bar.sync 0; @q0 st.u32 [p1], thread; bar.sync 0;
        ld.{space}.u32 r0, [cell]; cvta.to.global.u64 p0, p0; mad.wide.u32 at, thread, 4, p0; st.global.u32 [at], r0;"""
    launch(body, out, grid=3, block=64)
    seen_by = np.ones(64, int) if space == "shared" else np.arange(64) == 40
    assert np.array_equal(out, np.outer([40, 104, 168], seen_by))


def test_constants_hold_their_initial_values():
    out = np.zeros(4, np.uint16)
    body = """mov.u64 p1, table; mad.wide.u32 at, thread, 2, p1; ld.const.u16 r0, [at];
        mad.wide.u32 at, thread, 2, p0; st.u16 [at], r0;"""
    launch(body, out, block=4, outside=".const .align 2 .u16 table[4] = {7, 300, 9};")
    assert out.tolist() == [7, 300, 9, 0]


ATOMICS = {
    **{name: getattr(operator, f"__{name}__") for name in ("add", "and", "or", "xor")},
    "min": min,
    "max": max,
    "exch": lambda old, b: b,
    "cas": lambda old, b: 77 if old == b else old,
    "inc": lambda old, b: 0 if old >= b else old + 1,
    "dec": lambda old, b: b if old == 0 or old > b else old - 1,
}


@pytest.mark.parametrize(
    "opcode",
    spelled("atom.global red.relaxed.gpu.global", "add min max", "s32 u32 u64")
    + spelled("atom.global", "and or xor exch cas", "b32 b64")
    + spelled("atom.global", "inc.u32 dec.u32 cas.b16 max.s64"),
)
def test_atomics_act_as_if_threads_took_turns(opcode):
    *_, name, kind = opcode.split(".")
    size, dtype = width(kind) // 8, f"{'i' if kind[0] == 's' else 'u'}{width(kind) // 8}"
    operands = np.random.default_rng(0).choice([3, 5, 6, 200, -2], 64).astype(dtype)
    cells, returned = np.array([3, 0, 5, -2]).astype(dtype), operands.copy()
    expected, olds = cells.tolist(), []
    for thread, operand in enumerate(operands.tolist()):
        olds.append(expected[thread % 4])
        expected[thread % 4] = wrapped(ATOMICS[name](olds[-1], operand), kind)
    statement = f"{opcode} {'v, ' if opcode.startswith('atom') else ''}[p0], v{', 77' if name == 'cas' else ''};"
    body = f""".reg .b{8 * size} v; and.b32 r0, thread, 3; mad.wide.u32 p0, r0, {size}, p0;
        mad.wide.u32 at, thread, {size}, p1; ld.b{8 * size} v, [at]; {statement} st.b{8 * size} [at], v;"""
    launch(body, cells, returned, grid=2)
    assert cells.tolist() == expected
    assert returned.tolist() == (olds if opcode.startswith("atom") else operands.tolist())


@pytest.mark.parametrize("opcode", spelled("red.global.add", "f32 f64"))
def test_a_float_atomic_rounds_each_sum_and_counts_as_approximate(opcode):
    cell = np.array([2.0**24 - 2], f"f{width(opcode[-3:]) // 8}")
    emulation = launch(f"{opcode} [p0], 1.0;", cell)
    assert (cell[0], emulation.approximate) == (2**24 + (30 if "f64" in opcode else 0), {opcode})


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("ld.u32 r0, [p0+16]", "a load of 4 bytes at offset 16 is outside argument 1, of 16 bytes"),
        ("st.u8 [p1+-1], 0", "a store of 1 byte at offset -1 is outside argument 2"),
        ("red.add.u32 [p0+16], 1", "an atomic of 4 bytes at offset 16"),
        ("mov.u64 at, 0; ld.u32 r0, [at]", "in none of the kernel's buffers"),
        ("ld.shared.u32 r0, [p0]", "in none of the kernel's buffers"),
        (".shared .b8 tile[8]; st.shared.u32 [tile+8], 0", "outside a shared array, of 8 bytes"),
    ],
)
def test_a_stray_access_is_a_fault_even_where_it_would_land_in_other_memory(statement, message):
    with pytest.raises(KernelFault, match=message) as caught:
        launch(f"{statement};", np.zeros(4, np.uint32), np.zeros(4, np.uint32))
    assert caught.value.kind == "out-of-bounds"


def test_an_access_that_is_masked_off_is_no_fault():
    out = np.zeros(5, np.uint32)
    launch("setp.lt.u32 q0, thread, 5; mad.wide.u32 at, thread, 4, p0; @q0 st.u32 [at], thread;", out)
    assert out.tolist() == [0, 1, 2, 3, 4]


def test_a_misaligned_access_is_an_error():
    with pytest.raises(KernelError, match="misaligned"):
        launch("ld.v2.u32 {r0, r1}, [p0+4];", np.zeros(4, np.uint32))


def test_what_nothing_wrote_is_not_zero():
    out = np.zeros((2, 32), np.uint32)
    body = """.shared .b8 tile[128]; mov.u32 r1, tile; mad.lo.u32 r1, thread, 4, r1; ld.shared.u32 r1, [r1];
        mad.wide.u32 at, thread, 4, p0; st.u32 [at], r0; st.u32 [at+128], r1;"""
    launch(body, out)
    assert out.all()


WRITE, READ, UPDATE = "st.shared.u32 [r1], thread;", "ld.shared.u32 r0, [r2];", "red.shared.add.u32 [r2], 1;"
# r1 is a thread's own cell, and r2 that of its counterpart in the other warp.
CELLS = """.shared .b8 tile[256]; mov.u32 r0, tile; mad.lo.u32 r1, %tid.x, 4, r0; xor.b32 r2, %tid.x, 32;
    mad.lo.u32 r2, r2, 4, r0;"""


@pytest.mark.parametrize("opcode", spelled("bar.sync barrier.sync barrier.cta.sync.aligned"))
@pytest.mark.parametrize(("first", "second"), [(WRITE, READ), (READ, WRITE), (WRITE, UPDATE), (UPDATE, WRITE)])
def test_warps_need_a_barrier_between_them(opcode, first, second):
    launch(f"{CELLS} {first} {opcode} 0; {second}", grid=2, block=64)
    with pytest.raises(KernelFault, match="a barrier is missing") as caught:
        launch(f"{CELLS} {first} bar.warp.sync -1; {second}", grid=2, block=64)
    assert caught.value.kind == "race"


def test_two_warps_stores_need_a_barrier_unless_they_agree():
    launch(f"{CELLS} {WRITE} bar.sync 0; st.shared.u32 [r2], thread;", block=64)
    launch(f"{CELLS} st.shared.u32 [r1], 7; st.shared.u32 [r2], 7;", block=64)
    with pytest.raises(KernelFault, match="overwrites shared memory that another warp writes"):
        launch(f"{CELLS} {WRITE} st.shared.u32 [r2], thread;", block=64)


def test_a_warp_that_skips_a_barrier_has_not_passed_it():
    with pytest.raises(KernelFault, match="a barrier is missing"):
        launch(f"{CELLS} {WRITE} setp.lt.u32 q0, thread, 32; @q0 bar.sync 0; {READ}", block=64)


def test_one_blocks_barrier_does_not_serve_another():
    with pytest.raises(KernelFault, match="a barrier is missing"):
        launch(f"{CELLS} {WRITE} setp.eq.u32 q0, %ctaid.x, 0; @q0 bar.sync 0; {READ}", grid=2, block=64)


def test_threads_may_store_to_one_address_only_if_they_agree():
    launch("st.u32 [p0], 7;", cell := np.zeros(1, np.uint32))
    assert cell[0] == 7
    with pytest.raises(KernelFault, match="different values at one address"):
        launch("st.u32 [p0], thread;", cell)


def test_copies_of_a_sum_may_differ_in_shared_memory_alone():
    body = f"{CELLS} st.shared.u32 [r0], thread;"
    launch(body, shares_copies=True)
    for statement, copies in ((body, False), ("st.u32 [p0], thread;", True)):
        with pytest.raises(KernelFault, match="different values at one address"):
            launch(statement, np.zeros(1, np.uint32), shares_copies=copies)
