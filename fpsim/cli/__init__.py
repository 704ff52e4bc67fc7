"""The `fpsim` command. Each module here has a `register(app)` that adds its commands, and imports lazily."""

import pkgutil
import sys
from importlib import import_module
from typing import Annotated

import typer

import fpsim


def _version(asked: bool) -> None:
    if asked:
        print(f"fpsim {fpsim.__version__}")
        raise typer.Exit


def build_app() -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

    @app.callback()
    def about(
        version: Annotated[bool, typer.Option("--version", callback=_version, help="Show the version.")] = False,
    ) -> None:
        """The reference and conformance suite for FP4, FP6 and FP8 numerics."""

    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            import_module(f"{__name__}.{module.name}").register(app)
    return app


def main() -> None:
    """Bad input raises ValueError or OSError, whose message is all that a user needs."""
    try:
        build_app()(prog_name="fpsim")
    except (ValueError, OSError) as error:
        print(f"fpsim: error: {error}", file=sys.stderr)
        sys.exit(2)
