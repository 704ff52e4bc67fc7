"""Grids, branches, and what the emulator refuses."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from fpsim.emulator import Kernel, KernelError, UnsupportedInstruction, emulating
from fpsim.emulator.instructions.table import PATTERNS
from fpsim.emulator.kernel import LANES
from tests.emulator.support import execute, launch, spelled

STORE = "mad.wide.u32 at, thread, 4, p0; st.u32 [at], r0;"


def opcodes_with_a_test():
    modules = [import_module(f"tests.emulator.{path.stem}") for path in Path(__file__).parent.glob("test_*.py")]
    tests = [test for module in modules for name, test in vars(module).items() if name.startswith("test_")]
    marks = [mark for test in tests for mark in getattr(test, "pytestmark", ()) if mark.args[:1] == ("opcode",)]
    return [opcode for mark in marks for opcode in mark.args[1]]


def test_every_pattern_of_opcodes_has_a_test():
    tested = opcodes_with_a_test()
    assert [pattern.pattern for pattern, *_ in PATTERNS if not any(map(pattern.fullmatch, tested))] == []


def test_every_thread_of_a_grid_with_three_axes_runs_once():
    grid, block = (5, 41, 3), (7, 3, 2)
    assert np.prod(grid) * 64 > 2 * LANES
    counts = np.zeros((*grid[::-1], *block[::-1]), np.uint32)
    steps = [f"mad.lo.u32 r0, r0, %n{name}.{axis}, %{name}.{axis};" for name in ("ctaid", "tid") for axis in "zyx"]
    body = "mad.wide.u32 at, r0, 4, p0; ld.u32 r1, [at]; add.u32 r1, r1, 1; st.u32 [at], r1;"
    launch(f"mov.u32 r0, 0; {' '.join(steps)} {body}", counts, grid=grid, block=block)
    assert (counts == 1).all()


@pytest.mark.parametrize("relation", ["eq", "lt", "le", "gt", "ge"])
def test_lane_masks(relation):
    launch(f"mov.u32 r0, %lanemask_{relation}; {STORE}", out := np.zeros(64, np.uint32), block=64)
    holds = getattr(int, f"__{relation}__")
    assert out.tolist() == [sum(holds(other, thread % 32) << other for other in range(32)) for thread in range(64)]


@pytest.mark.parametrize("opcode", ["bra", "bra.uni"])
def test_each_thread_loops_as_often_as_it_must(opcode):
    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    loop = f"""mov.u32 d, 0;
        top: setp.eq.u32 q0, a, 1; @q0 bra done;
        add.u32 d, d, 1; and.b32 r1, a, 1; setp.eq.u32 q1, r1, 0; @!q1 bra odd;
        shr.u32 a, a, 1; {opcode} top;
        odd: mad.lo.u32 a, a, 3, 1; {opcode} top;
        done: mov.u32 r1, 0"""
    assert execute(loop, {"d": "u32"}, {"a": ("u32", range(1, 129))}) == [[steps(n) for n in range(1, 129)]]


@pytest.mark.parametrize("opcode", ["ret", "exit"])
def test_a_barrier_does_not_wait_for_threads_that_have_left(opcode):
    body = f"setp.ge.u32 q0, thread, 40; @q0 bra leave; bar.sync 0; mov.u32 r0, 1; {STORE} leave: {opcode}; trap;"
    launch(body, out := np.zeros(64, np.uint32), block=64)
    assert out.tolist() == [1] * 40 + [0] * 24


@pytest.mark.parametrize("opcode", spelled("membar.gl fence.acq_rel.gpu fence.sc.cta griddepcontrol.wait"))
def test_a_fence_changes_nothing(opcode):
    assert execute(f"mov.u32 d, a; {opcode}", {"d": "u32"}, {"a": ("u32", [3, 4])}) == [[3, 4]]


def test_inline_assembly_has_registers_and_labels_of_its_own():
    inner = "{ .reg .b32 d; mov.u32 d, 9; bra end; trap; end: add.u32 a, a, d; }"
    assert execute(f"mov.u32 d, 1; {inner} {inner} add.u32 d, d, a", {"d": "u32"}, {"a": ("u32", [100])}) == [[119]]


@pytest.mark.parametrize("opcode", ["trap"])
def test_a_trap_is_an_error_if_a_thread_reaches_it(opcode):
    launch(f"setp.eq.u32 q0, thread, 32; @q0 {opcode};")
    with pytest.raises(KernelError, match="trapped"):
        launch(f"setp.eq.u32 q0, thread, 31; @q0 {opcode};")


@pytest.mark.parametrize("meeting", ["barrier.sync 0", "bar.warp.sync -1", "shfl.sync.idx.b32 r0, thread, 0, 31, -1"])
def test_threads_that_meet_from_two_branches_are_refused_and_not_blamed(meeting):
    with pytest.raises(UnsupportedInstruction, match="from different branches"):
        launch(f"setp.eq.u32 q0, thread, 3; @q0 bra other; {meeting}; ret; other: {meeting};")


def test_a_deadlock_is_an_error():
    with pytest.raises(KernelError, match="never arrive"):
        launch("setp.eq.u32 q0, thread, 3; @q0 bra other; bar.sync 0; ret; other: bar.warp.sync -1;")


@pytest.mark.parametrize(
    "unknown",
    [
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32",
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes",
        "cvt.rs.satfinite.e4m3x4.f32",
        "add.sat.s32",
        "add.rz.f64",
        "prmt.b32.f4e",
    ],
)
def test_an_unknown_instruction_or_modifier_is_refused_by_name_even_if_no_thread_reaches_it(unknown):
    with pytest.raises(UnsupportedInstruction, match=f"test uses {unknown}, which"):
        launch(f"ret; {unknown} r0, r1;")


def test_a_bad_launch_says_what_is_wrong():
    kernel = Kernel(".entry k(.param .u32 n) { ret; }", "k")
    with pytest.raises(RuntimeError, match="--emulate sm_90"):
        kernel[1, 1](0)
    with emulating("sm_89", triton=False):
        for attempt, message in (
            (lambda: kernel[1, 1](), "takes 1 arguments, got 0"),
            (lambda: kernel[1, 1](2**32), "cannot take 4294967296"),
            (lambda: kernel[1, 1](np.zeros(1)), "takes 4 bytes"),
            (lambda: kernel[1, (32, 33)](0), "1 to 1024 threads"),
            (lambda: kernel[(1, 65536), 1](0), "a grid can be at most"),
            (lambda: kernel[1, 1, 100 << 10](0), "99 KiB"),
        ):
            with pytest.raises((TypeError, ValueError), match=message):
                attempt()
