"""The original model, with its tensors matched to a checkpoint's across the exporters' names and layouts."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fpsim.checkpoints import Checkpoint
from fpsim.checkpoints.layers import Layer
from fpsim.checkpoints.names import fused_name, leaf, parent, split_expert, stores_transposed, without_wrappers
from fpsim.checkpoints.stored import Stored
from fpsim.harness.audit.matrix import Matrix

Key = tuple[str, int | None]  # a name that is the same in every exporter, and the expert

_SYNONYMS = {
    "block_sparse_moe": "mlp",
    "switch_mlp": "experts",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}
# llama.cpp interleaves the halves of each q and k head for these.
_PERMUTED_ARCHITECTURES = ("llama", "granite", "granitemoe", "deci", "minicpm", "smollm3", "olmo", "arcee")


@dataclass(frozen=True)
class Original:
    """One tensor of the reference, or one expert's part of it. `rows` picks and orders the rows of a matrix."""

    name: str
    source: Stored | Layer
    expert: int | None = None
    transposed: bool = False
    rows: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.source.shape[self.expert is not None :][:: -1 if self.transposed else 1]
        return shape if self.rows is None else (len(self.rows), *shape[1:])

    def reader(self) -> Callable[[slice], np.ndarray]:
        """Of rows, in the stored dtype. A quantized reference is dequantized."""
        if isinstance(self.source, Layer):
            matrix = Matrix(self.source, self.expert or 0)
            if self.rows is None:
                return matrix.values
            whole = matrix.values(slice(0, matrix.rows))[self.rows]
            return lambda rows: whole[rows]
        stored = self.source

        def read(rows: slice) -> np.ndarray:
            array = np.atleast_1d(stored.read() if self.expert is None else stored.read()[self.expert])
            return (array.T if self.transposed else array)[rows if self.rows is None else self.rows[rows]]

        return read


