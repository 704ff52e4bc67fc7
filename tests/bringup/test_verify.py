"""What `fpsim verify` makes of a device's text."""

import itertools
import json
import os
import re
import tracemalloc

import pytest

from fpsim.golden.rows.ids import parse_op
from fpsim.golden.rows.stream import Stream
from fpsim.harness.runner.recorded.verify import arriving, verify
from tests.bringup.support import CAST, cli, faults, text_of, verified

CLEAN = text_of(CAST, count=50, seed=7)
LINES = CLEAN.splitlines()
ROWS = Stream(parse_op(CAST), 50).rows
AT = 99  # the index of a row, on line 100


def each_word(change):
    return b"".join(
        line + b"\n" if line.startswith(b"//") else b" ".join(map(change, line.split())) + b"\n" for line in LINES
    )


def edited(*lines, at=AT, dropping=1):
    return b"\n".join([*LINES[:at], *lines, *LINES[at + dropping :]]) + b"\n"


SPELLINGS = {
    "upper": CLEAN.upper(),
    "0x": each_word(lambda word: b"0x" + word),
    "0X-unpadded": each_word(lambda word: b"0X%X" % int(word, 16)),
    "unpadded": each_word(lambda word: b"%x" % int(word, 16)),
    "crlf-bom": b"\xef\xbb\xbf" + CLEAN.replace(b"\n", b"\r\n"),
    "cr": CLEAN.replace(b"\n", b"\r"),
    "blank-lines": CLEAN.replace(b"\n", b"\n\n \t\n"),
    "tabs": each_word(lambda word: b"\t" + word + b" "),
    "trailing-comments": re.sub(rb"(?m)^(\w+ \w+)$", b"\\1 // caf\xe9", CLEAN),
    "no-last-newline": CLEAN.rstrip(),
    "banner": b"VCD info: dumpfile a.vcd\nDec 25 2026\n" + CLEAN + b"tb.v:20: $finish called at 100 (1s)\n",
}


@pytest.mark.parametrize("chunk", [997, 1 << 20])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spellings_read_the_same(spelling, chunk):
    outcome = verified(CAST, SPELLINGS[spelling], chunk)
    assert (outcome.status, outcome.rows, outcome.result.errors) == (0, ROWS, [])


@pytest.mark.parametrize("code", [b"xx", b"0x", b"Z8", b"0x3z", b"x"])
def test_unknown_digits_are_mismatches(code):
    outcome = verified(CAST, edited(LINES[AT][:9] + code))
    assert (outcome.status, outcome.wrong, faults(outcome)) == (1, 1, ["unwritten"])
    assert outcome.first[0].startswith("line 100:")


def test_an_unknown_digit_does_not_pass_for_zero():
    assert verified(CAST, CLEAN.replace(b"00000000 00\n", b"00000000 0x\n")).status == 1


def test_a_mismatch_names_its_line_and_both_values():
    outcome = verified(CAST, CLEAN.replace(b"3f880001 39", b"3f880001 38", 1))
    line = LINES.index(b"3f880001 39") + 1
    assert outcome.first == [f"line {line}: x 3f880001 (1.0625001) gives code 38 (1), not 39 (1.125)"]


BROKEN = {
    "empty": (b"", "the output is empty"),
    "short": (edited(dropping=10**6), "short output: the output ends at line 99"),
    "cut-word": (CLEAN[:-2], f"line {len(LINES)}, .* is cut off"),
    "extra": (CLEAN + LINES[-1] + b"\n", f"line {len(LINES) + 1} is an extra row"),
    "dropped": (edited(), "line 100 does not repeat the input"),
    "doubled": (edited(LINES[AT], LINES[AT]), "line 101 does not repeat the input"),
    "no-result": (edited(LINES[AT][:8]), "line 100, .* has 1 word"),
    "three-words": (edited(LINES[AT] + b" 00"), "line 100, .* has 3 words"),
    "too-wide": (edited(LINES[AT][:9] + b"100"), "line 100, .* has 8 bits"),
    "not-hex": (edited(LINES[AT][:9] + b"g7"), "line 100, .* 'g7' is not hexadecimal"),
    "text-between": (edited(b"\x1b[2J hello", dropping=0), r"line 100, '\\x1b"),
    "last-garbled": (edited(b"oops", at=len(LINES) - 1), f"short output.*line {len(LINES)}, 'oops'"),
    "first-garbled": (CLEAN.replace(b"00000000 00", b"00000000,00", 1), "row 1, .* '00000000,00'"),
    "other-op": (CLEAN.replace(b"/saturate", b"/nonfinite"), "these rows are for .*nonfinite"),
    "other-version": (CLEAN.replace(b"rows: 1\n", b"rows: 2\n"), "format version 2"),
    "comments-dropped": (re.sub(rb"//.*\n", b"", CLEAN), "extra row.*--count"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_unusable_output_is_an_error_that_names_the_cause(name):
    text, cause = BROKEN[name]
    outcome = verified(CAST, text)
    assert (outcome.status, outcome.result.verdict) == (2, "error")
    assert re.search(cause, outcome.result.errors[0].cause)


def test_options_stand_in_for_a_dropped_header():
    assert verified(CAST, BROKEN["comments-dropped"][0], count=50, seed=7).status == 0


@pytest.mark.parametrize(("chunk", "cause"), [(b"y" * 65536, "longer than"), (b"y\n" * 30_000, "without a row")])
def test_endless_noise_is_refused(chunk, cause):
    assert cause in verify(parse_op(CAST), itertools.repeat(chunk)).result.errors[0].cause


def test_silence_is_a_hang():
    source, sink = os.pipe()
    os.write(sink, edited(dropping=10**6))
    outcome = verify(parse_op(CAST), arriving(source, 0.05))
    os.close(source), os.close(sink)
    assert re.match(r"after line 99 .* timed out", outcome.result.errors[0].cause)


@pytest.mark.parametrize(
    ("name", "count"), [(CAST, 100_000), ("quantize/f32/mxfp4:ocp", 3000), ("dequantize/mxfp4", 3000)]
)
def test_memory_does_not_grow_with_the_rows(name, count):
    def peak(rows):
        tracemalloc.start()
        assert verify(parse_op(name), Stream(parse_op(name), rows).text(answers=True)).status == 0
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    few = peak(count)
    assert peak(4 * count) < 1.2 * few


def test_through_files_on_the_command_line(tmp_path):
    rows, answers = tmp_path / "in.hex", tmp_path / "out.hex"
    assert cli("gen", CAST, "--count=50", "--seed=7", "--out", rows).returncode == 0
    assert rows.read_bytes() == text_of(CAST, answers=False, count=50, seed=7)
    answers.write_bytes(CLEAN.replace(b"3f880000 38", b"3f880000 39"))
    run = cli("verify", CAST, answers, "--report", tmp_path)
    assert run.returncode == 1 and "Ties go away from zero" in run.stdout
    assert [f["fault"] for f in json.loads((tmp_path / "results.json").read_text())["findings"]] == ["rounding"]
    run = cli("verify", CAST, input=rows.read_text())
    assert run.returncode == 2 and "has 1 word" in run.stderr
