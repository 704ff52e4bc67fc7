"""What a backend says about itself, and what the command line says for it."""

import ast
import inspect
import os
import shlex
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from fpsim.golden.rows.ops import Op
from fpsim.records import Format, FormatLike, RecipeLike, Scheme, Unit, get_format, get_recipe
from fpsim.records.arguments import CAST_DTYPES
from fpsim.records.layouts import ROW_MAJOR, ScaleLayout, scale_layouts
from fpsim.records.names import choose, dtype_name
from fpsim.records.producers import OWN_PRODUCER, get_producer

# Those that any backend may have. An operation lists its own.
DECLARATIONS = (
    *("FORMATS", "RECIPES", "DTYPES", "MULTIPLE_OF", "NDIM", "LAYOUT", "GLOBAL_SCALE", "SLACK", "TOTAL", "CONTIGUOUS"),
    *("CONCURRENT", "CALL_TIMEOUT", "MAX_ELEMENTS", "EXPECTED_FAILURES", "DEVICE", "VERSIONS", "CONVENTIONS"),
    "SHARED_INDEXING",
    "ROW_OPS",
)
NIBBLE_ORDERS = ("low-first", "high-first")
GLOBAL_SCALES = ("multiply", "divide")
MAX_MULTIPLE = 1024
# The large shapes are many blocks each way, and must fit in memory.
LONGEST_BLOCK = 512
MAX_SLACK = 2.0**-7
_REPEATED_FLAGS = {
    "recipes": "recipe",
    "formats": "format",
    "dtypes": "dtype",
    "producers": "producer",
    "arguments": "arg",
}


@dataclass(frozen=True)
class Pins:
    """Command-line settings that override a module's declarations, or what is detected of a bare function."""

    recipes: tuple[str, ...] = ()
    formats: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()
    multiple_of: str | None = None
    ndim: int | None = None
    layout: str | None = None
    global_scale: str | None = None
    nibble_order: str | None = None
    arrays: str | None = None
    overflow: str | None = None
    emulate: str | None = None
    producers: tuple[str, ...] = ()
    chain: str | None = None
    arguments: tuple[str, ...] = ()
    slack: float | None = None
    contiguous: bool | None = None

    def flags(self) -> str:
        """The flags that give these pins."""
        words = []
        for pin in fields(self):
            value = getattr(self, pin.name)
            flag = _REPEATED_FLAGS.get(pin.name, pin.name)
            for one in value if isinstance(value, tuple) else [] if value is None else [value]:
                words.append(f"--{flag.replace('_', '-')}" + ("" if one is True else f"={one}"))
        return shlex.join(words)


def basis(pinned: object) -> str:
    return "declared" if pinned else "detected"


def layout_names() -> tuple[str, ...]:
    """The values of LAYOUT. Under the name of a scale layout, codes are packed."""
    return ("unpacked", "packed", *(name for name, layout in scale_layouts().items() if layout != ROW_MAJOR))


def scale_layout_of(name: str, scheme: Scheme) -> ScaleLayout:
    """A backend's scales are row-major in the schemes that its layout cannot hold."""
    layout = scale_layouts().get(name, ROW_MAJOR)
    return layout if layout.holds(scheme) and not scheme.per_tensor else ROW_MAJOR


def subject_name(recipe: RecipeLike) -> str:
    """A recipe as a backend declares it: bare stays bare, and means any lawful dialect."""
    record = get_recipe(recipe)
    if max(side or 1 for side in record.scheme.block) > LONGEST_BLOCK:
        raise ValueError(
            f"the suite checks blocks with sides of up to {LONGEST_BLOCK}, and {record.scheme}'s are longer"
        )
    return record.name if ":" in str(recipe) else record.scheme.name + record.limits


def producer_name(producer: object) -> str:
    """A function, given as file.py:function, is the user's own."""
    is_own = ":" in str(producer) or str(producer).strip().lower() == OWN_PRODUCER.name
    return OWN_PRODUCER.name if is_own else get_producer(str(producer)).name


@dataclass(frozen=True)
class Declarations:
    functions: dict[str, tuple[str, ...] | None]  # the parameters of each; None if it takes any keyword
    formats: tuple[Format, ...] = ()
    recipes: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = tuple(CAST_DTYPES)
    multiple_of: tuple[int, int] = (1, 1)
    whole_blocks: bool = False
    ndim: int | None = None
    layout: str = "unpacked"
    global_scale: str | None = None
    total: bool = False
    contiguous: bool = False
    slack: float = 0.0
    producers: tuple[str, ...] = ()
    fused_recipes: tuple[str, ...] = ()
    chain: str | None = None
    constants: dict[str, Any] = field(default_factory=dict)  # every upper-case name that holds plain data
    unread: tuple[str, ...] = ()  # names that the module defines and never uses, so that they are meant for the suite

    def takes(self, function: str, keyword: str) -> bool:
        """Whether the function names the keyword among its parameters."""
        return keyword in (self.functions.get(function) or ())

    def accepts(self, function: str, keyword: str) -> bool:
        """Whether it names the keyword, or takes any."""
        return self.functions.get(function, ()) is None or self.takes(function, keyword)

    def names(self, declaration: str) -> list[str]:
        """A declaration that is one name or several."""
        value = self.constants.get(declaration) or ()
        return [str(name).strip().lower() for name in ([value] if isinstance(value, str) else value)]

    def format_named(self, name: str) -> Format:
        """A backend's own format comes before a built-in one."""
        return next((fmt for fmt in self.formats if fmt.name == name), None) or get_format(name)

    @property
    def row_ops(self) -> list[Op]:
        """The operations of a device that speaks rows."""
        return self.constants.get("ROW_OPS", [])

    @property
    def wide_dtypes(self) -> tuple[str, ...]:
        """Those that a quantizer is given, the most telling first."""
        return tuple(name for name in ("float32", "bfloat16", "float16") if name in self.dtypes)

    @property
    def plainest_dtype(self) -> np.dtype:
        return CAST_DTYPES[(*self.wide_dtypes, "float32")[0]]


