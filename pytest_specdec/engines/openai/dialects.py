"""What we know of the servers that have no engine of their own. Each is one row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from pytest_specdec.known import NO_WORD, Known, any_of, fits, program_name


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """Flags and keys are patterns, and have no dashes in front."""

    name: str
    program: str  # a word of its command
    speculation: str  # its flags, and the keys of its YAML file
    turns_it_on: str  # those of them without which the rest do nothing
    config: str = NO_WORD  # the flags that name that file
    writers: str = NO_WORD  # flags that would have it write to the user's files
    lossy: str = NO_WORD  # settings that change the output, unless they are 1
    # What makes it publish its counts.
    flags: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    fields: Mapping[str, Any] = field(default_factory=dict)  # of a request


DIALECTS = (
    Dialect(
        name="sglang",
        program=r"sglang(\.launch_server|\.cli\.main)?",
        speculation=r"speculative-.*",
        turns_it_on="speculative-algo(rithm)?",
        config="config",
        writers="log-requests-target|crash-dump-folder|export-metrics-to-file(-dir)?",
        lossy="speculative-accept-threshold-(single|acc)",
        flags=("--enable-cache-report",),
        fields={"return_spec_tokens_details": True},
    ),
    Dialect(
        name="TensorRT-LLM",
        program=r"trtllm-serve|tensorrt_llm\.commands\.serve",
        speculation="speculative-config",
        turns_it_on="speculative-config",
        config="config|extra-llm-api-options",
        settings={"per_request_spec_decode_stats": True},
    ),
    Dialect(
        name="mlx-lm",
        program=r"mlx_lm(\.server)?",
        speculation="draft-model|num-draft-tokens",
        turns_it_on="draft-model",
    ),
)

# Where a stream has a reply's drafts: the object's name, and its drafted and accepted tokens.
COUNTERS = (
    ("spec_tokens_details", "spec_num_proposed_drafts", "spec_num_correct_drafts"),  # SGLang
    ("speculative_decoding", "total_draft_tokens", "total_accepted_draft_tokens"),  # TensorRT-LLM
    ("timings", "draft_n", "draft_n_accepted"),  # llama.cpp's forks
)

KNOWN = Known(
    program="|".join(dialect.program for dialect in DIALECTS),
    subcommands="serve|server",
    switches=any_of(r"--(enable|disable)-[\w-]+ --(trust-remote-code|use-default-chat-template)"),
    settings=any_of(r"""
        --(model|model-path|served-model-name|tokenizer(-path)?|config|extra-llm-api-options)
        --(host|port|dtype|quantization|backend|device|attention-backend|kv-cache-dtype)
        --(tp|pp|dp|ep)(-size)? --(context-length|mem-fraction-static|chunked-prefill-size)
        --max-(running-requests|batch-size|num-tokens|seq-len|tokens) --(temp|top-[kp]|min-p)
        --speculative-(algo(rithm)?|draft-model(-path)?|num-[\w-]+|eagle-topk|accept-[\w-]+)
        --(draft-model|num-draft-tokens|adapter-path|prompt-cache-size|log-level)
    """),
    operand=r"[^=]+",  # the model
    model_flags="--model(-path)?|trtllm-serve",
    containers=".*(sglang|trtllm|mlx_lm).*",
    variables=r"(SGLANG|TRTLLM|TLLM|MLX)_\w+",
    credentials={"--api-key": "LLAMA_API_KEY", "--admin-api-key": "SGLANG_ADMIN_API_KEY"},
)


def dialect_of(command: Sequence[str]) -> Dialect | None:
    """By the program, which comes before the server's own flags."""
    before = takewhile(lambda word: not word.startswith("--model"), command)
    words = [program_name(word) for word in before]
    return next((own for own in DIALECTS if any(fits(own.program, word) for word in words)), None)
