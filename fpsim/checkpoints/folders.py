"""The folder of a new checkpoint: it appears whole or not at all, with the files that go along with a model."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fpsim.checkpoints.exporters.modelopt import SIDE_FILE
from fpsim.checkpoints.files import CONFIG

RECIPES_FILE = "fpsim_recipes.json"
_WEIGHTS = (".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".msgpack", ".ot", ".onnx", ".onnx_data")
_REWRITTEN = (CONFIG, SIDE_FILE, RECIPES_FILE)


def require_unused(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ValueError(f"{out} exists and is not an empty folder; nothing is overwritten, so name a new one")


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """A hidden draft, which becomes `out` only if the block completes."""
    require_unused(out)
    out = out.resolve()
    # A folder that is there may be a mount or someone's working directory, so it is filled and not replaced.
    is_filled = out.exists()
    draft = (out if is_filled else out.parent) / f".{out.name}.{os.getpid()}.tmp"
    try:
        draft.mkdir(parents=True)
    except OSError as error:
        raise ValueError(f"cannot write {out}: {error.strerror}") from None
    try:
        yield draft
        if is_filled:
            for path in sorted(draft.iterdir(), key=lambda path: path.name == CONFIG):
                path.rename(out / path.name)
        else:
            draft.rename(out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def companions(folder: Path) -> tuple[list[Path], list[Path]]:
    """What goes along with the model in this folder, such as its tokenizer; and what stays, for holding weights."""
    entries = [path for path in sorted(folder.iterdir()) if path.name[0] != "." and path.name not in _REWRITTEN]
    staying = [path for path in entries if any(map(_holds_weights, path.rglob("*") if path.is_dir() else [path]))]
    return [path for path in entries if path not in staying and path.exists()], staying


def _holds_weights(path: Path) -> bool:
    return path.name.lower().removesuffix(".index.json").endswith(_WEIGHTS)


def copy_into(folder: Path, path: Path) -> None:
    """The contents alone: in the Hub's cache every file is a link, and may be read-only."""
    if not path.is_dir():
        shutil.copyfile(path, folder / path.name)
        return
    (folder / path.name).mkdir()
    for inner in path.iterdir():
        if inner.is_file() or (inner.is_dir() and not inner.is_symlink()):
            copy_into(folder / path.name, inner)
