"""Devices made of Python functions, and the command line in a subprocess."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fpsim.golden.rows.ids import parse_op
from fpsim.golden.rows.layout import render
from fpsim.golden.rows.stream import Stream
from fpsim.harness.runner.recorded.verify import verify

ROOT = Path(__file__).parents[2]
CAST = "encode/f32/e4m3fn/nearest-even/saturate"
needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler: apt-get install gcc")
needs_icarus = pytest.mark.skipif(not shutil.which("iverilog"), reason="needs Icarus: apt-get install iverilog")
FPSIM = [sys.executable, "-m", "fpsim"]
ENVIRONMENT = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))}


def cli(*arguments, **options):
    command = [*FPSIM, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=ENVIRONMENT, timeout=300, **options)


def text_of(op, *, answers=True, **sizes):
    return b"".join(Stream(parse_op(op), **sizes).text(answers=answers))


def verified(op, text, chunk=1 << 16, **sizes):
    return verify(parse_op(op), (text[start : start + chunk] for start in range(0, len(text), chunk)), **sizes)


def through(op, device, count=0, **options):
    """The outcome for a device that maps a table of inputs to a table of outputs."""
    op = parse_op(op)
    columns = [*op.inputs, *op.outputs]
    rows = (render(columns, piece.inputs | device(piece.inputs)) for piece in Stream(op, count).pieces())
    return verify(op, rows, count=count, **options)


def faults(result):
    return [finding.fault for finding in getattr(result, "result", result).findings]


def build_c(folder, bug=None):
    program = folder / f"dut-{bug}"
    sources = sorted((ROOT / "examples/c").glob("*.c"))
    flags = ["-std=c99", "-O1", "-Wall", "-Wextra", "-Werror", "-ffp-contract=off", *([f"-DBUG_{bug}"] if bug else [])]
    subprocess.run(["cc", *flags, "-o", program, *sources, "-lm"], check=True)
    return program
