"""A user's own formats and units, as records and from TOML files."""

import re
from types import SimpleNamespace

import pytest

import fpsim
from fpsim.golden.rows.ids import parse_op
from fpsim.harness.ops import run_check
from fpsim.harness.ops.check import Settings
from fpsim.harness.sources.backend import Backend
from tests.bringup.support import ROOT, faults, text_of, through, verified

CHIP = ROOT / "examples/chip.toml"
UE5M3 = fpsim.Format("ue5m3", 5, 3, 15, "fn", signed=False)
FORMAT = "[format.mine]\nexponent_bits = 4\nmantissa_bits = 3\nbias = 7\n"


def checked(operation, subject, **backend):
    return run_check(Backend.of(lambda: SimpleNamespace(**backend)), operation, subject, Settings(max_elements=1))


@pytest.mark.parametrize("start", ["encode/f32/{0}:ue5m3", "add/{0}:e3m3/flags", "dot/e4m3fn/{0}:e3m3/{0}"])
def test_a_file_goes_wherever_a_name_does(start):
    op = start.format(CHIP)
    assert verified(op, text_of(op)).result.verdict == "exact"


def test_loaded_names_and_a_file_as_windows_saves_it(tmp_path, monkeypatch):
    monkeypatch.setenv("FPSIM_DEFINITIONS", "")
    (path := tmp_path / "CHIP.TOML").write_bytes(b"\xef\xbb\xbf" + CHIP.read_bytes().replace(b"\n", b"\r\n"))
    fpsim.load_definitions(path)
    assert fpsim.get_format("UE5M3") == UE5M3
    assert parse_op("dot/e3m3/e3m3/chip/ue5m3-per-8").unit == fpsim.get_unit(CHIP)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (FORMAT.replace("bias = 7\n", ""), "[format.mine]: it needs bias"),
        (FORMAT.replace("bias", "bais"), "did you mean bias"),
        (FORMAT.replace("= 3", "= 5"), "at most 8 bits, and exponent_bits, mantissa_bits"),
        (FORMAT.replace("7", '"7"'), "bias must be an integer"),
        (FORMAT.replace("7", "200"), "bias = 200"),
        (FORMAT + 'specials = "fnuz"\nsigned = false', "needs signed"),
        (FORMAT.replace("mine", "e5m2"), "a built-in format has that name"),
        ("[unit.mine]\ngroup = 0\nalignment_bits = 9", "group must be an integer from 1"),
        ('[unit.mine]\ngroup = 8\nalignment_bits = 9\nformats = ["e9"]', "in formats"),
        (FORMAT + "Bias = 8", "it has bias twice"),
        (FORMAT + FORMAT.replace("mine", "Mine"), "it has mine twice"),
        (FORMAT + "signed = 1.0", "signed must be true or false"),
        ('[unit.mine]\ngroup = 8\nalignment_bits = 9\nevidence = ["a"]', "evidence must be"),
        ("format_version = 2\n" + FORMAT, "format_version is 2"),
        ("[format.mine", "cannot read definitions"),
    ],
)
def test_a_wrong_file_names_the_field(tmp_path, monkeypatch, text, cause):
    monkeypatch.setenv("FPSIM_DEFINITIONS", "")
    (path := tmp_path / "chip.toml").write_text(text)
    with pytest.raises(ValueError, match=re.escape(cause)):
        fpsim.load_definitions(path)


@pytest.mark.parametrize(("adder", "verdict"), [(CHIP, "exact"), ("hopper", "fail")])
def test_a_backend_is_held_to_its_own_unit(adder, verdict):
    def dot(a, b, a_format, b_format, *, unit=None, **options):
        if "scale_format" in options or (a_format, b_format) != ("e4m3fn", "e4m3fn"):
            raise NotImplementedError("anything but e4m3fn")
        return fpsim.dot(a, b, a_format, b_format, unit=adder, **options)

    assert checked("dot", "chip", FORMATS=["e4m3fn"], MATRIX_UNITS=[fpsim.get_unit(CHIP)], dot=dot).verdict == verdict


@pytest.mark.parametrize(("bias", "expected"), [(15, []), (16, ["wrong-format"])])
def test_a_backend_is_held_to_its_own_format(bias, expected):
    def encode(x, format):
        return fpsim.encode(x, fpsim.Format("mine", 5, 3, bias, "fn", signed=False))

    result = checked("encode", "ue5m3", FORMATS=[UE5M3], DTYPES=["float32"], encode=encode)
    assert result.checked and faults(result) == expected


def test_an_ieee_style_e4m3_is_named():
    outcome = through("encode/f32/e4m3fn/nonfinite", parse_op("encode/f32/e4m3ieee/nonfinite").answer)
    assert [finding.sentence for finding in outcome.result.findings] == ["The codes are those of e4m3ieee, not e4m3fn."]
