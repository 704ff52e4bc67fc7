"""Checks libraries, and rewrites their rows of the published report. The other rows stay as they are."""

import sys
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor

from fpsim.harness.report.document import Record, read_results
from fpsim.harness.report.merging import merge
from fpsim.harness.report.rendering import write_matrix, write_page
from fpsim.harness.report.writing import write_results
from reports.catalogue import FOLDER, rows
from reports.running import check, install


def publish(fresh: dict[str, Record]) -> None:
    """A row that is no longer in the catalogue is dropped."""
    published = read_results(FOLDER)
    merged = merge([fresh.get(row.name) or _only(published, row.name) for row in rows()])
    for write in (write_page, write_matrix, write_results):
        write(FOLDER, merged)


def _only(document: Record, name: str) -> Record:
    kept = {key: [record for record in document[key] if record["backend"] == name] for key in ("verdicts", "findings")}
    return document | kept | {"backends": [backend for backend in document["backends"] if backend["name"] == name]}


def main() -> int:
    parser = ArgumentParser("python -m reports", description=__doc__)
    parser.add_argument("names", nargs="*", help="libraries, or single rows such as 'mlx: to_fp8'; by default all")
    parser.add_argument("--jobs", type=int, default=1, help="rows checked at once")
    parser.add_argument("--render", action="store_true", help="check nothing, and write the pages from results.json")
    options = parser.parse_args()
    if unknown := set(options.names) - {name for row in rows() for name in (row.name, row.library.name)}:
        parser.error(f"no library or row is called {', '.join(sorted(unknown))}")
    if options.render:
        publish({})
        return 0
    chosen = [row for row in rows() if not options.names or {row.name, row.library.name} & {*options.names}]
    for row in chosen:
        install(row.library)
    fresh, changed = {}, []
    try:
        with ThreadPoolExecutor(options.jobs) as pool:
            for row, (document, output) in zip(chosen, pool.map(check, chosen), strict=True):
                if skipped := document["backends"][0].get("skipped"):
                    output = f"its row is left as it was: it {skipped}"
                else:
                    fresh[row.name] = document
                print(f"{row.name}: {'NOT ' if output else ''}as expected\n{output}".rstrip(), flush=True)
                changed += [row.name] if output else []
    finally:
        publish(fresh)
    if changed:
        print(f"not as expected: {'; '.join(changed)}")
    return bool(changed)


if __name__ == "__main__":
    sys.exit(main())
