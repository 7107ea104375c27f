"""llama-server's samplers, as far as a verdict on the output needs them."""

from typing import Any

from pytest_specdec.records import Sampling

_NO_PENALTY = {"repeat_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_NO_PENALTY |= {"dry_multiplier": 0}
_REACH = ("repeat_last_n", "dry_base", "dry_allowed_length", "dry_penalty_last_n")
GREEDY = {"temperature": 0, "xtc_probability": 0, "typical_p": 1, "mirostat": 0} | _NO_PENALTY
# The distribution after the penalties, and before anything else.
UNCUT = {"temperature": 1, "samplers": ["penalties", "dry"], "post_sampling_probs": True}


def sampling_of(settings: dict[str, Any]) -> Sampling | None:
    """From a reply's `generation_settings`. A cut that can't be followed counts as off."""
    order = list(settings.get("samplers") or ["top_k", "top_p", "min_p", "temperature"])
    penalties = {
        key: settings[key] for key, off in _NO_PENALTY.items() if settings.get(key, off) != off
    }
    penalties |= {key: settings[key] for key in _REACH if penalties and key in settings}
    if settings.get("logit_bias") and not settings.get("ignore_eos"):
        penalties["logit_bias"] = [
            [b["token"], b["bias"] or False] if isinstance(b, dict) else b
            for b in settings["logit_bias"]
        ]
    cuts = {
        key: settings[key]
        for key in ("top_k", "top_p", "min_p")
        if key in order and key in settings
    }
    if (
        settings.get("typical_p", 1) < 1
        or settings.get("dynatemp_range")
        or settings.get("min_keep", 0) > 1
    ):
        cuts = {key: value for key, value in cuts.items() if key == "top_k"}
    if settings.get("mirostat") or ("xtc" in order[:1] and settings.get("xtc_probability")):
        cuts = {}
    last_cut = max((order.index(key) for key in cuts), default=0)
    found = Sampling(
        temperature=round(max(0.0, settings.get("temperature", 0)), 6),
        heated_first="temperature" in order[:last_cut],
        constrained=bool(settings.get("grammar")),
        penalties=penalties,
        **cuts,
    )
    return found if found.temperature or found.constrained or penalties else None
