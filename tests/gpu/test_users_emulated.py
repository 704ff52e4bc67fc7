"""`--emulate` on a user's Triton kernel."""

from pathlib import Path

from tests.emulator.checking import check, place_of

COMPILED = True
KERNELS = Path(__file__).with_name("user_kernels.py")


def emulated(function):
    return check(f"{KERNELS}:{function}", "fp8-e4m3fn-1x128", "--emulate=sm_90")


def test_a_right_kernel_that_divides_approximately_is_lawful_and_said_to_be_emulated():
    result, described = emulated("right")
    assert (result.verdict, result.dialect, result.findings) == ("lawful", None, [])
    assert any("div.full.f32" in note for note in result.notes)
    assert described["device"] == "sm_90 emulated on the CPU, not run on a GPU"


def test_a_fault_that_holds_however_the_division_rounds_is_found():
    assert "zero-amax" in {finding.fault for finding in emulated("no_floor")[0].findings}


def test_a_stray_load_is_found_with_its_line():
    (finding,) = emulated("stray")[0].findings
    assert finding.fault == "out-of-bounds"
    assert place_of("# the load", KERNELS) in finding.sentence


def test_a_matrix_instruction_is_unsupported_by_name():
    result, _ = emulated("dot")
    assert result.verdict == "unsupported"
    assert ["mma" in reason for reason in result.unchecked] == [True]
