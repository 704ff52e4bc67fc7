"""`fpsim probe` sees only a backend's results."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

import fpsim
from fpsim.cli import build_app
from fpsim.harness.ops.matmul.mutants.kernel import Kernel
from fpsim.harness.ops.matmul.probe import probe
from fpsim.harness.sources.backend import Backend


def probed(unit, function, recipes=fpsim.SCHEMES):
    hidden = {function: partial(getattr(fpsim, function), unit=unit)}
    return probe(Backend.of(lambda: SimpleNamespace(RECIPES=recipes, **hidden)))


@pytest.mark.parametrize("function", ["dot", "scaled_mm"])
@pytest.mark.parametrize("unit", fpsim.UNITS.values(), ids=str)
def test_each_built_in_unit_is_recovered(unit, function):
    promote_every = unit.promote_every if function == "scaled_mm" else None
    found = {(m.unit, m.group, m.alignment_bits, m.truncation, m.promote_every) for m in probed(unit, function)}
    assert found == {(unit, unit.group, unit.alignment_bits, unit.truncation, promote_every)}


@pytest.mark.parametrize(("unit", "recipe"), [("mma-sync", "fp8-e4m3fn-1x128"), ("blackwell", "mxfp8-e4m3")])
def test_any_one_recipe_is_enough(unit, recipe):
    assert [str(m.unit) for m in probed(unit, "scaled_mm", [recipe])] == [unit]


def test_exact_loses_nothing():
    assert {(m.unit, m.alignment_bits) for m in probed("exact", "dot")} == {("exact", None)}


@pytest.mark.parametrize(
    "unit",
    [
        fpsim.Unit("a", group=24, alignment_bits=17, sum_bits=15, truncation="down", rounding="down", promote_every=96),
        fpsim.Unit("b", group=1, alignment_bits=20, truncation="nearest-even", sum_bits=19, rounding="nearest-even"),
        replace(fpsim.UNITS["hopper"], name="c", sum_bits=14),
    ],
    ids=str,
)
def test_an_unknown_unit_comes_back_as_a_record(unit):
    (found,) = probed(unit, "scaled_mm")
    source = found.report().partition("fits ")[2].rpartition(", bit for bit")[0]
    fitted = eval(source, {"fpsim": fpsim})
    assert replace(fitted, name=unit.name, formats=unit.formats) == replace(
        unit, min_exponent_float16=None, evidence=""
    )


def test_an_order_that_no_unit_has_is_not_named():
    backend = Kernel(sums=lambda a, b, split_k: (a[:, None] * b).sum(axis=-1)).backend("fp8-e5m2-tensor")
    (found,) = probe(Backend.of(lambda: backend))
    assert found.unit is None
    assert "no unit fits" in found.report()


def test_the_command(tmp_path):
    chip = tmp_path / "chip.py"
    chip.write_text("import fpsim\ndef dot(*args, **options):\n    return fpsim.dot(*args, unit='ada', **options)\n")
    result = CliRunner().invoke(build_app(), ["probe", "--backend", str(chip)])
    assert (result.exit_code, "groups of 16" in result.output, "fits ada" in result.output) == (0, True, True)
    chip.write_text("FORMATS = ['e2m1']\n")
    assert "needs a dot function" in str(CliRunner().invoke(build_app(), ["probe", f"--backend={chip}"]).exception)
