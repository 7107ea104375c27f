"""What the recorder keeps of a request: the fields that are known to shape its reply.

A credential may stand under any name, so nothing else is written.
"""

from typing import Any
from urllib.parse import urlsplit

# A shape maps each known field to its own shape. A list has the shape of its items.
Shape = dict[str, Any]
_WHOLE = "whole"  # a schema or a call's arguments, all of which the model reads
_URL = "url"
_ANY_NUMBER = "*"  # in a shape: numbers and switches are kept under any name


def _plain(names: str) -> Shape:
    return {name: {} for name in names.split()}


_FUNCTION = _plain("type name description strict") | dict.fromkeys(
    ("parameters", "input_schema", "schema", "arguments"), _WHOLE
)
_TOOL = _FUNCTION | {"id": {}, "function": _FUNCTION}
_MEDIA = _plain("type media_type data format detail") | {"url": _URL}
# A message, an item of the Responses API, or a part of either.
_MESSAGE = _plain(
    "role type name id call_id tool_call_id tool_use_id status is_error text refusal thinking "
    "reasoning reasoning_content detail"
)
_MESSAGE |= dict.fromkeys(("content", "output", "summary"), _MESSAGE)
_MESSAGE |= dict.fromkeys(("source", "input_audio", "input_video"), _MEDIA)
_MESSAGE |= dict.fromkeys(("image_url", "audio_url", "video_url"), _URL)
_MESSAGE |= {"tool_calls": _TOOL, "function_call": _FUNCTION, "input": _WHOLE, "arguments": _WHOLE}
_FORMAT = _FUNCTION | {"json_schema": _FUNCTION}
_SAMPLING = _plain(
    "temperature top_k top_p min_p typical_p top_n_sigma xtc_probability xtc_threshold min_keep "
    "dynatemp_range dynatemp_exponent repeat_last_n repeat_penalty repetition_penalty seed "
    "frequency_penalty presence_penalty length_penalty dry_multiplier dry_base dry_allowed_length "
    "dry_penalty_last_n dry_sequence_breakers mirostat mirostat_tau mirostat_eta adaptive_target "
    "adaptive_decay samplers backend_sampling bad_words allowed_token_ids use_beam_search"
)
_LENGTH = _plain(
    "max_tokens max_completion_tokens max_output_tokens n_predict min_tokens n n_cmpl n_indent "
    "stop stop_sequences stop_token_ids ignore_eos include_stop_str_in_output t_max_predict_ms "
    "n_keep n_discard truncate_prompt_tokens"
)
_TEMPLATE = _plain(
    "add_generation_prompt continue_final_message generation_prompt chat_template echo suffix "
    "add_special_tokens skip_special_tokens parallel_tool_calls parse_tool_calls reasoning_effort "
    "reasoning_format reasoning_control reasoning_budget_tokens reasoning_budget_message "
    "thinking_budget_tokens thinking_token_budget include_reasoning instructions"
)
_SERVING = _plain(
    "model stream cache_prompt n_cache_reuse id_slot logprobs top_logprobs n_probs "
    "post_sampling_probs timings_per_token return_progress previous_response_id speculative.n_max "
    "speculative.n_min speculative.p_min conversation conversation_id domain category"
)
_GRAMMAR = _plain("grammar grammar_lazy preserved_tokens guided_regex guided_choice guided_grammar")
_REQUEST: Shape = {
    **_SAMPLING,
    **_LENGTH,
    **_TEMPLATE,
    **_SERVING,
    **_GRAMMAR,
    **dict.fromkeys(("messages", "input", "system"), _MESSAGE),
    **dict.fromkeys(("tools", "tool_choice"), _TOOL),
    **dict.fromkeys(("json_schema", "guided_json"), _WHOLE),
    "prompt": {},
    "documents": _plain("title text"),
    "response_format": _FORMAT,
    "text": {"format": _FORMAT, "verbosity": {}},
    "output_config": {"format": _FORMAT, "effort": {}},
    "structured_outputs": _plain("regex choice grammar json_object") | {"json": _WHOLE},
    "grammar_triggers": _plain("type value token"),
    "thinking": _plain("type budget_tokens"),
    "reasoning": _plain("effort summary"),
    "lora": _plain("id scale"),
    "logit_bias": _plain(_ANY_NUMBER),
    "stream_options": _plain("include_usage"),
    "chat_template_kwargs": _plain(
        f"{_ANY_NUMBER} reasoning_effort thinking_mode model_identity builtin_tools date_string "
        "custom_instructions"
    ),
}


def known_part(request: dict[str, Any]) -> tuple[dict[str, Any], set[str]]:
    """The request in its own order, and the names of the fields that were left out."""
    left_out: set[str] = set()

    def kept(value: Any, shape: Shape | str) -> Any:
        if shape == _WHOLE:
            return value
        if isinstance(value, list):
            return [kept(item, shape) for item in value]
        if not isinstance(value, dict):
            return _without_login(value) if shape == _URL and isinstance(value, str) else value
        known, fields = shape if isinstance(shape, dict) else _MEDIA, {}
        for name, inner in value.items():
            if name in known:
                fields[name] = kept(inner, known[name])
            elif _ANY_NUMBER in known and isinstance(inner, int | float):
                fields[name] = inner
            else:
                left_out.add(name)
        return fields

    return dict(kept(request, _REQUEST)), left_out


def _without_login(url: str) -> str:
    """A signed link has its credential in its query."""
    if not url[:8].lower().startswith(("http://", "https://")):
        return url
    parts = urlsplit(url)
    return parts._replace(netloc=parts.netloc.rpartition("@")[2], query="", fragment="").geturl()
