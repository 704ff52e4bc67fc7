"""The suite on grouped products. `fpsim faults` scores the whole catalogue; these pin what a finding says."""

from types import SimpleNamespace

import numpy as np
import pytest

import fpsim
from fpsim.golden.cases.grouped import Groups, with_alpha, with_bias, with_global_scales
from fpsim.harness.core.errors import BackendError
from fpsim.harness.ops import checks_of, run_check
from fpsim.harness.ops.check import Settings
from fpsim.harness.ops.grouped.mutants import LAWFUL, MUTANTS
from fpsim.harness.ops.grouped.mutants.kernel import Kernel
from fpsim.harness.report.scoring import score
from fpsim.harness.sources.backend import Backend
from fpsim.records.groups import GROUPINGS
from mutants import kernels
from tests.matmul.support import assert_same_bits

BY_NAME = {mutant.name.removeprefix("grouped-"): mutant for mutant in MUTANTS + LAWFUL}


def examine(function, recipes=("mxfp4",), cases=(), **declared):
    backend = Backend.of(lambda: SimpleNamespace(RECIPES=recipes, grouped_mm=function, **declared))
    return run_check(backend, "grouped_mm", recipes[-1], Settings(max_elements=1, cases=cases))


@pytest.mark.parametrize("grouping", GROUPINGS)
def test_the_cases_expect_what_the_simulator_gives(grouping):
    groups = Groups((fpsim.get_recipe("nvfp4:te"), fpsim.get_recipe("nvfp4")), grouping)
    problem = with_bias(with_alpha(with_global_scales(groups.problem("", "", "", (3, 0, 1, 2), spare=2))))
    a, index, rows = problem.arranged(poisoned=True)
    out = fpsim.grouped_mm(a, problem.b, **index, **problem.options)
    assert_same_bits(out if problem.along_k else out.reshape(-1, 4)[rows], problem.expected)
    assert problem.expected.all()


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("empty-group-unwritten", "Expert 3's group is empty"),
        ("spare-rows-unwritten", "Rows in no group are not zeroed"),
        ("padded-row-leaks", "leak into expert 0's outputs"),
        ("gate-alpha-for-up", "The gate's alpha serves both halves"),
        ("larger-alpha-for-both", "The larger alpha serves both halves"),
        ("input-scale-missing", "Expert 4's outputs are not finite"),
        ("swizzled-for-other-rows", "Expert 1's weights get the scales of expert 2's"),
        ("first-global-scale", "Expert 0's global scale is used for all experts"),
        ("scales-from-the-top", "Expert 1 reads a's scales from the start of expert 0's group"),
        ("other-group-starts", "are read as row-groups-ceil"),
        ("expert-in-7-bits", "expert 128's group is multiplied by expert 0's weights"),
        ("one-row-skipped", "Expert 2's outputs hold 0"),
    ],
)
def test_a_finding_names_the_expert_and_the_cause(name, words):
    scored = score(BY_NAME[name])
    assert scored.as_it_should and words in scored.result.findings[0].sentence


@pytest.mark.parametrize("name", ["every-grouping", "aligned", "bfloat16-only", "spare-rows-declared"])
def test_lawful_kernels_pass(name):
    assert score(BY_NAME[name]).result.verdict == "bounded"


def test_a_kernel_with_only_bfloat16_output_is_diagnosed_and_replayed():
    def grouped_mm(a, b, offs, *, out_dtype="float32"):
        if out_dtype != "bfloat16":
            raise NotImplementedError("float32 output")
        return Kernel(scales_of=lambda e: 0).grouped_mm(a, b, offs, out_dtype=out_dtype)

    (finding,) = examine(grouped_mm).findings
    assert finding.fault == "scale-shared"
    assert [again.fault for again in examine(grouped_mm, cases=(finding.case,)).findings] == ["scale-shared"]


def test_a_fault_of_mixed_widths_alone_is_found():
    def grouped_mm(a, b, ends):
        return fpsim.grouped_mm(a, b, ends) * np.float32(1 + (a.recipe.scheme.block != b.recipe.scheme.block))

    (finding,) = examine(grouped_mm, ("fp8-e4m3fn-1x128", "mxfp4")).findings
    assert "mixed-widths." in finding.case


def test_noise_gets_no_class_and_still_names_the_expert():
    def grouped_mm(a, b, ends):
        out = fpsim.grouped_mm(a, b, ends)
        if len(ends) > 2:
            out[ends[1] : ends[2]] *= np.random.default_rng(0).uniform(2, 3, out.shape[1]).astype("f4")
        return out

    (finding,) = examine(grouped_mm).findings
    assert finding.fault == "unclassified" and "expert 2" in finding.sentence


@pytest.mark.parametrize(
    ("before", "after"),
    [("[], 0, 0", "[], 1, 0"), ("[], 0, 0", "[], 0, 1"), ("start, 128) * 128", "start, 128) * 129")],
)
def test_a_guess_that_predicts_only_zeros_is_no_cause(before, after):
    kernel = kernels.load("kernel", kernels.source_of("nvfp4_grouped_matmul").replace(before, after))
    findings = examine(kernel.grouped_mm, ["nvfp4"], LAYOUT="swizzled", GROUP_LAYOUTS=["row-groups"]).findings
    assert findings[0].fault == "scale-index"
    assert not any(words in f.sentence for f in findings for words in ("nibble", "swizzled"))


def test_what_is_not_asked_is_listed():
    unchecked = " ".join(examine(lambda a, b, ends, alpha=None: fpsim.grouped_mm(a, b, ends, alpha=alpha)).unchecked)
    assert all(words in unchecked for words in ("along K", "GATE_UP_ALPHA", "no bias argument"))


@pytest.mark.parametrize(
    "declared", [{"GROUPINGS": ["offsets"]}, {"GROUP_MULTIPLE": 0}, {"SPARE_ROWS": 1}, {"GROUPED_RECIPES": ["fp5"]}]
)
def test_a_bad_declaration_is_named(declared):
    backend = Backend.of(lambda: SimpleNamespace(RECIPES=["mxfp4"], grouped_mm=fpsim.grouped_mm, **declared))
    with pytest.raises(BackendError, match=next(iter(declared))):
        checks_of(backend.declared)