class Reference:
    def __init__(self, model: Checkpoint, original: Checkpoint) -> None:
        if original.files.is_gguf and not model.files.is_gguf:
            raise ValueError(f"{original.files.source} is a GGUF file, which can be the reference only of another")
        if original.unreadable:
            raise ValueError(f"the reference is damaged: {next(iter(original.unreadable.values()))}")
        self.model, self.original = model, original
        self.model_type = str(original.files.config.get("model_type", model.files.config.get("model_type")))
        self._renames = model.files.is_gguf and not original.files.is_gguf
        self.sources: dict[str, Stored | Layer] = {**original.floats, **original.layers}
        self._by_key: dict[Key, list[Original]] = {}
        self._keys: dict[str, list[Key]] = {}
        for name, source in self.sources.items():
            for key, part in self._parts(name, source):
                self._by_key.setdefault(key, []).append(part)
                self._keys.setdefault(name, []).append(key)

    @cached_property
    def architecture(self) -> str:
        return str(self.model.files.metadata.get("general.architecture"))

    @cached_property
    def _gguf_name(self) -> Callable[[str], str | None]:
        from gguf import MODEL_ARCH_NAMES, get_tensor_name_map

        known = {name: architecture for architecture, name in MODEL_ARCH_NAMES.items()}
        if self.architecture not in known:
            raise ValueError(f"the gguf package knows no architecture {self.architecture!r}, so no name can be matched")
        blocks = {found[1] for name in self.sources if (found := re.search(r"\.(\d+)\.", name))}
        return get_tensor_name_map(known[self.architecture], len(blocks) + 1).get_name

    def _key(self, name: str, expert: int | None = None, *, of_reference: bool = False) -> Key:
        stack, number = split_expert(name.removesuffix(".weight"))
        common = ".".join(_SYNONYMS.get(word, word) for word in without_wrappers(stack).split("."))
        if of_reference and self._renames:
            stem, ending = (parent(stack), ".bias") if leaf(stack) == "bias" else (stack, "")
            renamed = self._gguf_name(stem) or self._gguf_name(f"model.{common.removesuffix(ending)}")
            common = renamed + ending if renamed else f"?{common}"
        return common, expert if number is None else number

    def _parts(self, name: str, source: Stored | Layer) -> Iterator[tuple[Key, Original]]:
        is_stack = len(source.shape) == 3 and (isinstance(source, Layer) or "exp" in name)
        transposed = isinstance(source, Stored) and stores_transposed(self.model_type, name, len(source.shape))
        for expert in range(source.shape[0]) if is_stack else [None]:
            whole = Original(name if expert is None else f"{name}[{expert}]", source, expert, transposed)
            yield self._key(name, expert, of_reference=True), whole
            if is_stack and "gate_up_proj" in name:
                rows = np.arange(whole.shape[0] // 2 * 2)
                halves = rows.reshape(-1, 2).T if self.model_type == "gpt_oss" else rows.reshape(2, -1)
                for half, picked in zip(("gate_proj", "up_proj"), halves, strict=True):
                    key = self._key(name.replace("gate_up_proj", half), expert, of_reference=True)
                    yield key, replace(whole, rows=picked)

    def find(self, name: str, expert: int | None, shape: tuple[int, ...]) -> Original | None:
        """It may have another shape. Of namesakes under different prefixes, the one spelled alike."""
        key = self._key(name, expert)
        found = self._by_key.get(key)
        if not found and key[0] in ("lm_head", "output") and self._is_tied:
            found = self._by_key.get(("token_embd" if self.model.files.is_gguf else "embed_tokens", None))
        if not found:
            return None
        original = next((one for one in found if one.name.startswith(name)), found[0])
        comes_either_way = original.rows is None and (original.expert is not None or original.transposed)
        if comes_either_way and isinstance(original.source, Stored) and original.shape == shape[::-1] != shape:
            original = replace(original, transposed=not original.transposed)
        if self._renames and self.architecture in _PERMUTED_ARCHITECTURES and original.shape == shape:
            return self._with_heads_interleaved(key[0], original)
        return original

    def find_float(self, tensor: Stored) -> list[tuple[int | None, Original]]:
        """The original of a tensor that is left in float, or that of each expert if it is a stack."""
        if whole := self.find(tensor.name, None, tensor.shape):
            found: list[tuple[int | None, Original | None]] = [(None, whole)]
        else:
            experts = range(tensor.shape[0] if len(tensor.shape) == 3 else 0)
            found = [(expert, self.find(tensor.name, expert, tensor.shape[1:])) for expert in experts]

        def oriented(original: Original) -> Original:
            """Under one name, both are stored the same way."""
            is_namesake = without_wrappers(original.source.name) == without_wrappers(tensor.name)
            return replace(original, transposed=False) if is_namesake else original

        return [(expert, oriented(original)) for expert, original in found if original]

    def _with_heads_interleaved(self, name: str, original: Original) -> Original:
        counts = {"attn_q": "head_count", "attn_k": "head_count_kv"}
        if (count := counts.get(leaf(name.removesuffix(".bias")))) is None:
            return original
        metadata, prefix = self.model.files.metadata, f"{self.architecture}.attention."
        heads = metadata.get(prefix + count) or metadata.get(prefix + "head_count")
        if not isinstance(heads, int) or original.shape[0] % (2 * heads):
            return original
        return replace(original, rows=np.arange(original.shape[0]).reshape(heads, 2, -1).swapaxes(1, 2).ravel())

    @property
    def _is_tied(self) -> bool:
        return self.original.files.config.get("tie_word_embeddings", True) is not False

    def neighbours(self, name: str, expert: int | None, shape: tuple[int, ...]) -> Iterator[Original]:
        """The matrices that this one is likeliest to be mixed up with: of its block first, and then its namesakes."""
        own, number = self._key(name, expert)
        block = re.sub(r"(\.\d+\.).*", r"\1", own)
        for wanted in (
            lambda key: key[0].startswith(block) and key[1] == number,
            lambda key: key[0] == own,
            lambda key: leaf(key[0]) == leaf(own) and key[1] == number,
        ):
            for key in filter(wanted, self._keys_by_shape.get(shape, ())):
                if key != (own, number):
                    yield self._by_key[key][0]

    @cached_property
    def _keys_by_shape(self) -> dict[tuple[int, ...], list[Key]]:
        keys: dict[tuple[int, ...], list[Key]] = {}
        for key, originals in self._by_key.items():
            keys.setdefault(originals[0].shape, []).append(key)
        return keys

    def unmatched(self) -> tuple[list[str], list[str]]:
        """The reference's tensors that the model lacks, and the model's that the reference lacks."""
        model, known = self.model, {name for name, _ in self._by_key}
        keys = {name: self._key(name) for name in (*model, *model.foreign, *model.unrecognised, *model.floats)}
        held = set(keys.values())

        def is_held(key: Key) -> bool:
            """Perhaps within a stack, or fused with its siblings."""
            return any((name, expert) in held for name in (key[0], fused_name(key[0])) for expert in (key[1], None))

        lacking = [
            name for name, own in self._keys.items() if not (any(map(is_held, own)) or self._is_dispensable(name))
        ]
        return lacking, [name for name, key in keys.items() if key[0] not in known and not self.find(name, None, ())]

    def _is_dispensable(self, name: str) -> bool:
        """A tied head, or a buffer that the model works out for itself."""
        is_buffer = name.endswith(("inv_freq", "attn.bias", "masked_bias", "position_ids"))
        return is_buffer or (name.endswith("lm_head.weight") and self._is_tied)

    def has_no_name_here(self, name: str) -> bool:
        """Whether GGUF has no name for a tensor of the reference."""
        return self._keys[name][0][0].startswith("?")
