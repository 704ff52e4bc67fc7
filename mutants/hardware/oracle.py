"""Whether a mutant can give a wrong result, decided without the suite or the simulator."""

import hashlib
import json
import re
import subprocess
from dataclasses import asdict, dataclass
from pathlib import Path

from mutants import ROOT
from mutants.files import write_atomically
from mutants.hardware.examples import C_FLAGS, EXAMPLES
from mutants.hardware.mutations import Mutant
from mutants.limits import cpu_limit

WRONG, HARMLESS, UNDECIDED = "wrong", "harmless", "undecided"
PROOF_SECONDS = 60
DIFFER = Path(__file__).with_name("differ.c")


@dataclass(frozen=True)
class Ruling:
    outcome: str
    evidence: str


def _output(command: list[str], folder: Path) -> str | None:
    """None if it ran out of time, or crashed."""
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, preexec_fn=cpu_limit(PROOF_SECONDS))
    return None if run.returncode else run.stdout


def _rule_on_c(mutant: Mutant, folder: Path) -> Ruling:
    """The cast is tried on every input. The quantizer has too many, so a mutant of it is only probably harmless."""
    in_cast = mutant.line < _line_of(mutant, "static float e4m3fn_value")
    trial, what = ("every_cast", "all 2^32 inputs") if in_cast else ("random_blocks", "2^21 random blocks")
    names = ['-DORIGINAL="original"', '-DMUTANT="mutant"', f"-DTRIAL={trial}", f"-I{folder}"]
    subprocess.run(["cc", "-O3", "-march=native", *C_FLAGS, *names, DIFFER, "-lm"], cwd=folder, check=True)
    if (witness := _output(["./a.out"], folder)) is None:
        return Ruling(UNDECIDED, f"the run on {what} did not end")
    return Ruling(WRONG, f"it differs on {witness}") if witness else Ruling(HARMLESS, f"it is equal on {what}")


def _line_of(mutant: Mutant, text: str) -> int:
    return EXAMPLES[mutant.file].source.partition(text)[0].count("\n") + 1


def _socket(module: str, source: str) -> str:
    """A module with the original's ports, since a mutant's own may be narrower."""
    ports = source.partition(f"module {module} (")[2].partition(");")[0].replace(" reg ", " wire ")
    names = [port.split()[-1] for port in ports.split(",")]
    wiring = ""
    if names[-1] == "out":  # a float32, and rows take any NaN as equal to any other
        names[-1], wiring = "raw", "wire [31:0] raw; assign out = &raw[30:23] && |raw[22:0] ? 32'h7fc00000 : raw;"
    return f"module socket ({ports}); {wiring} {module} unit ({', '.join(names)}); endmodule"


def _equivalent(module: str, folder: Path) -> bool | None:
    (folder / "socket").write_text(_socket(module, (folder / "original").read_text()))
    steps = "prep -flatten -top socket; techmap; setundef -zero -undriven; opt -fast; aigmap"
    for name in ("original", "mutant"):
        if (
            _output(["yosys", "-q", "-p", f"read_verilog {name} socket; {steps}; write_aiger {name}.aig"], folder)
            is None
        ):
            return None
    said = _output(["yosys-abc", "-c", "cec -n -T 0 -C 0 original.aig mutant.aig"], folder) or ""
    return True if "are equivalent" in said else False if "NOT EQUIVALENT" in said else None


def _rule_on_verilog(mutant: Mutant, folder: Path) -> Ruling:
    """The changed module alone is the easier proof. If that differs, the whole may still be equal."""
    modules = re.findall(r"^module (\w+)", mutant.source, re.MULTILINE)
    own = [name for name in modules if _line_of(mutant, f"module {name}") <= mutant.line][-1]
    for module in dict.fromkeys([own, modules[-1]]):
        if equal := _equivalent(module, folder):
            return Ruling(HARMLESS, f"ABC proves {module} equivalent")
    if equal is None:
        return Ruling(UNDECIDED, f"ABC finds neither a proof nor a counterexample in {PROOF_SECONDS} s")
    return Ruling(WRONG, "ABC finds a counterexample")


def cached_ruling(mutant: Mutant, folder: Path) -> Ruling:
    """A proof takes far longer than the rows, and does not depend on them."""
    texts = (mutant.source, EXAMPLES[mutant.file].source, Path(__file__).read_text(), DIFFER.read_text())
    path = ROOT / ".cache/mutants" / f"{hashlib.sha256(json.dumps(texts).encode()).hexdigest()}.json"
    if not path.exists():
        write_atomically(path, json.dumps(asdict(rule_on(mutant, folder))))
    return Ruling(**json.loads(path.read_text()))


def rule_on(mutant: Mutant, folder: Path) -> Ruling:
    (folder / "original").write_text(EXAMPLES[mutant.file].source)
    (folder / "mutant").write_text(mutant.source)
    return (_rule_on_c if EXAMPLES[mutant.file].is_c else _rule_on_verilog)(mutant, folder)
