"""`fpsim diagnose`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer


def _option(metavar: str, text: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=text, show_default=False)


def diagnose(
    dump: Annotated[Path, typer.Argument(help="An .npz, .safetensors or .pt file: the input, codes and scales.")],
    recipe: Annotated[str, _option("NAME", "Bare for any lawful dialect, or scheme:dialect for exactly its bits.")],
    x: Annotated[str | None, _option("NAME", "The tensor that is the input.", "--x", "--input")] = None,
    codes: Annotated[str | None, _option("NAME", "The tensor of codes.")] = None,
    scales: Annotated[str | None, _option("NAME", "The tensor of block scales.")] = None,
    stored_global: Annotated[
        str | None, _option("NAME", "The global scale's tensor, or its value.", "--global")
    ] = None,
    layout: Annotated[str | None, _option("NAME", "As for check: unpacked, packed or swizzled.")] = None,
    nibble_order: Annotated[str | None, _option("ORDER", "low-first or high-first.")] = None,
    global_scale: Annotated[str | None, _option("WAY", "multiply or divide: what dequantizing does with it.")] = None,
    scale_from: Annotated[str | None, _option("WHO", "amax or caller: where the global scale came from.")] = None,
    slack: Annotated[float, _option("X", "As a backend's SLACK.")] = 0.0,
    fail_on: Annotated[str, _option("SEVERITY", "The least that fails: major, minor or edge.")] = "edge",
    report: Annotated[Path | None, _option("DIR", "A folder to write results.json and a page to.")] = None,
) -> None:
    """Find the dialect, or name the fault, from the tensors that a job saved."""
    from fpsim import testing
    from fpsim.golden.files import require_writable
    from fpsim.harness.core.severity import SEVERITIES
    from fpsim.harness.report.writing import write_report
    from fpsim.records.names import choose

    fail_on = choose("severity", fail_on, SEVERITIES)
    require_writable(report)
    result = testing.diagnose(
        dump,
        recipe=recipe,
        names={"x": x, "codes": codes, "scales": scales, "global": stored_global},
        layout=layout,
        nibble_order=nibble_order,
        global_scale=global_scale,
        scale_from=scale_from,
        slack=slack,
    )
    print(result, flush=True)
    if report is not None:
        for finding in result.findings:
            finding.replay = shlex.join(["fpsim", *sys.argv[1:]])
        print("\n".join(f"wrote {path}" for path in write_report(report, [result.description], [result])))
    raise typer.Exit(int(result.fails(fail_on)))


def register(app: typer.Typer) -> None:
    app.command()(diagnose)
