"""The rows of the published report: the built-in backends, and the functions in functions/LIBRARY.toml."""

import shlex
import tomllib
from dataclasses import dataclass, field, replace
from pathlib import Path

FOLDER = Path(__file__).parent
BUILT_IN = (
    *("ml_dtypes", "torch", "torchao", "jax", "onnxruntime", "gguf", "modelopt", "compressed-tensors", "fbgemm"),
    *("triton-native", "cuda", "fastpath-cpu"),
)
EMULATED = ("sm_80", "sm_90", "sm_100")


@dataclass(frozen=True)
class Library:
    """`packages` are pinned, and go without their dependencies into a folder of their own.

    Each program that confirms a finding starts with `preamble`.
    """

    name: str
    packages: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    preamble: str = ""


@dataclass(frozen=True)
class Row:
    """`check` is what follows `fpsim check`. An `expected` failure may have a program to `confirm` it."""

    library: Library
    name: str
    check: list[str]
    expected: list[dict[str, str]] = field(default_factory=list)


def rows() -> list[Row]:
    """In the order of the report."""
    found = [Row(Library(name), name, [name]) for name in BUILT_IN]
    found += [Row(Library("triton"), f"triton (emulated {gpu})", ["triton", f"--emulate={gpu}"]) for gpu in EMULATED]
    for path in sorted((FOLDER / "functions").glob("*.toml")):
        document = tomllib.loads(path.read_text())
        entries = document.pop("function")
        library = Library(path.stem, **document)
        for entry in entries:
            check = shlex.split(entry.pop("check"))
            variant = f" ({entry.pop('variant')})" if "variant" in entry else ""
            run_in = replace(library, environment=library.environment | entry.pop("environment", {}))
            found.append(Row(run_in, f"{library.name}: {check[0].rpartition(':')[2]}{variant}", check, **entry))
    names = [row.name for row in found]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise ValueError(f"two rows are called {twice}; give each a variant")
    return found
