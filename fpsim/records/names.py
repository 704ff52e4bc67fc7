"""Looking things up by name, with a useful error when the name is wrong."""

from collections.abc import Iterable
from difflib import get_close_matches


def unknown_name(kind: str, name: object, choices: Iterable[str]) -> ValueError:
    """The error for a name that is not among `choices`, offering the nearest ones."""
    known = list(dict.fromkeys(choices))
    near = get_close_matches(str(name).lower()[:80], known, n=4, cutoff=0.6)
    hint = f"did you mean {', '.join(near)}?" if near else f"choose from {', '.join(known)}"
    return ValueError(f"unknown {kind} {str(name)[:200]!r}; {hint}")


def choose(kind: str, name: object, choices: Iterable[str]) -> str:
    """`name` as it is spelled in `choices`, whatever its letter case."""
    spelled = str(name).strip().lower()
    if spelled not in choices:
        raise unknown_name(kind, name, choices)
    return spelled


def dtype_name(dtype: object) -> str:
    """The plain name of a string, a NumPy or torch dtype, or a scalar type."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    return name.strip().lower().rpartition(".")[2]
