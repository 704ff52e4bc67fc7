"""`fpsim probe`."""

from contextlib import closing
from typing import Annotated

import typer


def probe(
    named: Annotated[
        str | None, typer.Argument(metavar="BACKEND", help="A built-in name, module, file.py or exec:COMMAND.")
    ] = None,
    flagged: Annotated[str | None, typer.Option("--backend", metavar="SPEC", help="The same as BACKEND.")] = None,
    unit: Annotated[str | None, typer.Option(metavar="NAME", help="Pass this as unit= to the backend.")] = None,
) -> None:
    """Measure a backend's accumulator, and name the matrix unit that gives the same bits."""
    from fpsim.harness.core.errors import BackendError, Unavailable, Unsupported
    from fpsim.harness.ops.matmul import probe as probing
    from fpsim.harness.sources.backend import Backend

    if (backend := named or flagged) is None or (named and flagged):
        raise ValueError("name one backend, as in `fpsim probe my_backend.py`")
    try:
        with closing(Backend.open(backend)) as opened:
            measurements = probing.probe(opened, unit)
    except (BackendError, Unavailable, Unsupported) as error:
        raise ValueError(f"cannot probe {backend}: {error}") from error
    print("\n".join(measurement.report() for measurement in measurements))


def register(app: typer.Typer) -> None:
    app.command()(probe)
