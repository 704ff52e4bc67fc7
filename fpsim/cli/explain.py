"""`fpsim explain`."""

from typing import Annotated

import typer

import fpsim.explain as spelled_out


def explain(
    value: Annotated[str, typer.Argument(help="A number: 0.3, -1e-3, 1/3, 0x1.8p3, inf or nan.")],
    format: Annotated[str, typer.Argument(help="Such as e4m3fn or e2m1.")],
    dtype: Annotated[str, typer.Option(help="Hold the number in this type first.")] = "float64",
    rounding: str = "nearest-even",
    overflow: str = "saturate",
) -> None:
    """Show a number's neighbours in a format, their bits, and which one it rounds to."""
    number = spelled_out.parse_number(value)
    print("\n".join(spelled_out.explain(number, format, dtype=dtype, rounding=rounding, overflow=overflow)))


def register(app: typer.Typer) -> None:
    app.command(context_settings={"ignore_unknown_options": True})(explain)  # so that -0.3 is a value
