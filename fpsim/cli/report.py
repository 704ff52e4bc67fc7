"""`fpsim report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    results: Annotated[list[Path], typer.Argument(help="results.json files, or the folders that hold them.")],
    out: Annotated[Path, typer.Option("--out", "-o", help="The folder to write.")] = Path("fpsim-report"),
    diff: Annotated[bool, typer.Option("--diff", help="Show what changed from one file to another.")] = False,
) -> None:
    """Merge results into one page, JSON file and Markdown matrix, or show what changed between two.

    With --diff nothing is written, and the exit status is 1 if a backend behaves differently.
    """
    from fpsim.harness.report.changes import changes
    from fpsim.harness.report.document import read_results
    from fpsim.harness.report.merging import merge
    from fpsim.harness.report.rendering import write_matrix, write_page
    from fpsim.harness.report.summary import printable
    from fpsim.harness.report.writing import write_results

    if diff and len(results) != 2:
        raise ValueError(f"--diff takes two files, the old and the new; got {len(results)}")
    documents = [read_results(path) for path in results]
    if diff:
        changed = changes(*documents)
        for line in changed.setup + (changed.behaviour or ["no verdict, finding, dialect or policy changed"]):
            print(printable(line))
        raise typer.Exit(bool(changed.behaviour))
    merged = merge(documents)
    for write in (write_page, write_matrix, write_results):
        print(f"wrote {write(out, merged)}")


def register(app: typer.Typer) -> None:
    app.command()(report)
