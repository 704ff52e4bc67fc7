"""Writing the HTML page and the Markdown matrix."""

import re
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from fpsim.golden.files import write_text
from fpsim.harness.core.exhibits import abridged, listed
from fpsim.harness.report import layers, pictures
from fpsim.harness.report.document import Record
from fpsim.harness.report.overview import Overview, grouped, is_expected
from fpsim.harness.report.summary import coverage_in_words, printable

PAGE_FILE, MATRIX_FILE = "index.html", "matrix.md"


def _markdown(text: object) -> str:
    """Text that stays text in a table cell. An underscore inside a word starts no emphasis."""
    return re.sub(r"[\\`*\[\]<>|&#!~$@]|\b_|_\b|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text).replace("\n", " "))


def _render(name: str, document: Record, **options: object) -> str:
    environment = Environment(
        loader=PackageLoader(__package__),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        **options,  # type: ignore[arg-type]
    )
    environment.filters |= {"listed": listed, "abridged": abridged, "grouped": grouped, "coverage": coverage_in_words}
    environment.globals["layers"] = layers
    environment.tests["expected"] = is_expected
    return environment.get_template(name).render(report=Overview(document), pictures=pictures)


def write_page(directory: Path, document: Record) -> Path:
    """One self-contained file, with no script in it."""
    operations = {verdict["operation"] for verdict in document["verdicts"]}
    page = _render("audit.html" if operations == {"audit"} else "page.html", document, autoescape=True)
    write_text(directory / PAGE_FILE, re.sub(r"[^ -~\n]+", lambda found: printable(found[0]), page))
    return directory / PAGE_FILE


def write_matrix(directory: Path, document: Record) -> Path:
    write_text(directory / MATRIX_FILE, _render("matrix.md", document, finalize=_markdown))
    return directory / MATRIX_FILE
