import json
import shutil
from itertools import combinations

import jsonschema
import numpy as np
import pytest

import fpsim
from fpsim.golden import store
from fpsim.golden.files import replacing
from fpsim.harness.core.calls import Call
from fpsim.harness.core.findings import FAULT_CLASSES
from fpsim.harness.ops.quantize.call import Quantization
from fpsim.harness.ops.quantize.cases import golden_case
from fpsim.records import DIALECT_ALIASES, MORE_SCHEMES

ALL_SCHEMES = (fpsim.SCHEMES | MORE_SCHEMES).values()
SHIPPED = store.shipped()
FILES = [name for name in SHIPPED.digests if name != store.SCHEMA]


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(SHIPPED.directory, tmp_path / "vectors")


def test_files_follow_the_schema_and_fit_the_size_limit():
    validator = jsonschema.Draft202012Validator(json.loads(SHIPPED.text(store.SCHEMA)))
    for name in FILES:
        document = json.loads(SHIPPED.text(name))
        validator.validate(document | {"cases": document["cases"][::9]})
    assert not validator.is_valid(document | {"cases": [document["cases"][0] | {"why": ""}]})
    assert sum(path.stat().st_size for path in SHIPPED.directory.rglob("*.json")) < 10_000_000


def test_ids_are_unique_and_each_case_names_a_fault_class():
    cases = [case for name in FILES for case in SHIPPED.cases(*name.removesuffix(".json").split("/"))]
    assert len({case.id for case in cases}) == len(cases)
    assert {case.catches for case in cases} <= set(FAULT_CLASSES)


@pytest.mark.parametrize("scheme", ALL_SCHEMES, ids=str)
def test_the_cases_tell_dialects_apart_unless_they_are_aliases(scheme):
    """Some FP8 dialects differ only in their floors, which no core case reaches."""
    answers = dict.fromkeys(scheme.dialects, b"")
    for case in SHIPPED.cases("quantize", scheme):
        for variant in case.variants if case.domain == "core" or scheme.family == "fp8" else ():
            dialect = fpsim.get_recipe(variant.options["recipe"]).dialect
            answers[dialect] += variant.outputs["codes"].tobytes() + variant.outputs["scales"].tobytes()
    alike = {(second, first) for first, second in combinations(answers, 2) if answers[first] == answers[second]}
    meaning = {dialect: DIALECT_ALIASES[scheme.family].get(dialect, dialect) for dialect in answers}
    assert alike == {(second, first) for first, second in combinations(answers, 2) if meaning[first] == meaning[second]}


@pytest.mark.parametrize("scheme", ALL_SCHEMES, ids=str)
def test_core_cases_lie_in_the_domain_of_the_laws(scheme):
    recipe = fpsim.get_recipe(scheme)
    for case in SHIPPED.cases("quantize", scheme):
        if case.domain == "core":
            asked = golden_case(Call(case.id, {}), case, recipe.global_divides)
            assert Quantization.answering(asked, {"q": asked.expected[recipe.name]}).domain.all(), case.id


def test_the_cast_cases_hold_every_midpoint_with_its_neighbours():
    (case,) = [case for case in SHIPPED.cases("encode", "e2m1") if case.id.endswith("midpoints.f32")]
    ties = np.array([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], np.float32)
    due = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 9)])
    assert sorted(case.inputs["x"]) == sorted([*due, *-due])


@pytest.mark.long
def test_verify_names_each_kind_of_difference(copy):
    path = copy / "decode/e2m1.json"
    path.write_text(path.read_text().replace("40c00000", "40c00001"))
    (copy / "encode/e2m1.json").unlink()
    (copy / "encode/stray.json").write_text("{}")
    windows = copy / "decode/e5m2.json"
    windows.write_bytes(b"\xef\xbb\xbf" + windows.read_bytes().replace(b"\n", b"\r\n"))
    altered, missing, stray = store.verify(copy)
    assert "line 2, case decode/e2m1/every-code" in altered
    assert "encode/e2m1.json: No such file" in missing
    assert "encode/stray.json is not a file of this release" in stray
    assert store.VectorSet(copy).cases("decode", "e5m2")[0].inputs["codes"].size == 256


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda raw: raw[:100], "not valid JSON"),
        (lambda raw: raw.replace(b"40c00000", b"40c00001"), "SHA-256"),
        (lambda raw: raw.replace(b'"format_version": 1', b'"format_version": 2'), "format_version is 2"),
        (lambda raw: b"\xff\xfe" + raw, "not UTF-8"),
    ],
)
def test_a_damaged_file_is_refused(copy, damage, message):
    path = copy / "decode/e2m1.json"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(store.DamagedVectors, match=f"e2m1.json: .*{message}"):
        store.VectorSet(copy).cases("decode", "e2m1")


def test_an_interrupted_write_keeps_the_old_file(tmp_path):
    (path := tmp_path / "kept").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("kept", "old")]
