"""report.html: one file, with no scripts and nothing to fetch."""

import base64
from functools import cache
from pathlib import Path

import jinja2

from pytest_specdec.report.pages.page import Page
from pytest_specdec.report.tables.formats import CODE
from pytest_specdec.report.words.sentences import repeat_commands, round_cost
from pytest_specdec.report.words.terms import TERMS, Explainer
from pytest_specdec.shell import printable


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    environment.filters["visible"] = lambda text: printable(text).replace("\n", "↵")
    environment.filters["printable"] = lambda text: printable(text.replace("\t", "    "))
    environment.filters["text_and_code"] = CODE.split
    return environment.get_template("report.html.j2")


def as_html(page: Page) -> str:
    return _template().render(
        page=page, repeat=repeat_commands, cost=round_cost, terms=TERMS, explainer=Explainer()
    )
