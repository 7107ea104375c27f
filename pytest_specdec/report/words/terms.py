"""What each word of a report means."""

import re

TERMS = {
    "target": "The model whose replies you want.",
    "drafter": "What guesses the next tokens: a small model, a head, or a text lookup (n-gram).",
    "baseline": "What the rest is compared with: the same server without speculation, or the first of two commands.",
    "cell": "One model with one drafter and its settings.",
    "solo": "The model with no speculation.",
    "own": "Your command, as you typed it.",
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
    "probe": "A few requests of the seeded sequence, which might bring such a fault out.",
    "domain": "The kind of work that a prompt stands for.",
    "predicted": "Marked †. Worked out from another run's tokens, and checked on a few real requests.",
    "α, τ": "The study's figures for acceptance: the mean over replies of the share accepted, and of the number.",
    "α_be": "Break-even. The cost model gets it from a round's time, and OLS from a line through the prompts, with slope β and fit R².",
    "speedup": "The ratio of mean tok/s. Wall speedup is the ratio of the whole time, prefill included.",
    "TTFT": "The time to the first token.",
}
# How a term shows in a text, where that is not as the word itself.
_FORMS = {
    "solo": r"-solo\b",
    "own": r"-own\b",
    "k": r"\bk\d*\b",
    "round": r"\bround\b|\brounds got\b",
    "break-even": r"\bbreaks?[ -]even",
    "interval": r"\[[-+]?\d|\binterval",
    "launch": r"\blaunch",
    "predicted": "†|by prediction",
}


class Explainer:
    """Gives each term's meaning once, for the first text of a page that has it."""

    def __init__(self) -> None:
        self._waiting = dict(TERMS)

    def new_in(self, *texts: str) -> dict[str, str]:
        text = " ".join(texts)
        found = [term for term in self._waiting if re.search(_form(term), text, re.IGNORECASE)]
        return {term: self._waiting.pop(term) for term in found}


def _form(term: str) -> str:
    return _FORMS.get(term, rf"\b{re.escape(term)}s?\b")
