"""Runs each test of this directory in a worker process, since Triton fixes at import whether it interprets or compiles.

Tests run on the GPU where there is one and in the interpreter elsewhere. A module that sets COMPILED is never
interpreted. Arguments travel by pickle, so they cannot be live fixtures.
"""

from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.util import find_spec
from inspect import signature
from multiprocessing import get_context
from pathlib import Path

import pytest

from tests.gpu import worker

_workers = {}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.triton)


def pytest_runtest_setup():
    if not (find_spec("torch") and find_spec("triton")):
        pytest.skip("needs torch and triton: pip install '.[gpu]'")


def pytest_pyfunc_call(pyfuncitem):
    compiled = getattr(pyfuncitem.module, "COMPILED", False)
    if compiled not in _workers:
        _workers[compiled] = ProcessPoolExecutor(1, get_context("spawn"), worker.start, (compiled,))
    arguments = {name: pyfuncitem.funcargs[name] for name in signature(pyfuncitem.obj).parameters}
    try:
        skipped = (
            _workers[compiled].submit(worker.run, pyfuncitem.path.stem, pyfuncitem.originalname, arguments).result()
        )
    except BrokenProcessPool:
        del _workers[compiled]
        raise
    if skipped:
        pytest.skip(skipped)
    return True


def pytest_sessionfinish():
    while _workers:
        _workers.popitem()[1].shutdown()
