"""The alignment and the dtypes that a function needs, found by trying. Wrong values are never taken for a limit."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from math import lcm
from typing import Any

import numpy as np

from fpsim.emulator import KernelFault
from fpsim.harness.core.errors import BackendError
from fpsim.harness.sources.declarations import MAX_MULTIPLE, Declarations
from fpsim.harness.sources.tracebacks import summary_of
from fpsim.records import Scheme
from fpsim.records.arguments import CAST_DTYPES

Shape = tuple[int, ...]
# Calls the function on a shape and a dtype, and raises unless the answer can be read.
Probe = Callable[[Shape, np.dtype], object]
LONGEST_REFUSAL = 90


@dataclass
class Limits:
    """What is declared or pinned is not searched for. `remarks` say what was found, and what it leaves unchecked."""

    declared: Declarations
    open_alignment: bool
    open_dtypes: bool
    remarks: list[str] = field(default_factory=list)

    @property
    def constants(self) -> dict[str, Any]:
        declared = self.declared
        multiple = "block" if declared.whole_blocks else declared.multiple_of
        return {"DTYPES": declared.dtypes, "MULTIPLE_OF": multiple, "NDIM": declared.ndim}

    def first_shapes(self, block: tuple[int | None, int | None], least: Shape = (256, 256)) -> list[Shape]:
        """Whole blocks and tiles; and then a shape that suits every alignment."""
        sides = [side or 1 for side in block]
        steps = [lcm(side, multiple) for side, multiple in zip(sides, self.declared.multiple_of, strict=True)]
        sizes = least[0], max(least[1], 3 * (block[1] or 32))
        return [
            tuple(-(-size // step) * step for size, step in zip(wanted, steps, strict=True))
            for wanted in (sizes, (MAX_MULTIPLE, MAX_MULTIPLE))
        ]

    def find(self, probe: Probe, shape: Shape, dtype: np.dtype, scheme: Scheme | None, dtypes: Iterable[str]) -> None:
        """`shape` and `dtype` are known to work."""
        if self.open_alignment:
            blocks = [side or 1 for side in (scheme.block if scheme else (1, 1))]
            shape, (rows, columns) = self.alignment(lambda one: probe(one, dtype), shape, blocks, ("rows", "columns"))
            self.declared = replace(self.declared, multiple_of=(rows, columns))
        if self.open_dtypes:
            refusals = {name: _refusal(probe, shape, CAST_DTYPES[name]) for name in dtypes if name != dtype.name}
            refused = [name for name, refusal in refusals.items() if refusal]
            self.declared = replace(self.declared, dtypes=tuple(n for n in self.declared.dtypes if n not in refused))
            if refused:
                self.remarks.append(
                    f"it takes no {' or '.join(refused)} (detected: it {refusals[refused[0]]}), so that goes "
                    f"unchecked; --dtype={refused[0]} makes it an error"
                )

    def alignment(
        self, probe: Callable[[Shape], object], shape: Shape, blocks: list[int], axes: tuple[str, ...]
    ) -> tuple[Shape, Shape]:
        """A small shape that works, and what each axis must be a multiple of."""
        multiples = []
        for axis, (name, block) in enumerate(zip(axes, blocks, strict=True)):
            needed, refused = 1, ""
            for multiple in _multiples(block, shape[axis]):
                size = 2 * block + multiple if multiple < block else 3 * multiple  # of no larger candidate
                tried = (*shape[:axis], size, *shape[axis + 1 :])
                if not (refusal := _refusal(probe, tried)):
                    shape, needed = tried, multiple
                    break
                refused = f"on {size} it {refusal}"
            multiples.append(needed)
            if needed > 1:
                self.remarks.append(
                    f"it needs {name} in multiples of {needed} (detected: {refused}), so other sizes go unchecked; "
                    "--multiple-of=1 makes them errors"
                )
        return shape, tuple(multiples)


def _multiples(block: int, working: int) -> list[int]:
    candidates = {block, *(1 << power for power in range(MAX_MULTIPLE.bit_length()))}
    return sorted(multiple for multiple in candidates if multiple <= MAX_MULTIPLE and working % multiple == 0)


def _refusal(probe: Callable[..., object], *arguments: Any) -> str:
    try:
        probe(*arguments)
    except KernelFault:
        return ""  # no refusal, but a bug, which the suite's own cases will show
    except BackendError as error:
        return f"raises nothing, but {error}"
    except Exception as error:
        words = summary_of(error)
        return f"raises {words if len(words) <= LONGEST_REFUSAL else words[:LONGEST_REFUSAL] + '...'}"
    return ""
