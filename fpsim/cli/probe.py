"""`fpsim probe`."""

from contextlib import closing
from typing import Annotated

import typer


def probe(
    backend: Annotated[str, typer.Option(metavar="SPEC", help="A built-in name, module, file.py or exec:COMMAND.")],
    unit: Annotated[str | None, typer.Option(metavar="NAME", help="Pass this as unit= to the backend.")] = None,
) -> None:
    """Measure a backend's accumulator, and name the matrix unit that gives the same bits."""
    from fpsim.harness.backend import Backend, BackendError, Unavailable, Unsupported
    from fpsim.harness.matmul import probe as probing

    try:
        with closing(Backend.open(backend)) as opened:
            measurements = probing.probe(opened, unit)
    except (BackendError, Unavailable, Unsupported) as error:
        raise ValueError(f"cannot probe {backend}: {error}") from error
    print("\n".join(measurement.report() for measurement in measurements))


def register(app: typer.Typer) -> None:
    app.command()(probe)
