"""The arguments that `gen`, `verify` and `vectors export` share."""

from pathlib import Path
from typing import Annotated

import typer

OpId = Annotated[
    str,
    typer.Argument(
        metavar="OP",
        help="An id such as encode/f32/e4m3fn/nearest-even/saturate, decode/e2m1, quantize/f32/nvfp4, "
        "dequantize/mxfp4, dot/e4m3fn/e4m3fn/hopper or fma/e5m2/flags.",
    ),
]
Count = Annotated[int, typer.Option(help="Seeded random rows to add to the directed ones.")]
Seed = Annotated[int, typer.Option(help="The seed of those rows.")]
Definitions = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="A TOML file of formats and units, whose names can then be used; repeatable."),
]
