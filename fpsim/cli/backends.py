"""`fpsim backends`."""

from typing import Annotated

import typer


def backends(as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List the backends that are available, and how to install the rest."""
    import json
    from dataclasses import asdict

    from fpsim.backends._libraries import listings
    from fpsim.harness.report.summary import printable

    found = listings()
    if as_json:
        print(json.dumps([asdict(listing) for listing in found], indent=1))
        return
    width = max(len(listing.name) for listing in found)
    for listing in found:
        state = "available" if listing.available else "missing"
        detail = f" ({listing.detail})" if listing.available else f"; {listing.detail}"
        print(printable(f"{listing.name:<{width}}  {state:<9}  {listing.about}{detail if listing.detail else ''}"))


def register(app: typer.Typer) -> None:
    app.command()(backends)
