"""`fpsim check`."""

import typer


def check(context: typer.Context) -> None:
    """Run the conformance suite on a backend or a bare function."""
    from fpsim.harness.runner.launch import run_suite

    raise typer.Exit(run_suite(context.args))


def register(app: typer.Typer) -> None:
    # The options are pytest's, so they are declared once, in the harness.
    passthrough = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}
    app.command(context_settings=passthrough)(check)
