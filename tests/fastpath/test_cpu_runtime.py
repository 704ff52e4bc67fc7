"""Threads, forks, imports, the disk cache and other instruction sets."""

import os
import platform
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import fastpath
import fpsim
from fastpath.cpu import pool
from tests.fastpath.cpu_cases import assert_quantizes_alike, assert_same_bits, gaussian

ROOT = Path(__file__).parents[2]


def python(program, cwd=ROOT, **environment):
    environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=cwd, env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.fixture
def three_threads():
    before = fastpath.cpu.get_num_threads()
    fastpath.cpu.set_num_threads(3)
    yield
    fastpath.cpu.set_num_threads(before)


def test_pieces_cover_the_range_once_and_run_side_by_side(three_threads):
    all_started = threading.Barrier(3, timeout=60)

    def piece(start, stop):
        all_started.wait()
        return range(start, stop)

    pieces = pool.run(piece, 1001, pool.LEAST_PIECE)
    assert sorted(index for piece in pieces for index in piece) == list(range(1001))


def test_small_work_runs_inline(three_threads):
    assert pool.run(lambda *bounds: (threading.get_ident(), bounds), 1000, 1) == [(threading.get_ident(), (0, 1000))]


def test_an_error_in_any_piece_reaches_the_caller(three_threads):
    with pytest.raises(ZeroDivisionError):
        pool.run(lambda start, stop: 1 / (stop - 12), 12, pool.LEAST_PIECE)


@pytest.mark.parametrize("count", [0, -1, 5000, 1.5])
def test_bad_thread_counts_are_refused(count):
    with pytest.raises((ValueError, TypeError), match=r"thread count|integer"):
        fastpath.cpu.set_num_threads(count)


def test_callers_on_several_threads_get_the_simulators_bits(three_threads):
    def check(recipe):
        x = gaussian((3, 301, 1235), seed=len(recipe))
        q = assert_quantizes_alike(x, recipe, swizzle="fp4" in recipe)
        assert_same_bits(fastpath.dequantize(q), fpsim.dequantize(q))
        assert_same_bits(fastpath.encode(x, "e4m3fn"), fpsim.encode(x, "e4m3fn"))

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(check, ["nvfp4", "nvfp4-2d", "fp8-e5m2-tensor", "fp8-e4m3fn-128x128"]))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_threads_work_after_a_fork_and_at_exit():
    program = """
import atexit, os, threading
from fastpath.cpu import pool

def meet(parties):
    all_started = threading.Barrier(parties, timeout=20)
    return len(pool.run(lambda *_: all_started.wait(), 3, pool.LEAST_PIECE))

meet(3)
if os.fork() == 0:
    os._exit(meet(3))
print(os.waitstatus_to_exitcode(os.wait()[1]))
atexit.register(lambda: print(meet(1)))
"""
    assert python(program, FASTPATH_NUM_THREADS=" 3 ") == ["3", "3"]


BORROWING = """
import os, signal, sys, threading, numpy, torch
torch.set_num_threads(3)

def meet():
    from fastpath.cpu import pool
    all_started = threading.Barrier(3, timeout=20)
    names = pool.run(lambda *_: (all_started.wait(), threading.current_thread().name)[1], 3, pool.LEAST_PIECE)
    return "own" if any(name.startswith("fastpath") for name in names) else "torch's"

def in_child(function):
    sys.stdout.flush()
    if os.fork() == 0:
        signal.alarm(60)
        print(function(), flush=True)
        os._exit(0)
    assert os.wait()[1] == 0, "the child hung"
"""


@pytest.mark.skipif(sys.platform != "linux" or not find_spec("torch"), reason="borrows torch's threads on Linux")
@pytest.mark.parametrize(
    ("program", "printed"),
    [
        pytest.param(
            """
print(meet())
in_child(meet)
in_child(lambda: torch.ones(1 << 20).exp().numel())
from fastpath.cpu import pool
print(meet(), len(pool.run(lambda *_: pool.run(max, 3, pool.LEAST_PIECE), 3, pool.LEAST_PIECE)))
try:
    pool.run(lambda start, stop: 1 / (stop - 12), 12, pool.LEAST_PIECE)
except ZeroDivisionError:
    print("raised")
torch.set_num_threads(2)
print(meet())
""",
            ["torch's", "own", "1048576", "torch's", "3", "raised", "own"],
            id="we-start-the-team",
        ),
        pytest.param(
            "torch.ones(1 << 20).exp()\nin_child(meet)", ["own"], id="forked-before-import", marks=pytest.mark.slow
        ),
    ],
)
def test_torchs_threads_are_borrowed_but_never_across_a_fork(program, printed):
    assert python(BORROWING + program, FASTPATH_NUM_THREADS="3") == printed


