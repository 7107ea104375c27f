"""The report in a real browser."""

import json
import re

import pytest

from tests.support.browser import CHROMIUM, opened
from tests.support.lab import DRAFTER, DRAFTING, PLAIN
from tests.support.standin import WRONG

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="it needs chromium on PATH")
MARKUP = '<img src=x onerror="document.title=1">'
FIRST_SCREEN, PHONE = 657, 390  # pixels
BACKGROUND = "getComputedStyle(document.body).backgroundColor"


@pytest.mark.figures
def test_the_report_works_offline_on_a_phone_and_in_the_dark(lab):
    lab.build(swaps={"5": WRONG}, says=MARKUP)
    lab.prompts(4, {"id": MARKUP, "prompt": "q", "domain": MARKUP})
    lab.suite(DRAFTER.replace('"small"', json.dumps(MARKUP)))
    lab.run()
    with opened(lab.out / "report.html") as (page, asked):
        for width in (1366, PHONE):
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
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE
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


@pytest.mark.parametrize(
    "words",
    [
        ["check"],
        ["check", "--health"],
        ["tune", "--budget", "2s"],
        ["versus", "--", *PLAIN],
        ["gate", "--against", "old"],
    ],
    ids=lambda words: "".join(words[:2]),
)
def test_every_page_can_be_read_on_a_phone_and_used_by_keyboard(lab, words):
    lab.prompts(3)
    lab.build("old", round_ms=10.0)
    lab.check(*words[1:], "--", *DRAFTING, "--spec-draft-n-max", 3, command=words[0])
    with opened(lab.out / "report.html", PHONE) as (page, _):
        page.evaluate("document.querySelectorAll('details').forEach(d => d.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE
        for command in page.locator(".command").all():
            assert command.evaluate("e => e.scrollWidth <= e.clientWidth")
        for flag in page.locator(".command span", has_text=re.compile("^-")).all():
            assert flag.evaluate("e => e.getClientRects().length") == 1
        for table in page.locator(".scroll").all():
            table.evaluate("e => e.scrollLeft = e.scrollWidth")
            assert table.locator("td").first.bounding_box()["x"] >= 0
        links = page.locator("a").evaluate_all("all => all.map(a => a.getAttribute('href'))")
        assert links
        assert all((lab.out / link).exists() for link in links)
        for command in page.locator(".step .command").all():
            while not page.evaluate("document.activeElement.matches('.step button')"):
                page.keyboard.press("Tab")
            page.keyboard.press("Enter")
            assert page.evaluate("getSelection().toString()") == command.inner_text()
