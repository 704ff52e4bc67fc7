"""The score as a short page, and findings set beside the mutations that caused them."""

import random
import textwrap
from collections import Counter
from typing import Any

from mutants.oracle.judge import WRONG

REQUIRED_PERCENT = 99
VALUES_WIDTH = 400
UNSCORED = {"unloadable": "do not import", "declines": "decline cases", "too-slow": "are too slow to judge"}

Record = dict[str, Any]


def really_wrong(results: dict[str, Any]) -> list[Record]:
    return [mutant for mutant in results["mutants"] if mutant["outcome"] in WRONG]


def kills(mutants: list[Record]) -> int:
    return sum(mutant["verdict"] == "killed" for mutant in mutants)


def meets_target(results: dict[str, Any]) -> bool:
    wrong = really_wrong(results)
    return 100 * kills(wrong) >= REQUIRED_PERCENT * len(wrong)


def share(mutants: list[Record]) -> str:
    if not mutants:
        return "none drawn"
    return f"{kills(mutants)} of {len(mutants)} ({kills(mutants) / len(mutants):.1%})"


def score_row(label: str, mutants: list[Record]) -> str:
    silent = [mutant for mutant in mutants if mutant["outcome"] == "wrong-values"]
    loud = [mutant for mutant in mutants if mutant["outcome"] != "wrong-values"]
    return f"| {label} | {share(mutants)} | {share(silent)} | {share(loud)} |"


def evidence(mutant: Record) -> str:
    if (witness := mutant["witness"]) is None:
        return mutant["outcome"]
    options = [f"{name}={value}" for name, value in witness["options"].items()]
    call = ", ".join(["x".join(map(str, witness["shape"])), witness["dtype"], f"{witness['data']} data", *options])
    return f"{mutant['outcome']} ({' '.join(mutant['reason'].split())}) at {call}"


def listed(mutant: Record, remark: str) -> str:
    mutation = mutant["mutation"]
    return f"- {mutation['file']}:{mutation['line']}: `{mutation['before']}` became `{mutation['after']}`. {remark}"


def complaints(mutant: Record) -> str:
    check = mutant["suite"]
    causes = [f"{finding['fault']} in {finding['case']}" for finding in check["findings"]]
    return "; ".join(causes) or f"Exit status {check['status']}, with verdicts {check['verdicts']}."


def page(results: dict[str, Any]) -> str:
    drawn, wrong = results["mutants"], really_wrong(results)
    outcomes = Counter(mutant["outcome"] for mutant in drawn)
    unscored = [f"{outcomes[outcome]} that {phrase}" for outcome, phrase in UNSCORED.items() if outcomes[outcome]]
    lines = [
        "# Mutation score",
        "",
        f"The suite kills {share(wrong)} really wrong mutants. The target is {REQUIRED_PERCENT}%.",
        "",
        f"Seed {results['seed']} drew {len(drawn)} of {results['population']} mutants, and the oracle found "
        f"{outcomes['harmless']} of them harmless. Left out: {', '.join(unscored) or 'none'}.",
        "",
        "| Mutants | Killed | Of those with wrong values | Of those that raise or hang |",
        "|---|---|---|---|",
        score_row("All", wrong),
        score_row("Need a large shape", [mutant for mutant in wrong if mutant["needs_large_shape"]]),
    ]
    for file in sorted({mutant["mutation"]["file"] for mutant in wrong}):
        lines.append(score_row(file, [mutant for mutant in wrong if mutant["mutation"]["file"] == file]))

    survivors = [
        listed(mutant, f"Oracle: {evidence(mutant)}. Suite: {mutant['verdict']}.")
        for mutant in wrong
        if mutant["verdict"] != "killed"
    ]
    lines += ["", "## Survivors", "", *(survivors or ["None."])]

    if harmless := [mutant for mutant in drawn if mutant["outcome"] == "harmless" and mutant["verdict"]]:
        failed = [listed(mutant, complaints(mutant)) for mutant in harmless if mutant["verdict"] != "passed"]
        lines += ["", "## Harmless mutants that the suite fails", ""]
        lines += ["The oracle tries only ordinary finite data, so each is a false alarm or a bug beyond it.", ""]
        lines += failed or ["None."]
    return "\n".join(lines) + "\n"


def shown(value: Any) -> str:
    if not isinstance(value, dict) or "values" not in value:
        return str(value)
    return f"{textwrap.shorten(value['values'], VALUES_WIDTH)}  [{value['dtype']}, shape {value['shape']}]"


def reading(mutant: Record, finding: dict[str, Any]) -> str:
    lines = [mutant["id"], mutant["mutation"]["diff"], f"{'oracle':10}{evidence(mutant)}"]
    for key in ("fault", "severity", "trigger", "sentence", "case", "place"):
        if finding.get(key) is not None:
            lines.append(f"{key:10}{finding[key]}")
    for key in ("input", "got", "expected"):
        lines += [f"{key:10}{name} = {shown(value)}" for name, value in (finding.get(key) or {}).items()]
    return "\n".join(lines)


def readings(results: dict[str, Any], count: int, seed: int) -> list[str]:
    pairs = [(mutant, finding) for mutant in really_wrong(results) for finding in mutant["suite"]["findings"]]
    return [reading(*pair) for pair in random.Random(seed).sample(pairs, min(count, len(pairs)))]