def test_libraries_load_only_when_needed():
    program = """
import sys, numpy, fastpath
loaded = lambda: print(",".join(name for name in ("numba", "torch", "triton") if name in sys.modules) or "none")
loaded()
fastpath.amax(numpy.ones(16, "float32"))
loaded()
"""
    assert python(program) == ["none", "numba"]


def test_a_kernel_is_cached_until_a_module_that_it_uses_changes(tmp_path):
    (tmp_path / "inner.py").write_text("from fastpath.cpu.tracing import traced\n@traced\ndef f(x): return x + 1\n")
    (tmp_path / "outer.py").write_text(
        "from fastpath.cpu.inner import f\nfrom fastpath.cpu.jit import kernel\n@kernel\ndef k(x): return f(x)\n"
    )
    program = """
import fastpath.cpu
fastpath.cpu.__path__.append(".")
from fastpath.cpu.outer import k
print(k(1), len(k.stats.cache_hits))
"""
    assert python(program, tmp_path) == ["2", "0"]
    assert python(program, tmp_path) == ["2", "1"]
    (tmp_path / "inner.py").write_text((tmp_path / "inner.py").read_text().replace("+ 1", "+ 10"))
    assert python(program, tmp_path) == ["11", "0"]


def test_cached_code_for_another_dtype_is_not_used(tmp_path):
    (tmp_path / "lone.py").write_text("from fastpath.cpu.jit import kernel\n@kernel\ndef k(x): return x[0]\n")
    program = "import numpy, lone; print(lone.k(numpy.int16([-1])), lone.k(numpy.uint16([65535])))"
    assert python(program, tmp_path, NUMBA_CACHE_DIR=str(tmp_path)) == ["-1", "65535"]
    first, second = sorted(tmp_path.rglob("*.nbc"))
    first.write_bytes(second.read_bytes())  # what a race between two writers leaves
    assert python(program, tmp_path, NUMBA_CACHE_DIR=str(tmp_path)) == ["-1", "65535"]


def test_a_kernel_runs_with_nowhere_to_cache_it(tmp_path):
    """Files stand where the cache directories would go, which stops root too."""
    (tmp_path / "__pycache__").touch()
    (tmp_path / "lone.py").write_text("from fastpath.cpu.jit import kernel\n@kernel\ndef k(x): return x + 1\n")
    nowhere = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"), str(tmp_path / "__pycache__"))
    assert python("from lone import k; print(k(1), k.stats.cache_path)", tmp_path, **nowhere) == ["2", "None"]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="compiles for older x86 machines")
@pytest.mark.parametrize(
    ("cpu", "features"), [("x86-64-v3", "+avx2,+fma,+f16c"), pytest.param("generic", "", marks=pytest.mark.slow)]
)
def test_narrower_vector_units_give_the_same_bits(cpu, features):
    program = """
from tests.fastpath.cpu_cases import *
for recipe in ("nvfp4:compressed-tensors", "mxfp8-e5m2", "fp8-e4m3fnuz-1x128:torchao"):
    q = assert_quantizes_alike(with_specials(near_ties((99, 301), np.float16, (-26, 16))), recipe)
    assert_same_bits(fastpath.dequantize(q, "float16"), fpsim.dequantize(q, "float16"))
print("same")
"""
    assert python(program, NUMBA_CPU_NAME=cpu, NUMBA_CPU_FEATURES=features) == ["same"]


def test_a_misspelt_name_is_not_looked_for_as_a_module():
    for module in (fastpath, fastpath.cpu):
        with pytest.raises(AttributeError, match="no attribute 'quantise'"):
            module.quantise(np.ones(16), "nvfp4")
