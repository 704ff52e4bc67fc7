"""`fpsim gen` and `fpsim verify` on cast rows, as whole commands with their start-up."""

import subprocess
import sys

from benchmarks.results import OURS, Target
from fpsim.golden.rows.export import write
from fpsim.golden.rows.ids import parse_op
from fpsim.golden.rows.stream import Stream

OP = "encode/f32/e4m3fn/nearest-even/saturate"
ROWS, LEAST_RATE = 10_000_000, 2e6
ROW = {"case": f"{ROWS:,} float32 to e4m3fn rows", "work": ROWS, "unit": "rows"}
TARGET = Target(seconds=ROWS / LEAST_RATE)


def fpsim(*arguments):
    subprocess.run([sys.executable, "-m", "fpsim", *arguments], stdout=subprocess.DEVNULL, check=True)


def test_gen(measure):
    measure({OURS: lambda: fpsim("gen", OP, f"--count={ROWS}")}, operation="fpsim gen", target=TARGET, **ROW)


def test_verify(measure, tmp_path):
    write(tmp_path / "rows.hex", Stream(parse_op(OP), ROWS).text(answers=True))
    runs = {OURS: lambda: fpsim("verify", OP, tmp_path / "rows.hex")}
    measure(runs, operation="fpsim verify", target=TARGET, **ROW)
