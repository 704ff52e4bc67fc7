"""The oracle's rulings on edits whose effect is known."""

import math
from functools import cache

import pytest

from mutants import kernels
from mutants.oracle import cache as ruling_cache
from mutants.oracle.judge import Judge
from mutants.oracle.plans import trials_of
from mutants.oracle.quantizers import Nvfp4Trial

QUICK_ELEMENTS = 200_000


def quick_trials(kernel):
    """Leaves out the trials with the largest arrays."""
    return [trial for trial in trials_of(kernel) if math.prod(sorted(trial.shape)[-2:]) <= QUICK_ELEMENTS]


@cache
def judge(kernel):
    return Judge(kernel, quick_trials(kernel))


def edited(kernel, before, after):
    source = kernels.source_of(kernel)
    assert source.count(before) == 1
    return source.replace(before, after)


def ruling(kernel, before, after):
    return judge(kernel).rule(edited(kernel, before, after))


@pytest.mark.parametrize("kernel", kernels.NAMES)
def test_the_rules_accept_the_unmutated_kernel(kernel):
    assert len(judge(kernel).trials) > 30
    for trial, answer in zip(judge(kernel).trials, judge(kernel).answers, strict=True):
        trial.verify(answer)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", kernels.NAMES)
def test_the_rules_accept_the_unmutated_kernel_at_every_size(kernel):
    module = kernels.load(kernel, kernels.source_of(kernel))
    for trial in trials_of(kernel):
        trial.verify(trial.call(module))


@pytest.mark.parametrize(
    ("kernel", "before", "after"),
    [
        ("fp8_row_quantize", "partial.max(axis=1)", "partial[:, :-1].max(axis=1)"),
        ("fp8_block_matmul", "range(SM_COUNT)", "range(2)"),
        ("mxfp8_quantize", "start = top // 128 * atoms_across * 512", "start = 0"),
    ],
)
def test_a_bug_on_a_path_for_large_shapes_is_wrong_and_needs_one(kernel, before, after):
    found = ruling(kernel, before, after)
    assert (found.outcome, found.needs_large_shape) == ("wrong-values", True)
    assert max(found.witness["shape"]) > 512


@pytest.mark.parametrize(
    ("kernel", "before", "after", "rule"),
    [
        ("nvfp4_quantize", "magnitudes > 2.5", "magnitudes >= 2.5", "ties"),
        ("nvfp4_quantize", "magnitudes > 2.5", "magnitudes > 2.6", "nearest codes"),
        ("nvfp4_quantize", "amax / 2688.0", "amax / 2687.0", "global scale"),
        ("mxfp8_quantize", ">> 23, 8) - 8", ">> 23, 8) - 7", "block scale"),
        ("mxfp4_dequantize", "(codes & 8) << 28", "(codes & 8) << 29", "dequantize"),
        ("nvfp4_matmul", "bits + 0x7FFF + ((bits >> 16) & 1)", "bits + 0x8000", "exact on summable data"),
        ("nvfp4_matmul", "(codes & 0x7F) << 7", "(codes & 0x7E) << 7", "derived bound"),
    ],
)
def test_a_broken_rule_is_named_with_a_small_witness(kernel, before, after, rule):
    found = ruling(kernel, before, after)
    assert (found.outcome, found.reason, found.needs_large_shape) == ("wrong-values", rule, False)


@pytest.mark.parametrize(
    ("kernel", "before", "after"),
    [
        pytest.param("mxfp8_quantize", "amax + 0x1FFFFF", "amax", id="floor-rule"),
        pytest.param("mxfp8_quantize", "amax >= 0x7F800000", "amax > 0x7F800000", id="infinity-only"),
        pytest.param("fp8_row_quantize", "tile / scale[:, None]", "tile * (1 / scale[:, None])", id="reciprocal"),
        pytest.param("nvfp4_matmul", "TILE_DEPTH = 512", "TILE_DEPTH = 128", id="summation-order"),
    ],
)
def test_another_lawful_answer_is_harmless(kernel, before, after):
    assert ruling(kernel, before, after).outcome == "harmless"


@pytest.mark.parametrize(
    ("before", "after", "outcome"),
    [
        ("workspace.sum(axis=0)", "workspace.sum(axis=3)", "raises"),
        ("workspace.sum(axis=0)", "np.ones(2**31)", "raises"),
        ("np.arange(256, dtype=np.uint8)", "np.arange(256, dtype=np.uint7)", "unloadable"),
        ("!= RECIPES", "== RECIPES", "declines"),
    ],
)
def test_mutants_without_an_answer_are_kept_apart(before, after, outcome):
    assert ruling("fp8_block_matmul", before, after).outcome == outcome


def test_a_hang_is_ended():
    impatient = Judge("fp8_block_matmul", trials_of("fp8_block_matmul")[:1], call_seconds=0.5)
    found = impatient.rule(edited("fp8_block_matmul", "workspace.sum(axis=0)", "sum(range(2**60))"))
    assert (found.outcome, found.witness) == ("hangs", impatient.trials[0].witness)


def test_a_slow_mutant_is_not_called_wrong():
    impatient = Judge("nvfp4_quantize", [Nvfp4Trial((20000, 16), "float32", "gaussian")], call_seconds=0.1)
    assert impatient.rule(edited("nvfp4_quantize", "rows <= DECODE_ROWS", "rows > DECODE_ROWS")).outcome == "too-slow"


def test_a_ruling_is_cached_under_its_source(tmp_path, monkeypatch):
    kernel, asked = "fp8_block_matmul", []
    monkeypatch.setattr(ruling_cache, "judge_of", lambda name: asked.append(name) or judge(name))
    wrong = edited(kernel, "total += partial", "total -= partial")
    sources = [wrong, kernels.source_of(kernel), wrong]
    first, other, again = (ruling_cache.ruling_on(kernel, source, tmp_path) for source in sources)
    assert first == again and first.wrong and not other.wrong
    assert len(asked) == 2
