"""A fault gets the same class from its rows as it does in a Python backend."""

from dataclasses import replace

import numpy as np
import pytest

import fpsim
from fpsim.golden.rows.ids import parse_op
from fpsim.harness.ops import checks_of, run_check
from fpsim.harness.report.scoring import catalogue
from fpsim.harness.sources.backend import Backend
from fpsim.harness.sources.rows.device import row_backend
from tests.bringup.support import faults, through

# Those that one block, with its global scale given, can show.
CLASSES = {
    "encode": ("rounding", "double-rounding", "subnormal", "overflow", "special-value", "wrong-format"),
    "decode": ("subnormal", "special-value", "wrong-format", "e8m0-decode"),
    "quantize": ("rounding", "e8m0-rule", "unrounded-scale", "overflow"),
    "dequantize": ("scale-dropped", "scale-misapplied", "e8m0-decode"),
}
FAULTS = [
    next(f for f in catalogue() if (f.operation, f.fault) == (operation, fault))
    for operation, classes in CLASSES.items()
    for fault in classes
]


def as_device(op, backend):
    def device(table):
        if op.name == "encode":
            return {"code": backend.encode(table["x"], op.subject)}
        if op.name == "decode":
            return {"value": backend.decode(table["code"], op.subject)}
        if op.name == "dequantize":
            parts = [backend.dequantize(op.quantized(table, rows, g)) for rows, g in op.runs(table)]
            return {"values": np.concatenate([part.reshape(-1, op.lanes) for part in parts])}
        parts = [
            backend.quantize(op.tensor(table["x"][rows]), op.subject, global_scale=g) for rows, g in op.runs(table)
        ]
        return {
            "codes": np.concatenate([q.codes.reshape(-1, op.lanes) for q in parts]),
            "scale": np.concatenate([q.scales.reshape(-1, 1) for q in parts]),
        }

    return np.errstate(all="ignore")(device)


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_catalogued_faults_are_named(fault):
    name = f"{fault.operation}/{'f32/' * (fault.operation in ('encode', 'quantize'))}{fault.subject}"
    outcome = through(name, as_device(parse_op(name), fault.make(fault.subject)), count=100)
    assert (outcome.status, faults(outcome)) == (1, [fault.fault])
    assert outcome.wrong and outcome.first


def test_a_bare_recipe_takes_any_dialect_and_a_qualified_one_does_not():
    device = parse_op("quantize/f32/nvfp4:modelopt").answer
    bare = through("quantize/f32/nvfp4", device).result
    assert (bare.verdict, bare.dialect) == ("exact", "nvfp4:modelopt")
    assert faults(through("quantize/f32/nvfp4:torchao", device)) == ["operation-order"]


def test_lawful_choices_pass():
    def device(table):
        codes = fpsim.encode(table["x"], "e2m1")
        return {"code": np.where(np.isnan(table["x"]), np.uint8(8), codes)}

    assert through("encode/f32/e2m1", device).status == 0


FP4_DOT, FP8_DOT = "dot/e2m1/e2m1/blackwell-fp4/e4m3fn-per-16", "dot/e4m3fn/e4m3fn/hopper"
HOPPER = fpsim.UNITS["hopper"]


@pytest.mark.parametrize(
    ("name", "change", "fault", "words"),
    [
        (FP8_DOT, lambda _: {"unit": "ada"}, "accumulator", "those of ada"),
        (FP8_DOT, lambda _: {"unit": replace(HOPPER, alignment_bits=12)}, "accumulator", "alignment_bits = 12"),
        (FP8_DOT, lambda _: {"unit": replace(HOPPER, group=8, rounding="down")}, "accumulator", "off by"),
        (FP8_DOT, lambda _: {"c": None}, "epilogue", "addend"),
        (FP8_DOT, lambda _: {"b_format": "e5m2"}, "wrong-format", "b are read as e5m2"),
        (FP8_DOT, lambda t: {"a": np.where(t["a"] & 127 == 127, 0, t["a"])}, "special-value", "NaN"),
        (FP4_DOT, lambda t: {"a_scales": t["a_scales"][:, ::-1]}, "scale-index", "reverse"),
        (FP4_DOT, lambda t: {"b_scales": np.full_like(t["b_scales"], 0x38)}, "scale-dropped", "of b"),
    ],
)
def test_dot_faults_are_named_from_the_rows_alone(name, change, fault, words):
    op = parse_op(name)
    outcome = through(name, lambda table: {"out": fpsim.dot(**op.arguments(table) | change(table))[:, None]})
    assert faults(outcome) == [fault]
    assert words in outcome.result.findings[0].sentence


@pytest.mark.parametrize(
    ("name", "subject"),
    [
        ("decode/e3m2", "e3m2"),
        ("encode/f32/e5m2/stochastic-16", "e5m2"),
        ("quantize/f32/nvfp4-2d:te", "nvfp4-2d:te"),
        ("quantize/bf16/fp8-e4m3fn-row:plain/k512", "fp8-e4m3fn-row:plain"),
        ("dequantize/nvfp4:te", "nvfp4:te"),
        ("dot/e4m3fn/e5m2/hopper", "hopper"),
    ],
)
def test_the_suite_passes_a_perfect_row_device(name, subject):
    op = parse_op(name)
    backend = Backend.of(lambda: row_backend([op], lambda asked, table: asked.answer(table)))
    result = run_check(backend, op.name, subject)
    assert (result.verdict, result.findings, result.errors) == ("exact", [], [])


@pytest.mark.parametrize(
    "names",
    [
        ("quantize/f32/mxfp4:ocp", "dequantize/mxfp4:round-up"),
        ("quantize/f32/nvfp4:vllm", "dequantize/nvfp4"),
        ("dot/e2m1/e2m1/blackwell-fp4/e8m0-per-32/k32",),
    ],
)
def test_a_device_is_not_held_to_what_it_does_not_list(names):
    backend = Backend.of(lambda: row_backend(list(map(parse_op, names)), lambda asked, table: asked.answer(table)))
    results = [run_check(backend, *check) for check in checks_of(backend.declared)]
    assert all(result.passed for result in results)
    assert sum(result.verdict == "exact" for result in results) == len(names)


def test_wrong_ties_do_not_stand_for_a_lost_overflow():
    even, away = parse_op("add/e3m2"), parse_op("add/e3m2/nearest-away")

    def device(table):
        out = np.where(table["a"] & 1, away.answer(table)["out"], even.answer(table)["out"])
        return {"out": out * (np.abs(even.exact(table).values) < 40)[:, None]}

    assert sorted(faults(through("add/e3m2", device))) == ["overflow", "rounding"]
