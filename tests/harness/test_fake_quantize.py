"""Every catalogued quantizer, offered as a fake quantizer. `fpsim faults` scores the fake ones of their own kind."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import fpsim
from fpsim.golden.store import shipped
from fpsim.harness.ops import operations
from fpsim.harness.ops.check import Check, Settings
from fpsim.harness.ops.fake_quantize.mutants import as_fake
from fpsim.harness.ops.quantize.mutants import MUTANTS
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.bare import adapt
from fpsim.harness.sources.declarations import Pins

WRONG = {mutant.name.removeprefix("quantize-"): mutant for mutant in MUTANTS}
CHANGES_NO_VALUE = {"swizzle-padding-dirty", "last-nibble-dirty", "buffer-reused"}
# Values do not show how scales were stored. Scales that are never stored give zeros, which is all that can be said.
# "swizzle-skipped" is named on the few cases here; in a whole check its padding makes it unclassified too.
NAMED_OTHERWISE = {
    "swizzled-twice": "unclassified",
    "scales-packed-unmasked": "unclassified",
    "scales-unwritten": "zero-collapse",
}
# To be quick, a mutant faces only the ordinary case, the golden ones that aim at its class, and these.
MORE_CASES = {
    "ties-away": ["law-ties"],
    "strides-ignored": ["law-strides"],
    "scales-transposed": ["seeded-tiles"],
    "last-lane-missed": ["seeded-tiles"],
    "given-global-ignored": ["given-near.f32"],
    "global-inverted": ["large.f32", "given-near.f32", "ties-1.f32"],
    "global-inverted-on-elements": ["ties-1.f32"],
    "fn-maximum-for-fnuz": ["ties-0.f32", "small.f32"],
    "fnuz-signed-zero": ["outliers.f32"],
    "bfloat16-multiplier": ["seeded-stacked"],
    "input-via-bfloat16": ["seeded-stacked"],
    "tail-dropped": ["ragged-*"],
    "tail-reads-on": ["ragged-*"],
    "offsets-15-bit": ["seeded-tiles"],
    "offsets-16-bit": ["seeded-tiles"],
    "scales-cached-by-shape": ["law-purity"],
    "global-latched": ["law-purity"],
}


def examine(make, subject, cases):
    """As `run_check`, which would run every case again on a finding."""
    settings = Settings(cases=tuple(f"*/*/{case}" for case in cases), examples=1)
    check = Check(Backend.of(make), operations()["fake_quantize"], subject, settings)
    with np.errstate(all="ignore"):
        check.operation.examine(check)
    assert not check.result.errors
    return check.result


@pytest.mark.long
@pytest.mark.parametrize("name", sorted(WRONG.keys() - CHANGES_NO_VALUE))
def test_a_wrong_quantizer_is_named_from_its_values(name):
    mutant = WRONG[name]
    golden = shipped().cases("quantize", fpsim.get_recipe(mutant.subject).scheme)
    aimed = [case.name for case in golden if case.catches == mutant.fault and case.name.endswith("f32")]
    cases = ["ordinary.f32", *aimed, *MORE_CASES.get(name, ())]
    result = examine(partial(as_fake, mutant.make, mutant.subject), mutant.subject, cases)
    assert [finding.fault for finding in result.findings][:1] == [NAMED_OTHERWISE.get(name, mutant.fault)]


def bare(function, subject):
    return lambda: adapt(SimpleNamespace(function=function), "function", Pins(recipes=(subject,), arrays="numpy"))


SCHEMES = ("nvfp4", "mxfp4", "fp8-e4m3fnuz-row")
DIALECTS = [recipe for recipe in fpsim.RECIPES.values() if recipe.scheme.name in SCHEMES]


@pytest.mark.parametrize(("turn", "recipe"), list(enumerate(DIALECTS)), ids=str)
def test_a_right_one_passes_in_any_dtype(turn, recipe):
    dtype = ("bfloat16", "float16", "float32")[turn % 3]

    def function(x):
        return fpsim.dequantize(fpsim.quantize(x, recipe), dtype)

    cases = ["ordinary.*", "ties-0.*", "underflow.*", "zero-block.*", "small.*"]
    subject = recipe.name if recipe.facts.narrows_elements else recipe.scheme.name
    result = examine(bare(function, subject), subject, cases)
    assert (result.verdict, result.findings) == ("exact", [])
