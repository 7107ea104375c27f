"""The arguments of `vllm serve`: which we know, and how its own parser reads them."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any, Self

from pytest_specdec.errors import SuiteError
from pytest_specdec.known import Known, any_of, spelled

CONFIG, STEP_METRICS = "--speculative-config", "--per-request-spec-decode-metrics"
K = "num_speculative_tokens"
_SHORTHANDS = {"--spec-method": "method", "--spec-model": "model", "--spec-tokens": K}
_SPECULATIVE = (CONFIG, *_SHORTHANDS, STEP_METRICS)
_ONE_VALUE = (*_SPECULATIVE, "--host", "--port", "--config", "--model")
_FLAG = re.compile(
    r"(?P<name>--?[A-Za-z][\w-]*)(?:\.(?P<key>[^=]+))?(?:=(?P<value>.*))?", re.DOTALL
)
_IMAGE = re.compile(r"([\w.:-]+/)*vllm/vllm-openai[\w-]*([:@].*)?")
_MODULE = re.compile(r"vllm\.entrypoints\.[\w.]*api_server[\w.]*")
KNOWN = Known(
    program=r"vllm|vllm\.entrypoints\.[\w.]+",
    image=r"vllm-openai[\w.:@-]*",
    subcommands="serve",
    switches=any_of(r"""
        -O\d --(enable|disable|no)-[\w-]+ --(enforce-eager|trust-remote-code|async-scheduling)
    """),
    settings=any_of("""
        -(sc|cc|tp|pp|dp|q) --(compilation|generation|override-generation)-config
        --speculative-c(o|on|onf|onfi|onfig)? --spec-(method|model|tokens)
        --per-request-spec-decode-metrics
        --(model|served-model-name|revision|tokenizer|tokenizer-mode|config|config-format)
        --(dtype|quantization|load-format|download-dir|seed|host|port|uvicorn-log-level)
        --max-(model-len|num-seqs|num-batched-tokens|logprobs|loras|lora-rank)
        --(tensor|pipeline|data)-parallel-size --(distributed-executor|attention)-backend
        --(gpu-memory-utilization|cpu-offload-gb|swap-space|block-size|limit-mm-per-prompt)
        --kv-cache-(dtype|memory-bytes) --(tool-call|reasoning)-parser --stream-interval
        --chat-template(-content-format)? --default-chat-template-kwargs --logprobs-mode
    """),
    operand=r"[^=]+",  # the model
    json_fields=any_of(r"""
        method model revision quantization num_speculative_tokens(_per_batch_size)? max_model_len
        prompt_lookup_(min|max) draft_tensor_parallel_size speculative_token_tree enforce_eager
        disable_(by_batch_size|padded_drafter_batch) parallel_drafting suffix_decoding_\w+
        (rejection|draft)_sample_method synthetic_acceptance_(rates?|length)
        mode level cudagraph_(mode|capture_sizes) max_cudagraph_capture_size custom_ops
        temperature top_[kp] min_p (repetition|presence|frequency)_penalty max_new_tokens
        (attention_|moe_)?backend image video audio
    """),
    variables=r"VLLM_\w+",
    text_variables=any_of("VLLM_(ATTENTION_BACKEND|TARGET_DEVICE|LOGGING_LEVEL|CACHE_ROOT)"),
    credentials={"--api-key": "VLLM_API_KEY", "--hf-token": "HF_TOKEN"},
    # A logging configuration names the files that its handlers write.
    writing_flags=("--log-config-file", "--profiler-config"),
    writing_variables=(
        "VLLM_LOGGING_CONFIG_PATH",
        "VLLM_TORCH_PROFILER_DIR",
        "VLLM_DEBUG_DUMP_PATH",
    ),
    model_flags="serve|--model",
    containers=".*vllm.*",
)


def program_length(command: Sequence[str]) -> int:
    """How many words come before vLLM's own arguments. 0 for another program."""
    for at, word in enumerate(command):
        is_cli = PurePath(word).stem == "vllm" or word == "vllm.entrypoints.cli.main"
        if is_cli and list(command[at + 1 : at + 2]) == ["serve"]:
            return at + 2
    # An image's own program is `vllm serve`.
    starts = (at for at, w in enumerate(command) if _IMAGE.fullmatch(w) or _MODULE.fullmatch(w))
    return max(starts, default=-1) + 1


