"""The `fpsim` command. Each module here has a `register(app)` that adds its commands, and imports lazily."""

import sys
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import fpsim

# By the user's job. Each command is the module of its name.
GROUPS = {
    "Check a kernel": ("check", "diagnose", "sweep", "probe", "backends"),
    "Check RTL, or code in another language": ("gen", "verify", "vectors"),
    "Check or write a checkpoint": ("audit", "quantize"),
    "Look at numbers and tensors": ("explain", "compare"),
    "Work with results": ("report", "faults"),
}


class _Grouped(TyperGroup):
    def format_commands(self, context: Any, formatter: Any) -> None:
        for heading, names in GROUPS.items():
            with formatter.section(heading):
                formatter.write_dl([(f"{name:<8}", self.commands[name].get_short_help_str(100)) for name in names])


def _version(asked: bool) -> None:
    if asked:
        print(f"fpsim {fpsim.__version__}")
        raise typer.Exit


def build_app() -> typer.Typer:
    app = typer.Typer(
        cls=_Grouped, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
    )

    @app.callback()
    def about(
        version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
    ) -> None:
        """The reference and conformance suite for FP4, FP6 and FP8 numerics."""

    for names in GROUPS.values():
        for name in names:
            import_module(f"{__name__}.{name}").register(app)
    return app


def main() -> None:
    """Bad input raises ValueError or OSError, whose message is all that a user needs."""
    try:
        build_app()(prog_name="fpsim")
    except (ValueError, OSError) as error:
        print(f"fpsim: error: {error}", file=sys.stderr)
        sys.exit(2)
