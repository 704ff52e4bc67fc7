"""Faults that the first cases of an operation do not show, and causes that must not be claimed."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import fpsim
from fpsim.codec import decode
from fpsim.harness.ops import run_check
from fpsim.harness.sources.backend import Backend
from fpsim.records.wire import FORWARD, wire_format
from fpsim.wire.messages import field, wire_decode, wire_encode


def checked(subject, **function):
    return run_check(Backend.of(lambda: SimpleNamespace(**function)), *function, subject)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda q: {"global_scale": 6 * q.global_scale}, "The global scale is not"),
        (lambda q: {"scales": np.full_like(q.scales, 0x7E)}, "The scales are not"),
        (lambda q: {"codes": q.codes if (q.scales == 0x7E).all() else q.codes & 0xE}, "Not a neighbour"),
        (lambda q: {"global_scale": 1 / q.global_scale, "recipe": "nvfp4:modelopt"}, None),
    ],
)
def test_stochastic_rounding_is_judged_under_any_scale(change, words):
    def rounded(x, *, seed):
        return replace(q := fpsim.quantize_stochastic(x, seed=seed), **change(q))

    result = checked("nvfp4", quantize_stochastic=rounded)
    assert result.findings[0].sentence.startswith(words) if words else result.verdict == "lawful"


def test_the_transform_is_judged_past_its_first_block():
    def first_block_only(x):
        return np.hstack([fpsim.hadamard(x[:, :16]), x[:, 16:]])

    assert [checked("16", hadamard=f).verdict for f in (fpsim.hadamard, first_block_only)] == ["exact", "fail"]


def by_reciprocal(wire, right, row_dim):
    layout = wire_format(FORWARD, row_dim)
    rows = wire.reshape(-1, layout.row_bytes)
    return (decode(rows[:, layout.codes], layout.codec.element) * (1 / field(rows, layout.scales))).flat[: right.size]


@pytest.mark.parametrize(
    ("values", "words", "claimed"),
    [
        (lambda wire, right, _: 2 * right, "bias", True),
        (lambda wire, right, _: -right, "bias", False),
        (by_reciprocal, "reciprocal", True),
        (lambda wire, right, _: np.nextafter(right, 2 * right), "reciprocal", False),
    ],
)
def test_a_decoders_fault_is_named_only_if_it_fits(values, words, claimed):
    def decoded(wire, codec, *, row_dim, output_dtype="float32"):
        right = wire_decode(wire, codec, row_dim=row_dim, output_dtype=output_dtype)
        return values(wire, right, row_dim) if output_dtype == "float32" else right

    assert (words in checked(FORWARD, wire_decode=decoded).findings[0].sentence) == claimed


def test_a_step_in_the_top_byte_of_a_multiplier_is_major():
    def encoded(x, codec, row_dim):
        layout = wire_format(codec, row_dim)
        rows = wire_encode(x, codec, row_dim=row_dim).reshape(-1, layout.row_bytes).copy()
        rows[:, layout.scales.stop - 1] += 1
        return rows.ravel()

    assert checked(FORWARD, wire_encode=encoded).findings[0].severity == "major"