@dataclass(frozen=True)
class Item:
    """A flag with its values. A positional word has no name."""

    words: tuple[str, ...]
    name: str = ""
    key: str | None = None  # as in -sc.method
    value: str | None = None

    @classmethod
    def of(cls, word: str) -> "Item":
        if not (match := _FLAG.fullmatch(word)):
            return cls((word,), value=word)
        return cls((word,), _full_name(match["name"]), match["key"], match["value"])

    @property
    def takes_more(self) -> bool:
        is_single = self.name in _ONE_VALUE or "=" in self.words[0] or self.key
        return bool(self.name) and not (is_single and self.value is not None)


def _full_name(flag: str) -> str:
    """Underscores count as dashes, and a flag may be cut short while it stays unique."""
    name = CONFIG if flag == "-sc" else spelled(flag)
    longer = [own for own in _SPECULATIVE if own.startswith(name)]
    return longer[0] if len(longer) == 1 and len(name) > len("--spec-") else name


@dataclass(frozen=True)
class Arguments:
    items: tuple[Item, ...]

    @classmethod
    def of(cls, words: Sequence[str]) -> Self:
        items: list[Item] = []
        for item in map(Item.of, words):
            if item.name or not (items and items[-1].takes_more):
                items.append(item)
            else:
                flag = items.pop()
                first = item.value if flag.value is None else flag.value
                items.append(Item(flag.words + item.words, flag.name, flag.key, first))
        return cls(tuple(items))

    def __add__(self, words: Sequence[str]) -> "Arguments":
        return Arguments(self.items + Arguments.of(words).items)

    @property
    def words(self) -> list[str]:
        return [word for item in self.items for word in item.words]

    def has(self, *names: str) -> bool:
        return any(item.name in names for item in self.items)

    def value(self, name: str) -> str | None:
        return next((item.value for item in reversed(self.items) if item.name == name), None)

    def without(self, *flags: str) -> "Arguments":
        names = {_full_name(flag) for flag in flags}
        return Arguments(tuple(item for item in self.items if item.name not in names))

    @property
    def model(self) -> str | None:
        return self.value("") or self.value("--model")

    def with_model(self, model: str) -> "Arguments":
        words = [model] if self.has("") else ["--model", model]
        return Arguments.of(words) + self.without("", "--model").words

    def plain(self) -> "Arguments":
        """Without speculation."""
        return self.without(*_SPECULATIVE)

    @property
    def speculation(self) -> dict[str, Any]:
        """Empty for none. Dotted keys take the place of a whole JSON value, as in vLLM."""
        dotted = {i.key: _parsed(i.value) for i in self.items if i.name == CONFIG and i.key}
        config = _nested(dotted) if dotted else _object(self.value(CONFIG))
        short = {key: self.value(flag) for flag, key in _SHORTHANDS.items() if self.has(flag)}
        if K in short:
            short[K] = _parsed(short[K])
        return {key.replace("-", "_"): value for key, value in config.items()} | short

    def speculating(self, config: dict[str, Any]) -> "Arguments":
        return self.plain() + ([CONFIG, json.dumps(config)] if config else [])


def _parsed(value: str | None) -> Any:
    try:
        return json.loads(value or "")
    except ValueError:
        return value


def _nested(dotted: dict[str, Any]) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for path, value in dotted.items():
        outer, _, inner = path.partition(".")
        earlier = config.get(outer) if isinstance(config.get(outer), dict) else {}
        config[outer] = {**(earlier or {}), **_nested({inner: value})} if inner else value
    return config


def _object(value: str | None) -> dict[str, Any]:
    config = {} if value in (None, "", "None") else _parsed(value)
    if not isinstance(config, dict):
        raise SuiteError(
            f"The value of {CONFIG} isn't a JSON object. Put single quotes around it, as in "
            f"'{json.dumps({'method': 'ngram', K: 3})}'."
        )
    return config
