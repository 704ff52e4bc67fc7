"""Finding a model's files from a folder, an index, one file or a Hub id."""

import json
import re
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path, PureWindowsPath
from typing import Any, TypeAlias

from fpsim.checkpoints.flaws import Flaw
from fpsim.checkpoints.stored import Stored, read_gguf, read_safetensors

Source: TypeAlias = str | PathLike[str]

CONFIG, INDEX, WEIGHTS = "config.json", "model.safetensors.index.json", "model.safetensors"
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[\w.-]+))?(/(?P<file>.+\.gguf))?")
_HUB_FILES = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.py", "LICENSE*"]
_TENSOR_SUFFIXES = (".safetensors", ".gguf", ".npy", ".npz", ".pt", ".pth", ".bin", ".json")
_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d+)-of-(?P<count>\d+)(?P<suffix>\.\w+)")
_MOST_JSON_BYTES = 256 << 20


@dataclass
class Files:
    """A model's tensors and settings. `metadata` is from the headers, and `passed_over` the weight files not read."""

    source: str
    folder: Path
    tensors: dict[str, Stored] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    config: dict[str, Any] = field(default_factory=dict)
    flaws: list[Flaw] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    is_gguf: bool = False

    def add(self, path: Path) -> None:
        if not path.is_file():
            raise ValueError(f"cannot read {self.source}: its shard {path.name} is missing")
        self.is_gguf = path.suffix.lower() == ".gguf"
        tensors, metadata = (read_gguf if self.is_gguf else read_safetensors)(path)
        for name in sorted(tensors.keys() & self.tensors.keys()):
            self.flaws.append(Flaw("index", name, f"it is in both {self.tensors[name].path.name} and {path.name}"))
        self.tensors |= tensors
        self.metadata |= metadata

    def json_beside(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name) if (self.folder / name).is_file() else {}


def open_files(source: Source, *, whole: bool = True) -> Files:
    """One shard stands for its `whole` model, or else for itself."""
    path = locate(source)
    files = Files(str(source), path if path.is_dir() else path.parent)
    entry = _entry_in(path) if path.is_dir() else path
    if whole and (index := _index_naming(entry)):
        entry = index
    if entry.suffix.lower() == ".json":
        shards = _add_indexed(files, entry)
    else:
        shards = _with_fellows(entry) if whole or path.is_dir() else [entry]
        for shard in shards:
            files.add(shard)
    if path.is_dir():
        files.passed_over = [other.name for other in _weight_files(path) if other not in shards]
    if not files.is_gguf:
        files.config = files.json_beside(CONFIG)
    return files


def locate(source: Source) -> Path:
    """A path on this machine, after a download if `source` is a Hub id."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    named = _HUB_ID.fullmatch(Path(source).as_posix())
    if not named or Path(path.parts[0]).exists() or named["repo"].lower().endswith(_TENSOR_SUFFIXES):
        raise ValueError(f"cannot read {source}: No such file or folder")
    from huggingface_hub import snapshot_download

    wanted = [_NUMBERED.sub(r"\g<stem>-*-of-\g<count>\g<suffix>", named["file"])] if named["file"] else _HUB_FILES
    unwanted = None if named["file"] else ["*/*", "consolidated*"]  # which hold the same weights again
    try:
        folder = snapshot_download(
            named["repo"], revision=named["revision"], allow_patterns=wanted, ignore_patterns=unwanted
        )
    except Exception as error:  # the library passes on those of whichever HTTP client it uses
        why = " ".join(str(error).split())
        raise ValueError(f"cannot read {source}: No such file or folder, and from the Hub: {why}") from error
    return Path(folder, named["file"] or "")


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MOST_JSON_BYTES:
            raise ValueError(f"it is larger than {_MOST_JSON_BYTES >> 20} MiB")
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {path} as JSON: {error}") from None
    if not isinstance(document, dict):
        raise ValueError(f"cannot read {path}: it must hold a JSON object")
    return document


def _weight_files(folder: Path) -> list[Path]:
    found = (path for path in folder.iterdir() if path.suffix.lower() in (".safetensors", ".gguf"))
    return sorted(path for path in found if not path.name.startswith("."))


def _entry_in(folder: Path) -> Path:
    """The index or the file that a loader would start from."""
    indexes, weights = sorted(folder.glob("[!.]*.safetensors.index.json")), _weight_files(folder)
    if folder / INDEX in indexes:
        return folder / INDEX
    if folder / WEIGHTS in weights:
        return folder / WEIGHTS
    weights = [path for path in weights if not path.name.startswith("mmproj")] or weights
    models = indexes or list({_numbered_as(path): path for path in reversed(weights)}.values())
    if len(models) > 1:
        names = ", ".join(sorted(path.name for path in models))
        raise ValueError(f"{folder} holds several models and no {INDEX}; name one of {names}")
    if not models:
        raise ValueError(
            f"{folder} holds no .safetensors or .gguf file; name a GGUF on the Hub as OWNER/REPO/FILE.gguf"
        )
    return models[0]


def _numbered_as(path: Path) -> str:
    """The same for all shards of one model."""
    return _NUMBERED.sub(r"\g<stem>-of-\g<count>\g<suffix>", path.name)


def _with_fellows(shard: Path) -> list[Path]:
    """All the shards that its name counts. Some models count from zero, and then perhaps to one short."""
    if not (named := _NUMBERED.fullmatch(shard.name)):
        return [shard]
    found = [path for path in _weight_files(shard.parent) if _numbered_as(path) == _numbered_as(shard)]
    if len(found) < int(named["count"]):
        raise ValueError(f"cannot read {shard}: shards are missing, with {len(found)} of {int(named['count'])} there")
    return found


def _index_naming(path: Path) -> Path | None:
    for index in sorted(path.parent.glob("*.safetensors.index.json")) if path.suffix.lower() == ".safetensors" else ():
        if path.name in _weight_map(index).values():
            return index
    return None


def _weight_map(index: Path) -> dict[str, str]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places or not all(isinstance(shard, str) for shard in places.values()):
        raise ValueError(f"cannot read {index} as an index: it needs a weight_map from tensors to the names of files")
    return places


def _add_indexed(files: Files, index: Path) -> list[Path]:
    places = _weight_map(index)
    shards = {name: index.parent / name for name in sorted(set(places.values()))}
    for name in shards:
        # By the name alone: in the Hub's cache every file is a link out of its folder.
        if (spelled := PureWindowsPath(name)).anchor or ".." in spelled.parts:
            raise ValueError(f"cannot read {index}: it points outside its folder, at {name!r}")
    numberings = set(map(_numbered_as, shards.values()))
    unlisted = [p for p in _weight_files(index.parent) if _numbered_as(p) in numberings and p not in shards.values()]
    for path in [*shards.values(), *unlisted]:
        files.add(path)
    for name, tensor in files.tensors.items():
        if name not in places:
            files.flaws.append(Flaw("index", name, f"it is in {tensor.path.name}, and the index omits it"))
        elif tensor.path != shards[places[name]]:
            files.flaws.append(Flaw("index", name, f"it is in {tensor.path.name}, and the index says {places[name]}"))
    for name in places:
        if name not in files.tensors:
            files.flaws.append(
                Flaw("index", name, f"the index says {places[name]}, and it is missing from every shard")
            )
    return [*shards.values(), *unlisted]
