"""Exported files, read by the tools that they are for."""

import os
import subprocess

import numpy as np
import pytest
from safetensors import safe_open

import fpsim
from fpsim.golden.rows.export import Selection, export, write
from tests.bringup.support import CAST, cli, needs_cc, needs_icarus, text_of

QUANTIZE = "quantize/f32/nvfp4:torchao"


def rows_of(op):
    return [line for line in text_of(op).decode().splitlines() if not line.startswith("//")]


@pytest.mark.parametrize(
    ("selection", "ids"),
    [
        (Selection(formats=["E8M0"]), ["encode/f32/e8m0/nearest-even/saturate", "decode/e8m0/f32"]),
        (Selection(recipes=["mxfp4:gguf"]), ["quantize/f32/mxfp4:gguf", "dequantize/mxfp4:gguf/f32"]),
        (
            Selection(units=["cdna3"], formats=[]),
            ["dot/e4m3fnuz/e4m3fnuz/cdna3/k16", "dot/e5m2fnuz/e5m2fnuz/cdna3/k16"],
        ),
        (Selection(["quantize"], formats=["e3m2"], dtypes=["bf16"]), ["quantize/bf16/mxfp6-e3m2"]),
        (
            Selection(["encode"], ["e5m2"], roundings=["up", "stochastic"], overflows=["nonfinite"]),
            ["encode/f32/e5m2/up/nonfinite", "encode/f32/e5m2/stochastic-32/nonfinite"],
        ),
        (Selection([CAST, "encode/f32/e4m3fn"]), [CAST]),
    ],
)
def test_filters(selection, ids):
    assert sorted(map(str, selection.ops())) == sorted(ids)


def test_no_filter_takes_every_operation():
    assert {op.name for op in Selection().ops()} == {"encode", "decode", "quantize", "dequantize", "dot"}


@pytest.mark.parametrize(
    ("selection", "cause"),
    [(Selection(["dot"], ["e8m0"]), "no dot operation"), (Selection(formats=["e5m2"], roundings=["old"]), "rounding")],
)
def test_a_bad_selection_writes_nothing(tmp_path, selection, cause):
    with pytest.raises(ValueError, match=cause):
        export(tmp_path, "hex", selection)
    assert not list(tmp_path.iterdir())


def test_hex_on_the_command_line(tmp_path):
    run = cli(
        "vectors", "export", tmp_path, "--to=hex", "--operation=encode", "--format=e4m3fn", "--count=9", "--seed=2"
    )
    assert run.returncode == 0, run.stderr
    assert (tmp_path / "encode_f32_e4m3fn_nearest-even_saturate.hex").read_bytes() == text_of(CAST, count=9, seed=2)


def test_a_named_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "rows")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write(pipe, iter([b"3f800000\n"]))
        assert reader.read() == b"3f800000\n" and pipe.is_fifo()


@pytest.mark.parametrize("kind", ["c", "safetensors"])
def test_a_wide_accumulator_is_exported_as_bytes_with_the_lowest_first(tmp_path, kind):
    (path,) = export(tmp_path, kind, Selection(["dot/e2m1/e2m1/fixed70.4/k1/no-c/packed"]))
    if kind == "c":  # the first row is 6 * 6, in sixteenths
        assert "{0x7, 0x7, {0x40, 0x02" + ", 0x00" * 7 + "}}," in path.read_text()
    else:
        with safe_open(path, "numpy") as file:
            assert file.get_tensor("out")[0].tolist() == [0x40, 0x02, *[0] * 7]


def test_safetensors(tmp_path):
    (path,) = export(tmp_path, "safetensors", Selection(["encode/f32/e5m2/down"]), count=100)
    with safe_open(path, "numpy") as file:
        x, codes, metadata = file.get_tensor("x"), file.get_tensor("code"), file.metadata()
    assert np.array_equal(fpsim.encode(x.view("f4"), "e5m2", rounding="down"), codes)
    assert (metadata["fpsim-rows"], metadata["rows"]) == ("1", str(len(x)))
    assert "rounding=down" in metadata["policy"] and metadata["case"].startswith("0 every-exponent")


@needs_cc
def test_c_header(tmp_path):
    (header,) = export(tmp_path, "c", Selection([QUANTIZE]))
    (tmp_path / "main.c").write_text(
        f"""#include <stdio.h>
        #include "{header.name}"
        int main(void) {{
            for (int r = 0; r < FPSIM_QUANTIZE_F32_NVFP4_TORCHAO_ROWS; r++) {{
                const fpsim_quantize_f32_nvfp4_torchao_row *row = &fpsim_quantize_f32_nvfp4_torchao[r];
                for (int i = 0; i < 16; i++) printf("%08x ", row->x[i]);
                printf("%08x ", row->global_scale);
                for (int i = 0; i < 16; i++) printf("%x ", row->codes[i]);
                printf("%02x\\n", row->scale);
            }}
        }}"""
    )
    subprocess.run(["cc", "-std=c99", "-Wall", "-Werror", "-pedantic", "main.c"], cwd=tmp_path, check=True)
    assert subprocess.check_output(tmp_path / "a.out", text=True).splitlines() == rows_of(QUANTIZE)


@needs_icarus
def test_memh(tmp_path):
    rows, parameters = export(tmp_path, "memh", Selection([QUANTIZE]))
    (tmp_path / "tb.v").write_text(
        f"""module tb;
            `include "{parameters.name}"
            reg [WORD_BITS-1:0] words[0:ROWS*WORDS-1];
            integer r;
            initial begin
                $readmemh("{rows.name}", words);
                for (r = 0; r < ROWS; r = r + 1)
                    $display("%h %h", words[r*WORDS+GLOBAL_SCALE_AT], words[r*WORDS+SCALE_AT][SCALE_BITS-1:0]);
            end
        endmodule"""
    )
    subprocess.run(["iverilog", "tb.v"], cwd=tmp_path, check=True)
    printed = subprocess.check_output(["vvp", "a.out"], cwd=tmp_path, text=True).splitlines()
    assert printed == [" ".join(row.split()[16::17]) for row in rows_of(QUANTIZE)]
