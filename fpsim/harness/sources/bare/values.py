"""`--arg NAME=VALUE`: the value that a piece of text stands for."""

import ast
import keyword
import pkgutil
from collections.abc import Iterable, Mapping
from functools import reduce
from typing import Any

from fpsim.harness.core.errors import BackendError

_WORDS = {"true": True, "false": False, "none": None}


def split_argument(text: str) -> tuple[str, str]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and name.isidentifier() and not keyword.iskeyword(name)):
        raise ValueError(f"--arg takes NAME=VALUE, as in --arg group_size=128; got {text!r}")
    return name, value


def parsed_arguments(texts: Iterable[str], names: Mapping[str, Any]) -> dict[str, Any]:
    """`names` are those of the function's module."""
    return {name: _value(value, names) for name, value in map(split_argument, texts)}


def _value(text: str, names: Mapping[str, Any]) -> Any:
    """A literal, a dotted name such as torch.float16, or a call such as GroupShape(1, 128). Other text stays text."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    try:
        node = ast.parse(text, mode="eval").body
        return text if isinstance(node, ast.Name) else _evaluated(node, names)
    except (SyntaxError, ValueError):
        return text
    except (ImportError, AttributeError, TypeError) as error:
        raise BackendError(f"cannot read {text} in --arg: {error}. If it is text, write \"'{text}'\"") from None


def _evaluated(node: ast.expr, names: Mapping[str, Any]) -> Any:
    match node:
        case ast.Call(function, arguments, keywords):
            options = {str(word.arg): _evaluated(word.value, names) for word in keywords}
            return _evaluated(function, names)(*(_evaluated(one, names) for one in arguments), **options)
        case ast.Name() | ast.Attribute():
            first, *others = ast.unparse(node).split(".")
            return reduce(getattr, others, names[first]) if first in names else pkgutil.resolve_name(ast.unparse(node))
    return ast.literal_eval(node)
