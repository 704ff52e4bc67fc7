"""Operation ids, and the rows that each gives."""

import numpy as np
import pytest

import fpsim
from fpsim.golden.rows.blocks import Blocks
from fpsim.golden.rows.ids import parse_op
from fpsim.golden.rows.layout import row_text
from fpsim.golden.rows.stream import Stream
from tests.bringup.support import CAST, text_of, verified

OPS = [
    CAST,
    "encode/f64/e8m0/up/nonfinite",
    "encode/bf16/e2m3/stochastic-8/saturate",
    "encode/f16/e5m2fnuz/toward-zero/saturate-finite",
    "decode/e2m1/f32",
    "quantize/f32/nvfp4:te",
    "quantize/bf16/nvfp4-2d",
    "quantize/f16/mxfp6-e3m2:ocp",
    "quantize/f32/fp8-e4m3fnuz-tensor:rocm224/k7",
    "dequantize/nvfp4/f16",
    "dequantize/fp8-e5m2-128x128:plain/f32",
    "dot/e4m3fn/e5m2/hopper/k32/f16",
    "dot/e2m1/e3m2/blackwell/e8m0-per-32/k64",
    "dot/e2m1/e2m1/exact/k1",
    "quantize/f32/mxint8",
    "quantize/f32/nvfp4-row:flashinfer-token",
    "dequantize/fp8-e4m3fn-column/f32",
]


def rows_of(text):
    return [line.split() for line in text.decode().splitlines() if not line.startswith("//")]


@pytest.mark.parametrize("name", OPS)
def test_rows_are_as_the_header_states_and_verify(name):
    op, text = parse_op(name), text_of(name, count=40, seed=3)
    assert str(op) == name
    header = [line.split() for line in text.decode().splitlines() if line.startswith(("// input", "// output"))]
    widths = [int(c[-1].removeprefix("digits=")) for c in header for _ in range(int(c[-3].removeprefix("lanes=")))]
    rows = rows_of(text)
    assert {tuple(map(len, row)) for row in rows} == {tuple(widths)}
    assert f"// rows: {len(rows)}\n".encode() in text
    inputs = rows_of(text_of(name, answers=False, count=40, seed=3))
    assert inputs == [row[: len(inputs[0])] for row in rows]
    outcome = verified(name, text)
    assert (outcome.status, outcome.result.verdict, outcome.rows) == (0, "exact", len(rows))


def test_packed_lanes_are_one_word_with_lane_0_lowest():
    plain, packed = (parse_op(f"dot/e2m3/e2m1/exact/e8m0-per-16/k32/no-c{end}") for end in ("", "/packed"))
    table = next(piece.inputs for piece in Stream(plain).directed if piece.name == "scales")
    words = [int(word, 16) for word in row_text(packed.inputs, table, 5).split()]
    lanes = [(table[name][5].tolist(), bits) for name, bits in (("a", 6), ("b", 4), ("a_scales", 8), ("b_scales", 8))]
    assert all(words) and words == [sum(code << bits * i for i, code in enumerate(row)) for row, bits in lanes]
    assert verified(str(packed), text_of(str(packed))).status == 0


def test_known_rows():
    assert ["3f880001", "39"] in rows_of(text_of(CAST))
    assert ["f", "c0c00000"] in rows_of(text_of("decode/e2m1"))


def test_a_quantize_row_stands_alone():
    for row in rows_of(text_of("quantize/f32/nvfp4:modelopt", count=20)):
        words = np.array([int(word, 16) for word in row], np.uint32)
        q = fpsim.quantize(words[:16].view("f4"), "nvfp4:modelopt", global_scale=words[16:17].view("f4")[0])
        assert [*q.codes, *q.scales] == list(words[17:])


def test_seeded_rows_depend_on_the_seed_and_not_on_the_count():
    few, more, other = (rows_of(text_of(CAST, count=n, seed=seed)) for n, seed in ((10, 1), (20_000, 1), (10, 2)))
    assert more[: len(few)] == few != other
    assert len({row[1] for row in more[-20_000:]}) > 250


def test_edge_rows_come_last():
    stream = Stream(parse_op("encode/f32/e2m1"), count=100)
    x = np.concatenate([piece.inputs["x"] for piece in stream.pieces()])
    assert not np.isnan(x[: stream.core_rows]).any()
    assert np.isnan(x[stream.core_rows :]).all() and stream.core_rows < stream.rows


@pytest.mark.parametrize("scheme", ["nvfp4", "nvfp4-2d", "fp8-e5m2-row", "fp8-e5m2-tensor"])
def test_blocks_come_in_the_order_of_the_scales(scheme):
    x = np.random.default_rng(0).standard_normal((2, 19, 35)).astype(np.float32)
    blocks = Blocks(fpsim.SCHEMES[scheme], x.shape)
    rows = blocks.rows(x)
    assert np.array_equal(np.abs(rows).max(axis=1), fpsim.blocks.block_amax(x, blocks.scheme).ravel())
    assert np.array_equal(blocks.tensor(rows), x)


@pytest.mark.parametrize("spelling", ["encode/f32/e4m3fn", " ENCODE/float32/Float8_E4M3FN/saturate/ "])
def test_short_and_long_spellings(spelling):
    assert str(parse_op(spelling)) == CAST


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("encod/f32/e4m3fn", "did you mean encode"),
        ("encode/e4m3fn", "encode/DTYPE/FORMAT"),
        ("encode/f32/e4m3", "ambiguous"),
        ("encode/f32/e5m2/nearest", "unknown rounding"),
        ("quantize/f64/nvfp4", "unknown dtype"),
        ("quantize/f32/nvfp4/k32", "must be 16"),
        ("dot/e2m1/e2m1/hopper", "lacks e2m1"),
        ("dot/e2m1/e2m1/exact/e8m0-per-32/k48", "whole number of blocks"),
        ("add/e5m2/flag", "did you mean flags"),
        ("fma/e5m2/e5m2", "4 formats"),
        ("dot/int8/int8/fixed32", "fixedBITS.FRACTION_BITS"),
        ("dot/e2m1/e2m1/exact/k99999999", "1 to 16384"),
    ],
)
def test_bad_ids_name_the_cause(name, cause):
    with pytest.raises(ValueError, match=cause):
        parse_op(name)
