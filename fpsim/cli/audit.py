"""`fpsim audit`."""

import shutil
from pathlib import Path
from typing import Annotated

import typer


def audit(
    model: Annotated[str, typer.Argument(help="A quantized model: its folder, index, file or Hub id.")],
    reference: Annotated[str | None, typer.Option(metavar="ORIGINAL", help="The model that it was made from.")] = None,
    layers: Annotated[bool, typer.Option("--layers", help="Also list each layer's error and scales.")] = False,
    fail_on: Annotated[str, typer.Option(metavar="SEVERITY", help="The least that fails: major or minor.")] = "edge",
    report: Annotated[Path | None, typer.Option(metavar="DIR", help="A folder for results.json and a page.")] = None,
) -> None:
    """Say what a quantized checkpoint is, and what is wrong with it."""
    from fpsim.cli._progress import progress
    from fpsim.golden.files import require_writable
    from fpsim.harness.audit import Auditor, conclude
    from fpsim.harness.core.severity import SEVERITIES
    from fpsim.harness.report.summary import one_line
    from fpsim.harness.report.writing import write_report
    from fpsim.records.names import choose

    fail_on = choose("severity", fail_on, SEVERITIES)
    require_writable(report)
    auditor = Auditor(model, reference)
    with progress("Auditing") as show:
        found = conclude(auditor, auditor.examine_all(show))
    lines = [*found.table(), ""] if layers else []
    lines += found.lines(min(max(shutil.get_terminal_size((120, 0)).columns, 60), 120))
    print("\n".join(map(one_line, lines)), flush=True)
    if report is not None:
        print("\n".join(f"wrote {path}" for path in write_report(report, [found.backend], [found.result])))
    raise typer.Exit(int(found.result.fails(fail_on)))


def register(app: typer.Typer) -> None:
    app.command()(audit)
