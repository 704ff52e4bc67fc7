"""How long a new process takes to do its first thing, with kernels already cached on disk."""

import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.results import OURS

PROGRAMS = {
    "import fpsim": "import fpsim",
    "fpsim --help": "import sys; from fpsim.cli import main; sys.argv[1:] = ['--help']; main()",
    "first fastpath.quantize": "import fastpath, numpy; fastpath.quantize(numpy.ones(16, 'float32'), 'nvfp4')",
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_new_process(measure, name):
    def run(*flags):
        command = [sys.executable, *flags, "-c", PROGRAMS[name]]
        return subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, check=True)

    measure({OURS: run}, operation=f"start-up: {name}", case="a new process")
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in run("-X", "importtime").stderr.splitlines()}
    assert loaded & {"torch", "numba"} == ({"numba"} if "fastpath" in name else set())
