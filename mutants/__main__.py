"""Score the suite on mutants that are really wrong. Exits 1 under a target, and 2 if there is no score."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from mutants import kernels, report, scoring
from mutants.files import write_atomically
from mutants.hardware import report as hardware_report
from mutants.hardware import scoring as hardware_scoring
from mutants.hardware.examples import EXAMPLES


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return number


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m mutants", description=__doc__)
    option = parser.add_argument
    option("--seed", type=int, default=1, help="of the draw (default: 1)")
    option("--count", type=positive, default=300, help="really wrong mutants to score (default: 300)")
    option("--jobs", type=positive, default=2, help="processes (default: 2)")
    option("--report", type=Path, default=Path("reports"), metavar="DIR", help="for mutants.json and mutants.md")
    option("--kernel", action="append", choices=kernels.NAMES, help="mutate only this one; repeatable")
    option("--example", action="append", choices=EXAMPLES, help="mutate only this C or Verilog file; repeatable")
    option("--harmless", action="store_true", help="check the harmless mutants too, and list those that fail")
    option("--read", type=positive, metavar="N", help="run nothing; print N random findings of the report in DIR")
    return parser.parse_args(arguments)


def print_findings(options: argparse.Namespace) -> int:
    results = json.loads((options.report / "mutants.json").read_text())
    readings = report.readings(results, options.read, options.seed)
    for number, reading in enumerate(readings, 1):
        print(f"=== {number} of {len(readings)}: {reading}\n")
    return 0


def publish(stem: Path, results: report.Record, page: str) -> None:
    write_atomically(stem.with_suffix(".json"), json.dumps(results, indent=1) + "\n")
    write_atomically(stem.with_suffix(".md"), page)
    print(page, end="")


def write_score(options: argparse.Namespace) -> int:
    # An unwritable folder is refused before the long part.
    options.report.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=options.report).close()
    everything, met = not (options.kernel or options.example), True
    if files := sorted(set(EXAMPLES if everything else options.example or ())):
        hardware_scoring.require_tools()
    if names := sorted(set(kernels.NAMES if everything else options.kernel or ())):
        results = scoring.score(names, options.seed, options.count, options.jobs, options.harmless)
        publish(options.report / "mutants", results, report.page(results))
        met &= report.meets_target(results)
    if files:
        results = hardware_scoring.score(files, options.seed, options.count, options.jobs)
        publish(options.report / "mutants-hardware", results, hardware_report.page(results))
        met &= hardware_report.meets_target(results)
    return 0 if met else 1


def main(arguments: list[str] | None = None) -> int:
    options = parse(arguments)
    try:
        return print_findings(options) if options.read else write_score(options)
    except (OSError, json.JSONDecodeError, scoring.CannotScore) as error:
        print(f"mutants: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    scoring.exit_on_sigterm()
    sys.exit(main())
