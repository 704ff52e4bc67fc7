"""Results of real checks, on the simulator and on backends with a planted fault."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

import fpsim
from fpsim.harness.ops import run_check
from fpsim.harness.ops.check import Settings
from fpsim.harness.report.writing import describe, results_document
from fpsim.harness.sources.backend import Backend
from tests.report.support import HOSTILE


def ties_away(x, format):
    return fpsim.encode(x, format, rounding="nearest-away")


def zeroes_small_tensors(x, recipe):
    return fpsim.quantize(np.where(np.abs(x) < 2.0**-60, 0, x).astype(x.dtype), recipe)


def raises(codes, format):
    raise RuntimeError(HOSTILE)


def results_of(name, **functions):
    module = SimpleNamespace(FORMATS=["e4m3fn"], RECIPES=["mxfp4"], **functions)
    backend, subjects = Backend.of(lambda: module, name), {"encode": "e4m3fn", "decode": "e4m3fn", "quantize": "mxfp4"}
    settings = Settings(max_elements=1, examples=1, report=True)
    results = [run_check(backend, operation, subjects[operation], settings) for operation in functions]
    return json.dumps(results_document([describe(name, {"VERSIONS": {"kernel": "1.0"}})], results))


@pytest.fixture(scope="session")
def recorded():
    return {
        "good": results_of("kernel", encode=fpsim.encode, quantize=fpsim.quantize),
        "bad": results_of("kernel", encode=ties_away, quantize=zeroes_small_tensors),
        "hostile": results_of(HOSTILE, encode=ties_away, decode=raises),
    }


@pytest.fixture
def good(recorded):
    return json.loads(recorded["good"])


@pytest.fixture
def bad(recorded):
    return json.loads(recorded["bad"])


@pytest.fixture
def hostile(recorded):
    """With markup in every text that a backend or an expected-failure file supplies."""
    document = json.loads(recorded["hostile"])
    document["backends"][0] |= {"device": HOSTILE, "versions": {HOSTILE: HOSTILE}, "conventions": [HOSTILE]}
    document["findings"][0] |= {"excused": HOSTILE + "x" * 300, "mismatch_map": [HOSTILE], "sentence": "\x1b[2J\ud800"}
    return document
