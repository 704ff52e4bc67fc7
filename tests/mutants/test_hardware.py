"""The mutations of the C and Verilog examples, and the oracle that rules on those which pass."""

import shutil

import pytest

from mutants.hardware import oracle, report
from mutants.hardware.examples import EXAMPLES
from mutants.hardware.mutations import WIDTH, draw, population
from tests.bringup.support import needs_cc

MUTANTS = population(EXAMPLES)
needs_yosys = pytest.mark.skipif(not shutil.which("yosys"), reason="needs Yosys: apt-get install yosys")


def named(file, change):
    return next(mutant for mutant in MUTANTS if (mutant.file, mutant.change) == (file, change))


def test_each_mutant_differs_and_keeps_the_lines_of_its_file():
    assert len({mutant.id for mutant in MUTANTS}) == len(MUTANTS)
    for mutant in MUTANTS:
        example = EXAMPLES[mutant.file]
        assert mutant.source != example.source and "BUG_" not in mutant.source
        assert mutant.source.count("\n") == example.path.read_text().count("\n")


def test_every_draw_has_every_width():
    widths = [mutant for mutant in MUTANTS if mutant.kind == WIDTH]
    one, other = (draw(MUTANTS, seed, 5) for seed in (1, 2))
    assert one[:-5] == other[:-5] == widths and one[-5:] != other[-5:]
    assert "reg [7:0] top; reg [7-1:0] lead;" in named("nvfp4_dot.v", "lead is one bit narrower").source


@pytest.mark.parametrize(
    ("file", "change", "outcome"),
    [
        pytest.param("f32_to_e4m3fn.v", "shift is one bit narrower", oracle.WRONG, marks=needs_yosys),
        pytest.param("f32_to_e4m3fn.v", "8'd116 becomes 8'd117", oracle.HARMLESS, marks=needs_yosys),
        pytest.param("f32_to_e4m3fn.v", "x is one bit narrower", oracle.WRONG, marks=needs_yosys),
        pytest.param("numerics.c", "multiplier is one bit narrower", oracle.WRONG, marks=needs_cc),
    ],
)
def test_the_oracle(tmp_path, file, change, outcome):
    assert oracle.rule_on(named(file, change), tmp_path).outcome == outcome


def test_only_a_wrong_mutant_that_passes_misses_the_target():
    place = {"file": "a.v", "line": 1, "column": 2, "kind": WIDTH, "change": "x is one bit narrower"}
    passing = [place | {"verdict": "passed", "outcome": fate, "evidence": "seen"} for fate in ("harmless", "wrong")]
    results = {"seed": 1, "population": 9, "mutants": [place | {"verdict": "killed"}, *passing]}
    assert "kill 1 of 2" in report.page(results) and not report.meets_target(results)
    assert report.meets_target(results | {"mutants": results["mutants"][:2]})
