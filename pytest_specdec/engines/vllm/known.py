"""The words of `vllm serve` that we know."""

from pytest_specdec.known import Known, any_of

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
    containers=".*vllm.*",
)
