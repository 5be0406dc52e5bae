"""The page in a real browser."""

import base64
import shutil
from xml.etree import ElementTree

import pytest

import jaxsocial
from jaxsocial.data.records import LabelGroup

QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs a browser: put chromium on PATH")
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=chromium, args=QUIET)

        def visit(folder):
            """Opens a copy of the page that has no other file beside it."""
            alone = tmp_path_factory.mktemp("page") / "index.html"
            shutil.copy(folder / "report" / "index.html", alone)
            page, events = browser.new_page(), []
            for event in ("console", "pageerror", "dialog", "request"):
                page.on(event, lambda what: events.append(getattr(what, "url", what)))
            page.goto(alone.as_uri())
            assert [e for e in events if not str(e).startswith("data:")] == [alone.as_uri()]
            return page

        yield visit
        browser.close()


@pytest.fixture(scope="module")
def page(visit, hostile, report):
    return visit(hostile.path)


def test_names_stay_text(page, hostile):
    assert page.locator("script, b, img[src=x], h1 i").count() == 0
    assert page.locator("h1").inner_text() == hostile.path.name
    cells = page.locator("td.name").all_text_contents()
    labels = [label for group in hostile.groups.values() for label in group.names]
    assert {*hostile.variants, *labels} < set(cells)

    address = page.get_by_alt_text("mAP by variant").get_attribute("src")
    drawn = " ".join(ElementTree.fromstring(base64.b64decode(address.split(",")[1])).itertext())
    assert all(word in drawn for variant in hostile.variants for word in variant.split())


def test_every_plot_is_drawn(page):
    drawn = page.eval_on_selector_all(
        "img", "all => all.filter(i => i.naturalWidth).map(i => i.alt)"
    )
    axes = ["variant", "train.learning_rate", "data.fold", "seed"]
    assert drawn == [*(f"mAP by {axis}" for axis in axes), "Training loss", "Validation mAP, %"]


def test_results_and_the_lost_run_are_shown(page, report):
    best = report["rows"][1]
    expected = f"{100 * best['mean']['map']:.1f} ± {100 * best['std']['map']:.1f}"
    assert expected in page.locator("tr.best").first.inner_text()
    assert "1 of 36 runs diverged" in page.locator(".alert").inner_text()


def test_a_row_opens_to_its_classes_and_confusion(page):
    row = page.locator("details.row").nth(1)
    assert not row.locator(".confusion").is_visible()
    row.locator("summary").click()
    counts = row.locator(".confusion tbody td").all_inner_texts()
    assert row.locator(".confusion").is_visible()
    assert (len(counts), sum(float(count or 0) for count in counts)) == (16, 3 * 11)
    assert "False alarms" in row.locator(".classes").nth(1).inner_text()


@pytest.mark.parametrize("width", [375, 1280])
def test_nothing_sticks_out(page, width):
    page.set_viewport_size({"width": width, "height": 800})
    page.eval_on_selector_all("details", "all => all.forEach(d => d.open = true)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_many_classes_list_their_commonest_confusions(visit, made_up_run, tmp_path):
    made_up_run(tmp_path, {"g": LabelGroup(tuple(map(str, range(300))), False)}, 0, "1", 0)
    accuracy = jaxsocial.report(tmp_path)["rows"][0]["mean"]["accuracy"]
    page = visit(tmp_path)
    assert page.locator(".confusion").count() == 0
    assert page.locator(".mistakes tbody tr").count() == round(11 * (1 - accuracy))
