"""`fpsim sweep`."""

from typing import Annotated, Any

import typer


def _option(flag: str, metavar: str, text: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=text, default_factory=list, show_default=False)


def sweep(
    context: typer.Context,
    backends: Annotated[list[str], _option("--backend", "SPEC", "The same as BACKEND; repeatable.")],
    formats: Annotated[list[str], _option("--format", "NAME", "By default, each that the backend has; repeatable.")],
    shards: Annotated[list[str], _option("--shard", "HEX[-HEX]", "Only inputs with this top byte; repeatable.")],
    rounding: Annotated[str, typer.Option(metavar="NAME", help="Any but stochastic.")] = "nearest-even",
    overflow: Annotated[str | None, typer.Option(metavar="NAME", help="By default, the first that it takes.")] = None,
) -> None:
    """Check a cast on all 2^32 float32 inputs. Other options, such as -x, -n4 or --report, are those of `check`."""
    from fpsim.harness.runner.launch import run_suite

    given = {"backend": backends, "format": formats, "shard": shards, "rounding": [rounding]}
    given["overflow"] = [] if overflow is None else [overflow]
    words = [f"--{flag}={value}" for flag, values in given.items() for value in values]
    raise typer.Exit(run_suite([*context.args, *words], "sweep"))


def register(app: typer.Typer) -> None:
    app.command(
        context_settings={"allow_extra_args": True, "ignore_unknown_options": True}, options_metavar="BACKEND [OPTIONS]"
    )(sweep)
