"""`fpsim vectors`."""

from pathlib import Path
from typing import Annotated, Any

import typer

import fpsim
from fpsim.cli._rows import Count, Definitions, Seed

vectors = typer.Typer(
    no_args_is_help=True, help="Generate, verify and export the golden vectors.", rich_markup_mode=None
)


@vectors.command()
def generate(directory: Annotated[Path, typer.Argument(help="The folder to write.")] = Path("vectors")) -> None:
    """Write the vectors, their schema and their manifest. The bytes are the same on every machine."""
    from fpsim.golden import store

    print(f"wrote {len(store.generate(directory))} files to {directory}")


@vectors.command()
def verify(directory: Annotated[Path | None, typer.Argument(help="By default, the shipped vectors.")] = None) -> None:
    """Regenerate the vectors and compare them with a folder."""
    from fpsim.golden import store

    directory = directory or store.shipped().directory
    problems = store.verify(directory)
    print("\n".join(problems) or f"{directory}: every file equals the generated one")
    raise typer.Exit(bool(problems))


def _several(flag: str, text: str, *aliases: str) -> Any:
    return typer.Option(
        flag, *aliases, metavar="NAME", help=f"{text}; repeatable.", default_factory=list, show_default=False
    )


@vectors.command()
def export(
    *,
    directory: Annotated[Path | None, typer.Argument(help="The folder to write; by default fpsim-KIND.")] = None,
    to: Annotated[str, typer.Option(metavar="KIND", help="hex, memh, c or safetensors.")],
    operations: Annotated[
        list[str], _several("--operation", "encode, decode, quantize, dequantize, dot, add and so on, or an id", "--op")
    ],
    formats: Annotated[list[str], _several("--format", "The casts and dots of this format")],
    recipes: Annotated[list[str], _several("--recipe", "Quantize and dequantize with this recipe")],
    units: Annotated[list[str], _several("--unit", "Dots on this matrix unit, in place of exact")],
    dtypes: Annotated[list[str], _several("--dtype", "The wide type, in place of f32")],
    roundings: Annotated[list[str], _several("--rounding", "The rounding of casts, in place of nearest-even")],
    overflows: Annotated[list[str], _several("--overflow", "The overflow policy of casts, in place of saturate")],
    count: Count = 0,
    seed: Seed = 0,
    definitions: Definitions = None,
) -> None:
    """Write inputs and expected results for other languages and for testbenches, one file an operation."""
    from fpsim.golden.rows import export as rows

    fpsim.load_definitions(*definitions or ())
    directory = directory or Path(f"fpsim-{to.lower()}")
    selection = rows.Selection(operations, formats, recipes, dtypes, roundings, overflows, units)
    print("\n".join(map(str, rows.export(directory, to, selection, count, seed))))


@vectors.command()
def digests(directory: Annotated[Path, typer.Argument(help="The folder to write.")] = Path("vectors")) -> None:
    """Write sweep-digests.json: for each cast, a SHA-256 of the codes of each 2^24 float32 inputs."""
    from fpsim.golden.digests import write_digests

    print(f"wrote {write_digests(directory)}")


def register(app: typer.Typer) -> None:
    app.add_typer(vectors, name="vectors")
