"""report.html: one file, with nothing to fetch."""

import base64
from functools import cache
from pathlib import Path

import jinja2

from pytest_specdec.report.answers.cells import repeat_command, round_cost
from pytest_specdec.report.page import Page
from pytest_specdec.report.tables.table import CODE
from pytest_specdec.shell import printable

TERMS = {
    "target": "The model whose replies you want.",
    "drafter": "What guesses the next tokens: a small model, a head, or a text lookup (n-gram).",
    "baseline": "What the rest is compared with: the same server without speculation, or the first of two commands.",
    "cell": "One model with one drafter and its settings.",
    "k": "The most tokens that are drafted at a time.",
    "p-min": "How sure a drafter must be to go on drafting.",
    "round": "One draft, and the pass in which the model checks it. A plain token is a pass without a draft.",
    "acceptance": "The share of drafted tokens that the model agrees with.",
    "break-even": "The acceptance at which speculation neither saves time nor costs it.",
    "decoding": "Writing the reply.",
    "prefill": "Reading the prompt, before the first token.",
    "tok/s": "Tokens written in a second.",
    "depth": "The length of the context.",
    "interval": "The range in brackets. It holds the true value 95 times in 100.",
    "near-tie": "A harmless difference, where rounding picks between two tokens that are about as likely.",
    "lossy": "Different by more than rounding explains.",
    "nats": "How much less likely a token is than the best one. One nat is 2.7 times.",
    "launch": "One fresh start of the servers.",
    "tolerance": "The loss that a gate lets pass.",
    "fault of state": "One that shows only after, or beside, other requests.",
    "domain": "The kind of work that a prompt stands for.",
    "predicted": "Marked †. Worked out from another run's tokens, and checked on a few real requests.",
    "α, τ": "The study's figures for acceptance: the mean over replies of the share accepted, and of the number.",
    "α_be": "Break-even. The cost model gets it from a round's time, and OLS from a line through the prompts, with slope β and fit R².",
    "speedup": "The ratio of mean tok/s. Wall speedup is the ratio of the whole time, prefill included.",
    "TTFT": "The time to the first token.",
}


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
    return _template().render(page=page, repeat=repeat_command, cost=round_cost, terms=TERMS)
