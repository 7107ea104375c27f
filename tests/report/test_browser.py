"""The report in a real browser."""

import json

import pytest

from tests.support.browser import CHROMIUM, opened
from tests.support.lab import DRAFTER
from tests.support.standin import WRONG

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="it needs chromium on PATH")
MARKUP = '<img src=x onerror="document.title=1">'
FIRST_SCREEN = 657  # pixels
BACKGROUND = "getComputedStyle(document.body).backgroundColor"


@pytest.mark.figures
def test_the_report_works_offline_on_a_phone_and_in_the_dark(lab):
    lab.build(swaps={"5": WRONG}, says=MARKUP)
    lab.prompts(4, {"id": MARKUP, "prompt": "q", "domain": MARKUP})
    lab.suite(DRAFTER.replace('"small"', json.dumps(MARKUP)))
    lab.run()
    with opened(lab.out / "report.html") as (page, asked):
        for width in (1366, 375):
            page.set_viewport_size({"width": width, "height": FIRST_SCREEN})
            for part in (".headline", ".safety.unsafe", ".step .command"):
                box = page.locator(part).bounding_box()
                assert box["y"] + box["height"] < FIRST_SCREEN, part
        page.click(".step .command")
        assert page.evaluate("getSelection().toString()") == page.inner_text(".step .command")
        assert page.locator(".chart .track").first.bounding_box()["width"] > 250
        assert "lossy" in page.locator(".chart").inner_text()
        assert not page.locator("table:visible").count()
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert MARKUP in page.inner_text("body")
        assert page.title() != "1"
        assert [url for url in asked if not url.startswith("data:")] == [page.url]
        marks = {
            page.locator(f".reply .{author}").first.evaluate(
                "e => [getComputedStyle(e).textDecoration, getComputedStyle(e).fontWeight,"
                " getComputedStyle(e).borderBottomStyle].join().replace(/rgba?\\(.*?\\)/g, '')"
            )
            for author in ("drafted", "target", "rejected")
        }
        assert len(marks) == 3
        light = page.evaluate(BACKGROUND)
        page.emulate_media(color_scheme="dark")
        assert page.evaluate(BACKGROUND) != light
        assert "invert" in page.locator("img").first.evaluate("e => getComputedStyle(e).filter")
