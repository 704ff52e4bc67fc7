"""`fpsim check f.py:fn --producer NAME`."""

from pathlib import Path

import pytest

from fpsim.harness.core.errors import BackendError
from fpsim.harness.ops import checks_of, run_check
from fpsim.harness.ops.check import Settings
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.declarations import Pins

pytest.importorskip("torch")
FILE, GROUPS, TENSOR = Path(__file__).with_name("functions.py"), "fp8-e4m3fn-1x128", "fp8-e4m3fn-tensor"


def examine(function, producer, recipe=GROUPS, **pins):
    pins = Pins(recipes=(recipe,) if recipe else (), producers=(producer,), **pins)
    backend = Backend.open(f"{FILE}:{function}", pins, in_process=True)
    (check,) = checks_of(backend.declared)
    return run_check(backend, *check, Settings(max_elements=1))


@pytest.mark.parametrize(
    ("function", "producer", "recipe", "chain"),
    [
        ("norm", "rmsnorm", None, "normed,output"),
        ("norm_unnamed", "rmsnorm", GROUPS, "normed,output"),
        ("norm_into_buffers", "rmsnorm", GROUPS, "normed,output"),
        ("norm_static", "rmsnorm", TENSOR, "normed,output"),
        ("add_norm_in_place", "add-rmsnorm", GROUPS, "sum,normed,output"),
        ("add_norm_returning_all", "add-rmsnorm", GROUPS, "sum,normed,output"),
        ("silu_column_major", "silu-mul", GROUPS, "activation,output"),
        ("silu_apart", "silu-mul", GROUPS, "activation,output"),
        ("swiglu", "clamped-swiglu", GROUPS, "none"),
        ("layer_norm_quantize", f"{FILE}:layer_norm", GROUPS, None),
        ("geglu_quantize", f"{FILE}:geglu", GROUPS, None),
    ],
)
def test_a_right_function_passes_in_its_own_signature(function, producer, recipe, chain):
    result = examine(function, producer, recipe)
    assert result.verdict == "bounded", result.findings or result.errors
    assert result.subject.endswith(recipe or GROUPS) and chain in (None, result.observed.get("chain"))
    assert ("residual" in result.tested) == (producer == "add-rmsnorm")


@pytest.mark.parametrize(
    ("function", "producer", "recipe", "fault"),
    [
        ("norm_ignoring_eps", "rmsnorm", GROUPS, "epsilon"),
        ("norm_static_inverted", "rmsnorm", TENSOR, "scale-misapplied"),
        ("add_norm_returning_the_old", "add-rmsnorm", GROUPS, "residual"),
        ("silu_swapped", "silu-mul", GROUPS, "activation"),
        ("geglu_quantize", "silu-mul", GROUPS, "activation"),
        ("layer_norm_without_bias", f"{FILE}:layer_norm", GROUPS, "unclassified"),
    ],
)
def test_a_wrong_function_is_named(function, producer, recipe, fault):
    assert [finding.fault for finding in examine(function, producer, recipe).findings] == [fault]


def test_a_declared_chain_is_held():
    assert examine("norm", "rmsnorm", chain="normed,output").verdict == "bounded"
    assert [finding.fault for finding in examine("norm", "rmsnorm", chain="output").findings] == ["rounding-chain"]


def test_an_eps_that_the_user_fixes_is_the_only_one():
    assert examine("norm_ignoring_eps", "rmsnorm", arguments=("eps=1e-6",)).verdict == "bounded"


@pytest.mark.parametrize(
    ("function", "producer", "message"),
    [
        ("silu_swapped", "rmsnorm", "no parameter for weight"),
        ("silu", "silu-mul", "returns floats"),
        ("norm", f"{FILE}:groups", "must give float64 rows"),
        ("norm", f"{FILE}:norm_unnamed", "the producer takes c"),
    ],
)
def test_a_function_that_cannot_be_checked_says_why(function, producer, message):
    with pytest.raises(BackendError, match=message):
        examine(function, producer)
