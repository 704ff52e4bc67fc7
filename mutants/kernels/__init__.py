"""Correct kernels, written as users write them. Each file is a backend module, and stands alone as a user's would."""

from pathlib import Path
from types import ModuleType

FOLDER = Path(__file__).parent
NAMES = sorted(path.stem for path in FOLDER.glob("*.py") if path.stem != "__init__")


def source_of(name: str) -> str:
    return (FOLDER / f"{name}.py").read_text()


def load(name: str, source: str) -> ModuleType:
    module = ModuleType(name)
    exec(compile(source, f"{name}.py", "exec"), vars(module))
    return module
