from types import SimpleNamespace

import pytest

import fpsim
from fpsim.harness.ops import run_check
from fpsim.harness.ops.check import Settings
from fpsim.harness.sources.backend import Backend

FIRST, SECOND = RECIPES = ["fp8-e4m3fn-1x128:plain", "fp8-e4m3fn-1x128:vllm-ue8m0"]


def checked(quantize, subject, shared, cases=()):
    backend = Backend.of(lambda: SimpleNamespace(RECIPES=RECIPES, SHARED_INDEXING=shared, quantize=quantize))
    return run_check(backend, "quantize", subject, Settings(cases, examples=1, max_elements=1))


def ignoring_strides(x, recipe):
    return fpsim.quantize(x if x.flags.c_contiguous else x.ravel("K").reshape(x.shape), recipe)


@pytest.mark.parametrize(
    ("subject", "shared", "cases", "caught"),
    [
        (FIRST, True, (), True),
        (SECOND, False, (), True),
        (SECOND, True, ("quantize",), True),
        (SECOND, True, (), False),
    ],
)
def test_a_case_is_left_to_the_first_dialect_only_on_request_and_with_a_word(subject, shared, cases, caught):
    result = checked(ignoring_strides, subject, shared, cases)
    assert bool(result.findings) == caught
    assert any("SHARED_INDEXING" in note for note in result.notes) != caught


def test_every_dialect_is_still_held_to_its_own_arithmetic():
    assert checked(lambda x, recipe: fpsim.quantize(x, "fp8-e4m3fn-1x128:ue8m0"), SECOND, shared=True).findings
