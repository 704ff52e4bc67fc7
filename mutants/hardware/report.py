"""The score of the C and Verilog mutants, as a page."""

from mutants.hardware.mutations import WIDTH
from mutants.hardware.oracle import HARMLESS, UNDECIDED, WRONG
from mutants.hardware.scoring import CRASHED, KILLED, UNBUILT, Record


def _with(mutants: list[Record], *fates: str) -> list[Record]:
    return [mutant for mutant in mutants if mutant.get("outcome", mutant["verdict"]) in fates]


def meets_target(results: Record) -> bool:
    return not _with(results["mutants"], WRONG)


def _row(label: str, mutants: list[Record]) -> str:
    counts = (len(_with(mutants, fate)) for fate in (KILLED, CRASHED, WRONG, HARMLESS, UNDECIDED, UNBUILT))
    return f"| {label} | {' | '.join(map(str, counts))} |"


def _listed(title: str, mutants: list[Record]) -> list[str]:
    lines = [f"- {m['file']}:{m['line']}:{m['column']}: `{m['change']}`; {m['evidence']}." for m in mutants]
    return ["", f"## {title}", "", *(lines or ["None."])]


def page(results: Record) -> str:
    drawn = results["mutants"]
    caught, widths = len(_with(drawn, KILLED, CRASHED)), [mutant for mutant in drawn if mutant["kind"] == WIDTH]
    lines = [
        "# Mutation score of the C and Verilog examples",
        "",
        f"The directed rows kill {caught} of {caught + len(_with(drawn, WRONG))} mutants that can give a wrong result. "
        f"The target is all. Of those that pass, the oracle leaves {len(_with(drawn, UNDECIDED))} undecided.",
        "",
        f"Of {results['population']} mutants, these are all {len(widths)} cuts of a declared width, and "
        f"{len(drawn) - len(widths)} others that seed {results['seed']} drew.",
        "",
        "| Mutants | Killed on a row | Crash or hang | Survive | Harmless | Undecided | Do not build |",
        "|---|---|---|---|---|---|---|",
        _row("All", drawn),
        _row("Widths", widths),
    ]
    for file in sorted({mutant["file"] for mutant in drawn}):
        lines.append(_row(file, [mutant for mutant in drawn if mutant["file"] == file]))
    for title, fate in (("Survivors", WRONG), ("Undecided", UNDECIDED), ("Harmless", HARMLESS)):
        lines += _listed(title, _with(drawn, fate))
    return "\n".join(lines) + "\n"
