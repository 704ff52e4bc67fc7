"""The C and Verilog examples pass, and fail with the right class when built with a planted bug."""

import hashlib
import json
import shlex
import shutil
import subprocess
import sys
from contextlib import closing

import pytest

from fpsim.golden.digests import published_path
from fpsim.harness.ops import run_check
from fpsim.harness.sources.backend import Backend
from tests.bringup.support import (
    CAST,
    ENVIRONMENT,
    FPSIM,
    ROOT,
    build_c,
    faults,
    needs_cc,
    needs_icarus,
    text_of,
    verified,
)

QUANTIZE = "quantize/f32/nvfp4:torchao"
DOT = "dot/e2m1/e2m1/blackwell-fp4/e4m3fn-per-16/k64"
VERILOG = {CAST: ("cast_tb.v", "f32_to_e4m3fn.v"), DOT: ("dot_tb.v", "nvfp4_dot.v")}


def piped(op, command, count=0):
    return verified(op, subprocess.check_output(command, input=text_of(op, answers=False, count=count)), count=count)


def checked(command, operation, subject):
    with closing(Backend.open(f"exec:{shlex.join(map(str, command))}", in_process=True)) as backend:
        return run_check(backend, operation, subject)


def build_verilog(folder, op, bug=None):
    sources = [ROOT / "examples/verilog" / name for name in VERILOG[op]]
    subprocess.run(["iverilog", *([f"-DBUG_{bug}"] if bug else []), "-o", folder / "sim.vvp", *sources], check=True)
    return ["vvp", folder / "sim.vvp"]


@pytest.fixture(scope="module")
def dut(tmp_path_factory):
    return build_c(tmp_path_factory.mktemp("c"))


@needs_cc
@pytest.mark.parametrize(
    "op", [CAST, "encode/f32/e4m3fn/nonfinite", "encode/bf16/e4m3fn", QUANTIZE, "quantize/f32/nvfp4"]
)
def test_c_passes(dut, op):
    outcome = piped(op, [dut], count=3000)
    assert (outcome.status, outcome.result.verdict) == (0, "exact")


@needs_cc
def test_c_on_a_shell_pipe(dut):
    fpsim = shlex.join(FPSIM)
    line = f"{fpsim} gen {CAST} --count=100000 | {shlex.quote(str(dut))} | {fpsim} verify {CAST}"
    assert subprocess.check_output(line, shell=True, text=True, env=ENVIRONMENT).startswith(f"{CAST}: exact, 10")


@needs_cc
def test_c_as_a_backend(dut):
    assert checked([dut], "encode", "e4m3fn").verdict == "exact"
    assert checked([dut], "quantize", "nvfp4").dialect == "nvfp4:torchao"


@needs_cc
@pytest.mark.parametrize("shard", [0x3B, 0xFF])
def test_c_reproduces_published_digests(dut, shard):
    digest = hashlib.sha256(subprocess.check_output([dut, "--shard", f"{shard:x}"])).hexdigest()
    assert digest == json.loads(published_path().read_text())["casts"][CAST]["sha256"][shard]


@needs_cc
def test_ignoring_the_low_bits_passes_bfloat16_and_is_named_on_float32(tmp_path):
    program = build_c(tmp_path, "LOW_BITS_IGNORED")
    assert piped("encode/bf16/e4m3fn", [program], count=50_000).status == 0
    for result in (piped(CAST, [program]).result, checked([program], "encode", "e4m3fn")):
        assert result.findings[0].fault == "double-rounding"
        assert "truncated to bfloat16" in result.findings[0].sentence


@needs_cc
@pytest.mark.parametrize(
    ("bug", "op", "fault"),
    [
        ("TIES_AWAY", CAST, "rounding"),
        ("SUBNORMALS_FLUSHED", CAST, "subnormal"),
        ("UNROUNDED_SCALE", QUANTIZE, "unrounded-scale"),
        ("GLOBAL_SCALE_SKIPS_ELEMENTS", QUANTIZE, "zero-collapse"),
    ],
)
def test_c_bugs_are_named(tmp_path, bug, op, fault):
    assert faults(piped(op, [build_c(tmp_path, bug)])) == [fault]


@needs_icarus
@pytest.mark.parametrize(
    ("op", "bug", "expected"),
    [
        (CAST, None, []),
        (CAST, "SHORT_STICKY", ["double-rounding"]),
        (CAST, "TIES_AWAY", ["rounding"]),
        (CAST, "CLAMP_TO_NAN", ["overflow"]),
        (DOT, None, []),
        (DOT, "NARROW_ALIGNMENT", ["accumulator"]),
        (DOT, "NIBBLES_SWAPPED", ["nibble-order"]),
    ],
)
def test_verilog(tmp_path, op, bug, expected):
    count = 5000 if op == CAST else 0
    (tmp_path / "rows.hex").write_bytes(text_of(op, answers=False, count=count))
    printed = subprocess.check_output([*build_verilog(tmp_path, op, bug), "+rows=rows.hex"], cwd=tmp_path)
    outcome = verified(op, printed, count=count)
    assert (outcome.status, faults(outcome)) == (len(expected), expected)


@needs_icarus
@pytest.mark.parametrize(
    ("bug", "expected"),
    [
        (None, []),
        pytest.param("NARROW_ALIGNMENT", ["accumulator"], marks=pytest.mark.slow),
        pytest.param("NIBBLES_SWAPPED", ["nibble-order"], marks=pytest.mark.slow),
    ],
)
def test_verilog_as_a_backend(tmp_path, bug, expected):
    result = checked(build_verilog(tmp_path, DOT, bug), "dot", "blackwell-fp4")
    assert (result.verdict, faults(result)) == ("fail" if bug else "exact", expected)


@needs_icarus
@pytest.mark.parametrize(("bugs", "verdict"), [([], "exact"), (["BUG_RESULT_MOVES_IN_A_STALL"], "fail")])
def test_cocotb_with_back_pressure(bugs, verdict):
    command = [sys.executable, ROOT / "examples/cocotb/stream_rows.py", *bugs]
    run = subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, timeout=300)
    assert (run.returncode, f"{CAST}: {verdict}" in run.stdout) == (len(bugs), True), run.stdout + run.stderr


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("yosys"), reason="needs Yosys: apt-get install yosys")
@pytest.mark.parametrize("module", ["f32_to_e4m3fn", "nvfp4_dot"])
def test_verilog_synthesizes_without_latches(module):
    script = f"read_verilog {module}.v; synth -noabc -top {module}; check -assert; select -assert-none t:$_DLATCH*"
    subprocess.run(["yosys", "-q", "-p", script], cwd=ROOT / "examples/verilog", check=True)
