import pytest

from fpsim.harness.core.findings import Finding
from fpsim.harness.core.results import Error, Result
from fpsim.harness.ops.check import matches
from fpsim.harness.runner.excuses import apply_excuses, read_excuses

CLEAN = 'format_version = 1\n[[expected]]\nfault = "zero-amax"\ncase = "quantize/nvfp4/zero-*"\nreason = "upstream"\n'


def excused(tmp_path, text):
    (path := tmp_path / "known.toml").write_bytes(text.encode())
    cases = {"zero-amax": "quantize/nvfp4:te/zero-tensor.f32", "rounding": "quantize/nvfp4:te/zero-block.f32"}
    findings = [Finding(fault, "", case, {}, {}, {}, cases=[case]) for fault, case in cases.items()]
    result = Result(
        "b", "quantize", "nvfp4:te", findings=findings, errors=[Error("raised", ["quantize/nvfp4:te/empty.f32"])]
    )
    apply_excuses(read_excuses(path), result)
    return [bool(problem.excused) for problem in (*result.findings, *result.errors)]


@pytest.mark.parametrize(
    "text", [CLEAN, "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"), CLEAN.upper(), CLEAN.replace('s"', ' "')]
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, text):
    assert excused(tmp_path, text) == [True, False, False]


def test_an_entry_excuses_only_what_it_names(tmp_path):
    assert excused(tmp_path, '[[expected]]\ncase = "quantize/nvfp4/empty.f32"\nreason = "r"') == [False, False, True]
    assert excused(tmp_path, CLEAN + 'backend = "other"') == [False, False, False]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("zero-amax", "zero-max"), "entry 1: unknown fault class 'zero-max'; did you mean zero-amax"),
        (CLEAN.replace('reason = "upstream"', ""), "needs a reason"),
        (CLEAN.replace("reason", "reasons"), "did you mean reason"),
        (CLEAN.replace("quantize/", "quantise/"), "did you mean quantize"),
        (CLEAN.replace("[[expected]]", "[expected]"), "double brackets"),
        (CLEAN.replace("= 1", "= 2"), "format_version is 2"),
        (CLEAN.replace('"upstream"', "upstream"), "line 5"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        excused(tmp_path, text)


def test_a_leading_part_of_an_id_stops_at_a_slash():
    assert matches("quantize/nvfp4", "quantize/nvfp4:te/ties-0.f32")
    assert not matches("quantize/nvfp4", "quantize/nvfp4-2d/ties-0.f32")
