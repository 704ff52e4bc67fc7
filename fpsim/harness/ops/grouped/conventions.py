"""How a backend's grouped_mm takes its groups."""

from dataclasses import dataclass

from fpsim.harness.core.errors import BackendError
from fpsim.harness.sources.declarations import MAX_MULTIPLE, Declarations
from fpsim.records.groups import BY_ENDS, BY_ROWS, GROUPINGS, MASKED
from fpsim.records.layouts.grouped import K_GROUPS, ROW_GROUP_LAYOUTS
from fpsim.records.names import choose

DECLARATIONS = ("GROUPED_RECIPES", "GROUPINGS", "GROUP_MULTIPLE", "GROUP_LAYOUTS", "SPARE_ROWS", "GATE_UP_ALPHA")


@dataclass(frozen=True)
class Conventions:
    groupings: tuple[str, ...]
    multiple: int
    row_layout: str | None  # of a's scales, by ends
    k_layout: str | None  # of both operands' scales, along K
    zeroed: tuple[str, ...]  # the groupings in which rows of no group must give zeros
    gate_up_alpha: bool

    @classmethod
    def of(cls, declared: Declarations) -> "Conventions":
        try:
            groupings = [choose("grouping in GROUPINGS", name, GROUPINGS) for name in declared.names("GROUPINGS")]
            known = (*ROW_GROUP_LAYOUTS, K_GROUPS)
            layouts = [choose("layout in GROUP_LAYOUTS", name, known) for name in declared.names("GROUP_LAYOUTS")]
            spare = choose("SPARE_ROWS", str(declared.constants.get("SPARE_ROWS", "zero")), ("zero", "unwritten"))
        except ValueError as error:
            raise BackendError(str(error)) from error
        multiple = declared.constants.get("GROUP_MULTIPLE", 1)
        if not (isinstance(multiple, int) and 1 <= multiple <= MAX_MULTIPLE):
            raise BackendError(f"GROUP_MULTIPLE must be from 1 to {MAX_MULTIPLE}, got {multiple!r}")
        if len(by_rows := [name for name in layouts if name != K_GROUPS]) > 1:
            raise BackendError(f"GROUP_LAYOUTS can name one layout for groups of rows, got {' and '.join(by_rows)}")
        return cls(
            tuple(dict.fromkeys(groupings)) or _in_the_signature(declared),
            multiple,
            row_layout=next(iter(by_rows), None),
            k_layout=K_GROUPS if K_GROUPS in layouts else None,
            # Kernels that take row indices or a mask compute whole tiles.
            zeroed=() if spare == "unwritten" else GROUPINGS if declared.total else (BY_ENDS,),
            gate_up_alpha=bool(declared.constants.get("GATE_UP_ALPHA")),
        )


def _in_the_signature(declared: Declarations) -> tuple[str, ...]:
    """Ends are the third argument, under any name but those of the other two ways."""
    keywords = {"experts": BY_ROWS, "counts": MASKED}
    named = tuple(grouping for keyword, grouping in keywords.items() if declared.takes("grouped_mm", keyword))
    third = (declared.functions.get("grouped_mm") or ())[2:3]
    return named if set(third) & set(keywords) else (BY_ENDS, *named)
