"""The emulation in progress: its settings, and a record of what ran."""

from dataclasses import dataclass, field

# With the most shared memory that a block may ask for, in KiB.
TARGETS = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99}
# Where an approximate result lies within its error bound. All but the first also fuse what ptxas may fuse.
ROUNDINGS = NEAREST, LOW, HIGH, SCATTERED = ("nearest", "low", "high", "scattered")


@dataclass
class Emulation:
    """`rounding` and `blocks`, the part of each grid that runs, may be changed between launches."""

    target: str
    rounding: str = NEAREST
    blocks: slice = field(default_factory=lambda: slice(None))
    launched: set[str] = field(default_factory=set)
    approximate: set[str] = field(default_factory=set)  # the instructions whose bits the ISA does not fix
    autotuned: bool = False
    stopped_by: Exception | None = None  # the first fault or unknown instruction, even if the caller caught it

    def __post_init__(self) -> None:
        for what, value, choices in (("target", self.target, TARGETS), ("rounding", self.rounding, ROUNDINGS)):
            if value not in choices:
                raise ValueError(f"the {what} to emulate must be one of {', '.join(choices)}; got {value!r}")

    @property
    def capability(self) -> int:
        return int(self.target.removeprefix("sm_"))

    @property
    def description(self) -> str:
        return f"{self.target} emulated on the CPU, not run on a GPU"


# Like Triton's driver, this belongs to the process and not to a thread. The innermost is last.
in_progress: list[Emulation] = []


def current() -> Emulation:
    if not in_progress:
        raise RuntimeError("no GPU is being emulated: add --emulate sm_90, or call this within emulating('sm_90')")
    return in_progress[-1]
