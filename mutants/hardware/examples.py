"""The examples that are mutated, and how each becomes a program."""

import re
import subprocess
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mutants import ROOT

CAST = "encode/f32/e4m3fn/nearest-even"
C_FLAGS = ("-w", "-ffp-contract=off", f"-I{ROOT / 'examples/c'}")
_PLANTED_BUG = re.compile(r"^[#`]ifdef BUG_.*?(?:^[#`]else\n(.*?))?^[#`]endif\n", re.MULTILINE | re.DOTALL)
_NOT_CODE = re.compile(r"//[^\n]*|/\*.*?\*/|^#include[^\n]*", re.MULTILINE | re.DOTALL)


@dataclass(frozen=True)
class Example:
    """`driver` puts `path` on a pipe, and is not mutated."""

    path: Path
    driver: Path
    ops: tuple[str, ...]

    @property
    def is_c(self) -> bool:
        return self.path.suffix == ".c"

    @cached_property
    def source(self) -> str:
        """Without comments and planted bugs, but with each line in its place."""

        def kept_branch(found: re.Match[str]) -> str:
            kept = found[1] or ""
            return "\n" * (found[0].count("\n") - kept.count("\n") - 1) + kept + "\n"

        def blank(found: re.Match[str]) -> str:
            return found[0] if found[0].startswith("#") else "\n" * found[0].count("\n")

        return _NOT_CODE.sub(blank, _PLANTED_BUG.sub(kept_branch, self.path.read_text()))

    def build(self, source: str, folder: Path) -> list[str] | None:
        """The command that runs it, or None if it does not compile."""
        (file := folder / self.path.name).write_text(source)
        program = str(folder / "dut")
        command = ["cc", "-O1", *C_FLAGS] if self.is_c else ["iverilog"]
        command += ["-o", program, str(self.driver), str(file), *(["-lm"] if self.is_c else [])]
        if subprocess.run(command, capture_output=True).returncode:
            return None
        return [program] if self.is_c else ["vvp", program]


def _example(folder: str, name: str, driver: str, *ops: str) -> Example:
    return Example(ROOT / "examples" / folder / name, ROOT / "examples" / folder / driver, ops)


EXAMPLES = {
    example.path.name: example
    for example in (
        _example("c", "numerics.c", "dut.c", "quantize/f32/nvfp4:torchao", f"{CAST}/nonfinite", f"{CAST}/saturate"),
        _example("verilog", "f32_to_e4m3fn.v", "cast_tb.v", f"{CAST}/saturate"),
        _example("verilog", "nvfp4_dot.v", "dot_tb.v", "dot/e2m1/e2m1/blackwell-fp4/e4m3fn-per-16/k64"),
    )
}
