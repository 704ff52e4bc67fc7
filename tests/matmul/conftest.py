from importlib import import_module

import numpy as np
import pytest


@pytest.fixture(params=["fpsim", "fastpath.cpu.matmul"])
def implementation(request):
    return import_module(request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(4)
