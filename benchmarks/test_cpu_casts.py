"""The CPU fastpath's casts, beside torch, JAX, ml_dtypes and the memory limit."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import fastpath
from benchmarks.cases import CASES, LARGE, SMALL, peer_library
from benchmarks.memory import plain_pass
from benchmarks.results import LIMIT, OURS, Target
from fpsim import get_format
from fpsim.records.arguments import to_numpy
from fpsim.records.formats import LIBRARY_NAMES


def peer_casts(case, library_name):
    """torch has no cast to FP4, and ml_dtypes takes seconds on the large input."""
    x, dtype, peers = case.array(), getattr(ml_dtypes, library_name), {}
    if (torch := peer_library("torch")) and library_name.startswith("float8"):
        peers["torch"] = partial(case.tensor().to, getattr(torch, library_name))
    if jax := peer_library("jax"):
        operand, cast = jax.device_put(x, jax.devices("cpu")[0]), jax.jit(lambda values: values.astype(dtype))
        peers["JAX"] = lambda: cast(operand).block_until_ready()
    if case != LARGE:
        peers["ml_dtypes"] = partial(x.astype, dtype)
    return peers


@pytest.mark.parametrize("case", CASES, ids=str)
@pytest.mark.parametrize("name", ["e4m3fn", "e5m2", "e2m1"])
def test_encode(measure, name, case):
    x, peers = case.array(), peer_casts(case, LIBRARY_NAMES[get_format(name)])
    runs = {OURS: lambda: fastpath.encode(x, name), **peers}
    if case != SMALL:
        runs[LIMIT] = lambda: plain_pass((x, x.size))
    target = case.target(Target(peer=1.5, limit=0.85, either=True))
    results = measure(runs, operation=f"cast to {name}", case=str(case), work=case.size, target=target)
    for who in peers:
        np.testing.assert_array_equal(to_numpy(results[who])[:16].view(np.uint8), results[OURS][:16])
