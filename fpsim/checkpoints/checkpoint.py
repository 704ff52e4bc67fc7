"""A model on disk, as a mapping from its quantized layers to their weights."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property

from fpsim.checkpoints.exporters import exporter_of
from fpsim.checkpoints.exporters.fitting import may_be_codes
from fpsim.checkpoints.files import Files, Source, open_files
from fpsim.checkpoints.flaws import Flaw, Unreadable
from fpsim.checkpoints.layers import Layer
from fpsim.checkpoints.names import natural, patterns
from fpsim.checkpoints.stored import Stored
from fpsim.records import Packed


class Checkpoint(Mapping[str, Packed]):
    """Only headers are read until a weight is asked for.

    `unreadable` are the layers whose tensors do not fit together, which raise when asked for. `foreign` are those in a
    format that is not FP4 or FP8, each with its name; they are not keys. `unrecognised` are the tensors that may be
    codes and belong to no layer. `flaws` are all that the headers show.
    """

    def __init__(self, files: Files) -> None:
        self.files = files
        self.layers: dict[str, Layer] = {}
        self.unreadable: dict[str, Flaw] = {}
        self.foreign: dict[str, str] = {}
        with _trusting_the_config(files):
            self.exporter = exporter_of(files)
            self.flaws = [*files.flaws, *self.exporter.config_flaws()]
            for name in sorted(self.exporter.layer_names(), key=natural):
                self._add(name)
        self._names = sorted([*self.layers, *self.unreadable], key=natural)
        if self.foreign and not self._names:
            kinds = ", ".join(sorted(set(self.foreign.values())))
            raise ValueError(f"{files.source} is quantized to {kinds}; only FP4 and FP8 weights can be read")
        parts = {part.name for name in [*self, *self.foreign] for part in self.exporter.parts_of(name)}
        self._others = {name: tensor for name, tensor in files.tensors.items() if name not in parts}
        self.unrecognised = {
            name: tensor
            for name, tensor in self._others.items()
            if may_be_codes(tensor) and len(tensor.shape) > 1 and tensor.dtype not in ("I16", "I32")
        }
        if self.unrecognised and self.exporter.settings and not self._names:
            names = patterns(self.unrecognised)
            raise ValueError(f"{files.source} has its quantized tensors under names that are not known here: {names}")

    def _add(self, name: str) -> None:
        if kind := self.exporter.foreign_format(name):
            self.foreign[name] = kind
            return
        try:
            self.layers[name] = self.exporter.layer(name)
            self.flaws += self.exporter.disagreements(self.layers[name])
        except Unreadable as error:
            self.unreadable[name] = error.flaw
            self.flaws.append(error.flaw)

    def __getitem__(self, name: str) -> Packed:
        if name in self.unreadable:
            raise Unreadable(self.unreadable[name])
        return self.layers[name].packed()

    def __contains__(self, name: object) -> bool:
        return name in self.layers or name in self.unreadable

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __repr__(self) -> str:
        return f"<Checkpoint {self.files.source!r}: {self.exporter.name}, {len(self)} quantized layers>"

    @cached_property
    def floats(self) -> dict[str, Stored]:
        """The tensors left in float. Scales are not among them."""
        scales = {tensor.name for pair in self.exporter.kv_scales().values() for tensor in pair.values()}
        return {name: tensor for name, tensor in self._others.items() if tensor.is_float and name not in scales}


@contextmanager
def _trusting_the_config(files: Files) -> Iterator[None]:
    """The exporters read a config as their libraries write it."""
    try:
        yield
    except (AttributeError, KeyError, TypeError, IndexError) as error:
        raise ValueError(f"the quantization config of {files.source} is malformed: {error!r}") from error


def load_checkpoint(path: Source) -> Checkpoint:
    """Each quantized layer's `Packed` weight by name, read on demand. `path` is a folder, index, file or Hub id.

    It warns of layers that it leaves out, and of files that are at odds with each other.
    """
    checkpoint = Checkpoint(open_files(path))
    if flaws := checkpoint.flaws:
        warnings.warn(f"{path} has {len(flaws)} flaws, which `fpsim audit` lists; the first: {flaws[0]}", stacklevel=2)
    if foreign := checkpoint.foreign:
        kinds = ", ".join(sorted(set(foreign.values())))
        warnings.warn(f"{path}: {len(foreign)} layers in {kinds} are left out; see `.foreign`", stacklevel=2)
    if unrecognised := checkpoint.unrecognised:
        warnings.warn(f"{path}: tensors with unknown names are left out: {patterns(unrecognised)}", stacklevel=2)
    return checkpoint
