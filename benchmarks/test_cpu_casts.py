"""The CPU fastpath's casts, beside torch, JAX, ml_dtypes and the memory limit."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

import fastpath
from benchmarks.cases import CASES, LARGE, SMALL
from benchmarks.memory import plain_pass
from benchmarks.results import LIMIT, OURS, Target
from fpsim import get_format
from fpsim.records.arguments import to_numpy
from fpsim.records.formats import LIBRARY_NAMES

CONTESTS = [
    pytest.param(name, case, who, id=f"{name}-{case}-{who}")
    for name in ("e4m3fn", "e5m2", "e2m1")
    for case in CASES
    for who in (OURS, LIMIT, "torch", "JAX", "ml_dtypes")
    # torch has no cast to FP4, and ml_dtypes takes seconds on the large input.
    if (name, who) != ("e2m1", "torch") and (case, who) not in ((LARGE, "ml_dtypes"), (SMALL, LIMIT))
]


def peer_cast(who, case, library_name):
    x, dtype = case.array(), getattr(ml_dtypes, library_name)
    if who == "torch":
        return partial(case.tensor().to, getattr(pytest.importorskip("torch"), library_name))
    if who == "JAX":
        jax = pytest.importorskip("jax")
        operand, cast = jax.device_put(x, jax.devices("cpu")[0]), jax.jit(lambda values: values.astype(dtype))
        return lambda: cast(operand).block_until_ready()
    return partial(x.astype, dtype)


@pytest.mark.parametrize(("name", "case", "who"), CONTESTS)
def test_encode(measure, name, case, who):
    x, target = case.array(), case.target(Target(peer=1.5, limit=0.8, either=True))
    timed = partial(measure, operation=f"cast to {name}", case=str(case), who=who, work=case.size, target=target)
    if who == OURS:
        timed(lambda: fastpath.encode(x, name))
    elif who == LIMIT:
        timed(lambda: plain_pass((x, x.size)))
    else:
        theirs = timed(peer_cast(who, case, LIBRARY_NAMES[get_format(name)]))
        np.testing.assert_array_equal(to_numpy(theirs)[:16].view(np.uint8), fastpath.encode(x[:16], name))
