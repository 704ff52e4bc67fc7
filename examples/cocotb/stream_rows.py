"""Streams fpsim's rows through a ready/valid unit under Icarus, with random gaps and back-pressure.

    python examples/cocotb/stream_rows.py [BUG_RESULT_MOVES_IN_A_STALL]

For another unit, change the four constants. Each port carries one word of a row; lanes fit one with /packed in the id.
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

import cocotb
from cocotb.clock import Clock
from cocotb.triggers import ClockCycles, RisingEdge
from cocotb_tools.runner import get_results, get_runner

HERE = Path(__file__).resolve().parent
OP = "encode/f32/e4m3fn/nearest-even/saturate"
SOURCES = [HERE / "cast_stream.v", HERE.parent / "verilog/f32_to_e4m3fn.v"]  # the top module's first
INPUTS, OUTPUTS = ["x"], ["code"]

FPSIM = [sys.executable, "-m", "fpsim"]
STALL_CHANCE = 0.3
MOST_IDLE_CYCLES = 1000


async def send(dut, rows):
    for row in rows:
        while random.random() < STALL_CHANCE:
            await RisingEdge(dut.clk)
        for port, word in zip(INPUTS, row.split(), strict=True):
            dut[port].value = int(word, 16)
        dut.in_valid.value = 1
        await RisingEdge(dut.clk)
        while not dut.in_ready.value:
            await RisingEdge(dut.clk)
        dut.in_valid.value = 0


async def receive(dut):
    """The words of the next result, or None if none comes."""
    for _ in range(MOST_IDLE_CYCLES):
        dut.out_ready.value = ready = random.random() >= STALL_CHANCE
        await RisingEdge(dut.clk)
        if ready and dut.out_valid.value:
            values = [dut[port].value for port in OUTPUTS]
            return " ".join(f"{int(value):x}" if value.is_resolvable else "x" for value in values)
    return None


@cocotb.test()
async def every_row_comes_back_right(dut):
    lines = subprocess.check_output([*FPSIM, "gen", OP], text=True).splitlines()
    rows = [line for line in lines if not line.startswith("//")]
    dut.rst.value, dut.in_valid.value, dut.out_ready.value = 1, 0, 0
    Clock(dut.clk, 2, "ns").start()
    await ClockCycles(dut.clk, 2)
    dut.rst.value = 0

    cocotb.start_soon(send(dut, rows))
    answered = []
    for row in rows:
        result = await receive(dut)
        assert result is not None, f"the unit stops after {len(answered)} of {len(rows)} results"
        answered.append(f"{row} {result}\n")
    assert await receive(dut) is None, "the unit gives more results than it was given rows"
    assert subprocess.run([*FPSIM, "verify", OP], input="".join(answered), text=True).returncode == 0


if __name__ == "__main__":
    runner, top = get_runner("icarus"), SOURCES[0].stem
    with tempfile.TemporaryDirectory() as build:
        defines = dict.fromkeys(sys.argv[1:], 1)
        runner.build(sources=SOURCES, hdl_toplevel=top, build_dir=build, defines=defines, timescale=("1ns", "1ps"))
        tests, failures = get_results(runner.test(Path(__file__).stem, top, seed=1))
    sys.exit(bool(failures or not tests))
