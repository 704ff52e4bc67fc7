"""The page and the Markdown matrix, as text and in Chromium."""

import shutil
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from fpsim.harness.report import pictures
from fpsim.harness.report.merging import merge
from fpsim.harness.report.overview import Overview
from fpsim.harness.report.rendering import write_matrix, write_page
from fpsim.records import RECIPES
from fpsim.records.dialect_notes import split_recipe
from tests.report.support import HOSTILE

PUBLISHED = Path(__file__).parents[2] / "reports" / "index.html"
DESKTOP, PHONE = 1280, 360


def test_every_dialect_has_a_note():
    assert all(split_recipe(name)[2] for name in RECIPES)


def test_the_picture_shows_where_a_backend_collapses(good, bad):
    (lawful,), (planted,) = (pictures.curves(Overview(results).rows)["mxfp4"] for results in (good, bad))
    assert [(band.kind, band.last) for band in planted.bands] == [("zero", -60)]
    assert [band.kind for band in lawful.bands if band.last > -126] == []


def test_the_map_draws_each_run_of_cells_where_it_is():
    assert pictures.mismatch_paths(["0990", "3009"]) == {9: "M1,0h2v1h-2zM3,1h1v1h-1z", 3: "M0,1h1v1h-1z"}


def test_the_matrix_keeps_markup_as_text(tmp_path, good, hostile):
    html = MarkdownIt("commonmark").enable("table").render(write_matrix(tmp_path, merge([good, hostile])).read_text())
    escaped = HOSTILE.replace("<", "&lt;").replace(">", "&gt;").replace('"', "&quot;")
    assert f"<td>{escaped}</td>\n<td>not known</td>\n<td>known fail (minor: rounding)</td>\n<td>error</td>" in html
    assert "<td>kernel</td>\n<td>right</td>\n<td>exact</td>\n<td></td>\n<td>exact</td>\n<td>MX: ocp</td>" in html
    assert "<img" not in html


def test_the_page_has_no_markup_or_control_character_from_a_backend(tmp_path, hostile):
    text = write_page(tmp_path, hostile).read_text("utf-8")
    assert "&lt;img src=x" in text
    assert not any(part in text for part in ("<img", "<script", "\x1b"))


def test_a_run_on_special_cases_says_nothing_of_ordinary_data(good):
    for verdict in good["verdicts"]:
        del verdict["tested"]["ordinary"]
    assert Overview(good).rows[0].on_ordinary_data[1] == "not known"


def test_the_lead_counts_errors(tmp_path, hostile):
    assert "No findings.\n1 error." in write_page(tmp_path, hostile | {"findings": []}).read_text()


def test_a_run_that_checked_nothing_still_has_a_page(tmp_path, good):
    assert "0 backends" in write_page(tmp_path, good | {"backends": [], "verdicts": []}).read_text()


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium on the PATH")
    api = pytest.importorskip("playwright.sync_api", reason="pip install playwright")
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])


def opened(browser, path, width):
    """With every section unfolded, once it is known to load nothing else and to fit the width."""
    page, requests = browser.new_page(viewport={"width": width, "height": 800}), []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    assert requests == [path.as_uri()]
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    return page


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_in_a_browser(browser, tmp_path, good, bad, hostile, width):
    page = opened(browser, write_page(tmp_path, merge([good, bad, hostile])), width)
    assert page.title() == "fpsim compatibility report"
    assert page.locator("script, img").count() == 0
    assert page.locator("#matrix tbody th a").all_inner_texts() == ["kernel", "kernel #2", HOSTILE]
    assert HOSTILE in page.locator("pre").inner_text()

    page.locator("#matrix tbody .chip.fail").first.click()
    finding, card = bad["findings"][0], page.locator(":target .finding").first
    assert 0 <= card.bounding_box()["y"] < 800
    for text in (finding["sentence"], finding["replay"], finding["input"]["x"]["hex"], finding["got"]["codes"]["hex"]):
        assert text in card.inner_text()
    for picture in (card.locator(".map path"), page.locator("#magnitude .curve"), page.locator("#magnitude rect.zero")):
        assert picture.first.bounding_box()["width"] > 1


@pytest.mark.parametrize("width", [DESKTOP, PHONE])
def test_the_published_page_fits_and_its_links_lead_somewhere(browser, width):
    page = opened(browser, PUBLISHED, width)
    targets = page.evaluate("[...document.links].map(link => !!document.querySelector(link.hash))")
    assert len(targets) > 20
    assert all(targets)
