"""`fpsim compare`."""

from pathlib import Path
from typing import Annotated

import typer


def compare(
    files: Annotated[
        list[Path], typer.Argument(help="Model folders, Hub ids, or safetensors, GGUF, .npy, .npz or .pt files.")
    ],
    recipe: Annotated[
        list[str] | None, typer.Option(help="A recipe to try, instead of the usual six; repeatable.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show how much of your tensors each recipe keeps.

    For each tensor and recipe: the SQNR, and the shares of elements flushed to zero and saturated.
    """
    import json
    from itertools import count

    from fpsim import fidelity
    from fpsim.cli._progress import progress
    from fpsim.harness.report.summary import printable
    from fpsim.records import get_recipe
    from fpsim.tensor_files import float_tensor_names

    recipes = list(dict.fromkeys(map(get_recipe, recipe or fidelity.DEFAULT_RECIPES)))
    steps = len(recipes) * sum(len(float_tensor_names(path)) for path in files)
    done = count(1)
    with progress("Quantizing") as show:
        comparison = fidelity.compare_recipes(files, recipes, lambda: show(next(done), steps))
    if as_json:
        print(json.dumps(comparison, indent=1, allow_nan=False))
    else:
        print("\n".join(map(printable, fidelity.table_lines(comparison))))


def register(app: typer.Typer) -> None:
    app.command()(compare)
