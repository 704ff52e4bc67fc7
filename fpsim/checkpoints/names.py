"""What the name of a layer tells: its role, its expert, and the layers that loaders fuse it with."""

import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import translate

# By the name of the layer that vLLM or a diffusion server makes of them.
FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "wqkv": ("wq", "wk", "wv"),
    "w13": ("w1", "w3"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
}
_FUSED_INTO = {member: fused for fused, members in FUSED.items() for member in members}
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_EXPERT = re.compile(r"(?<=\bexperts)\.(\d{1,9})(?=\.)")
_EMBEDDING = re.compile(r"embed(?!der)|embd|^(wte|wpe|shared|emb|relative_attention_bias)$")
_HEAD = re.compile(r"lm_head|^(output|head|classifier|score|decoder|proj_out|embed_out|qa_outputs)$")
_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate|router\.\w+|gate\.wg)$")


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def parent(name: str) -> str:
    return name.rpartition(".")[0]


def pattern_of(name: str) -> str:
    """The same for a layer in every block and expert."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def patterns(names: Iterable[str], most: int = 3, *, counts: bool = True) -> str:
    """A short list, in which names that differ only in their numbers stand as one, with a star."""
    groups: dict[str, list[str]] = {}
    for name in dict.fromkeys(names):
        groups.setdefault(pattern_of(name), []).append(name)
    shown = [(same[0] if len(same) == 1 else pattern) for pattern, same in groups.items()][:most]
    others = sum(len(same) for same in list(groups.values())[most:])
    ending = f" and {others:,} more" if counts else ", ..."
    return ", ".join(shown) + (ending if others else "")


def natural(name: str) -> list[tuple[int, str]]:
    """A sort key under which block 2 comes before block 10."""
    return [(len(part), part) if part.isdigit() else (0, part) for part in name.split(".")]


def part_of(name: str) -> str:
    """The numbered block that holds a tensor, or "outside" for one that is in none."""
    found = re.match(r"(.*?\.)??\d+(?=\.)", name)
    return found[0] if found else "outside"


def stores_transposed(model_type: str, name: str, axes: int) -> bool:
    """Whether a float weight is [in, out], as in GPT-2's Conv1D and in some models' stacks of experts."""
    if axes == 3:
        return model_type.startswith(("gpt_oss", "llama4")) and ".experts." in name
    return axes == 2 and model_type in _CONV1D_MODELS and leaf(parent(name)) in ("c_attn", "q_attn", "c_fc", "c_proj")


def split_expert(name: str) -> tuple[str, int | None]:
    """The name without its expert's number, and that number."""
    found = _EXPERT.search(name)
    return (_EXPERT.sub("", name, 1), int(found[1])) if found else (name, None)


def is_embedding(name: str) -> bool:
    return bool(_EMBEDDING.search(leaf(name)) or (leaf(name).isdigit() and _EMBEDDING.search(leaf(parent(name)))))


def is_head(name: str) -> bool:
    return bool(_HEAD.search(leaf(name))) and pattern_of(name) == name


def is_router(name: str) -> bool:
    return bool(_ROUTER.search(name))


def fused_name(name: str) -> str:
    """Of the layer that loaders make of this one and its siblings; its own if it has none."""
    return name.removesuffix(leaf(name)) + _FUSED_INTO.get(leaf(name), leaf(name))


def fused_groups(names: Iterable[str]) -> list[list[str]]:
    """Every name is in one group, most of them alone."""
    groups = defaultdict(list)
    for name in names:
        groups[fused_name(name)].append(name)
    return list(groups.values())


class Patterns:
    """A config's list of layers. An entry is a name, a glob, or `re:` and an expression.

    For most loaders an entry also covers the layers `below` the module that it names.
    """

    def __init__(self, entries: Iterable[str] | None, *, below: bool = True) -> None:
        self._below = below
        self.entries = [entries] if isinstance(entries, str) else list(entries or ())
        self._plain = {entry for entry in self.entries if not entry.startswith("re:") and "*" not in entry}
        self._expressions = [_compiled(entry) for entry in self.entries if entry not in self._plain]

    def names(self, name: str) -> bool:
        """Whether an entry is for this very layer, and not for a module above it."""
        return name in self._plain or any(each.match(name) for each in self._expressions)

    def match(self, name: str) -> bool:
        """As every loader would."""
        parts = name.split(".")
        above = (".".join(parts[:length]) for length in range(1 if self._below else len(parts), len(parts) + 1))
        return any(map(self.names, above))

    def may_match(self, name: str) -> bool:
        """As some loader would: they rename prefixes, fuse layers, and look for substrings."""
        spellings = {name, fused_name(name), split_expert(name)[0], fused_name(split_expert(name)[0])}
        spellings |= {f"{prefix}{without_wrappers(one)}" for one in spellings for prefix in _PREFIXES}
        return any(map(self.match, spellings)) or any(entry in one for one in spellings for entry in self._plain)


_PREFIXES = ("", "model.", "model.language_model.", "language_model.model.")


def without_wrappers(name: str) -> str:
    """Less the prefixes that come and go with the class that saved the model."""
    return re.sub(r"^((model|language_model|transformer|bert|roberta)\.)+", "", name)


def _compiled(entry: str) -> re.Pattern[str]:
    try:
        return re.compile(entry.removeprefix("re:") if entry.startswith("re:") else translate(entry))
    except re.error as error:
        raise ValueError(f"the pattern {entry!r} is no regular expression: {error}") from None