def read_declarations(module: Any, pins: Pins) -> Declarations:
    def declared(name: str, pinned: Any = None, default: Any = None) -> Any:
        return (getattr(module, name, None) or default) if pinned in (None, ()) else pinned

    def several(value: Any) -> list:
        return [value] if isinstance(value, str | Format) else list(value)

    public = {name: _made_plain(name, getattr(module, name)) for name in dir(module) if not name.startswith("_")}
    convention = declared("GLOBAL_SCALE", pins.global_scale)
    if (ndim := declared("NDIM", pins.ndim)) not in (None, 2):
        raise ValueError(f"NDIM can only be 2, for a backend that takes nothing but matrices; got {ndim!r}")
    formats: list[FormatLike] = several(declared("FORMATS", pins.formats, ()))
    dtypes = several(declared("DTYPES", pins.dtypes, CAST_DTYPES))
    recipes = tuple(dict.fromkeys(map(subject_name, several(declared("RECIPES", pins.recipes, ())))))
    fused_recipes = tuple(map(subject_name, several(declared("FUSED_RECIPES", default=recipes))))
    if pins.recipes:  # without --producer, --recipe only chooses among the fused kernels that are declared
        fused_recipes = tuple(name for name in recipes if pins.producers or name in fused_recipes)
    chain = pins.chain or getattr(module, "CHAIN", None)
    return Declarations(
        functions={name: _parameters(f) for name, f in public.items() if callable(f) and not isinstance(f, type)},
        formats=tuple(dict.fromkeys(map(get_format, formats))),
        recipes=recipes,
        dtypes=tuple(choose("dtype", dtype_name(dtype), CAST_DTYPES) for dtype in dtypes),
        multiple_of=parse_multiple(multiple := declared("MULTIPLE_OF", pins.multiple_of, 1)),
        whole_blocks=str(multiple).lower() == "block",
        ndim=ndim,
        layout=choose("layout", declared("LAYOUT", pins.layout, "unpacked"), layout_names()),
        global_scale=convention and choose("global scale convention", convention, GLOBAL_SCALES),
        contiguous=bool(declared("CONTIGUOUS", pins.contiguous)),
        total=bool(declared("TOTAL")),
        slack=checked_slack(declared("SLACK", pins.slack, 0)),
        producers=tuple(dict.fromkeys(map(producer_name, several(declared("PRODUCERS", pins.producers, ()))))),
        fused_recipes=fused_recipes,
        chain=None if chain is None else ",".join(several(chain)),
        constants={name: value for name, value in public.items() if name.isupper() and _is_plain(value)},
        unread=tuple(name for name in _unread_names(module) if name in public),
    )


def checked_slack(slack: Any) -> float:
    if not 0 <= float(slack) <= MAX_SLACK:
        raise ValueError(f"SLACK must be between 0 and 2**-7, got {slack}")
    return float(slack)


def parse_multiple(value: Any) -> tuple[int, int]:
    """16 or "16" for the columns alone; (128, 16) or "128x16" for rows and columns. "block" sets no fixed size."""
    if str(value).lower() == "block":
        return 1, 1
    parts = [
        str(part).strip() for part in (value if isinstance(value, tuple | list) else str(value).lower().split("x"))
    ]
    if len(parts) > 2 or not all(part.isdecimal() and 1 <= int(part) <= MAX_MULTIPLE for part in parts):
        raise ValueError(
            f"multiple-of must be block, COLUMNS or ROWSxCOLUMNS, each from 1 to {MAX_MULTIPLE}; got {value!r}"
        )
    rows, columns = [1, *map(int, parts)][-2:]
    return rows, columns


def _unread_names(module: Any) -> list[str]:
    """An object with no source was made for the suite, so all of its names are meant for it."""
    if not inspect.ismodule(module):
        return getattr(module, "_unread", dir(module))
    try:
        nodes = list(ast.walk(ast.parse(inspect.getsource(module))))
    except (OSError, TypeError):  # a compiled module
        return []
    names = [node for node in nodes if isinstance(node, ast.Name)]
    defined = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} | {node.id for node in names}
    return sorted(defined - {node.id for node in names if isinstance(node.ctx, ast.Load)})


def _parameters(function: Any) -> tuple[str, ...] | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # compiled functions have no signature
        return None
    return None if any(p.kind is p.VAR_KEYWORD for p in parameters) else tuple(p.name for p in parameters)


def _made_plain(name: str, value: Any) -> Any:
    """A declaration that is a Path, a torch.device or the like would be dropped with the module's other objects."""
    if name not in DECLARATIONS or value is None:
        return value
    if name == "DEVICE" or isinstance(value, os.PathLike):
        return str(value)
    if name == "VERSIONS" and isinstance(value, dict):
        return {str(package): str(version) for package, version in value.items()}
    if name == "CONVENTIONS" and isinstance(value, str):
        return [value]
    return value.item() if isinstance(value, np.generic) else value


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, (*value, *value.values())))
    if isinstance(value, list | tuple | set | frozenset):
        return all(map(_is_plain, value))
    return isinstance(value, Unit | Op | None) or type(value) in (str, int, float, bool)
