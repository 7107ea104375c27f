"""The words of llama-server's command that we know, from its common/arg.cpp and its forks'."""

from pytest_specdec.known import Known, any_of

UPDATED = ("-lcd", "--lookup-cache-dynamic")  # their file is read as well as written
KNOWN = Known(
    program=r"llama|[\w.-]*llama[-_]server[\w-]*",  # forks and packages add to the name
    image=r"llama(\.cpp|-server)(:[\w.-]+)?",
    subcommands="serve",
    switches=any_of("""
        -(h|v|cl|e|sp|bs|nr|ag|no-ag|kvu|no-kvu|kvo|nkvo|cb|nocb|dio|ndio|cmoed?|fmoe|rtr)
        --(no-)?(jinja|mmap|mlock|direct-io|repack|warmup|perf|metrics|slots|props|(web)?ui)
        --(no-)?((kv|op|mmproj)-offload|kv-unified|swa-full|context-shift|cont-batching)
        --(no-)?(cache-(prompt|idle-slots)|(spec-draft-)?backend-sampling|prefill-assistant)
        --(cpu-moe(-draft)?|spec-(default|draft-cpu-moe)|ignore-eos|offline|verbose)
        --(help|version|list-devices|log-(disable|prefix|timestamps|verbose))
    """),
    settings=any_of(r"""
        -(m|md|mm|mu|mmu|dr|hf|hfr|hff|hfd|hfrd|a|lcs|lcd|lm|j|jf|l|s|n|r|rea|lv|to|sps)
        -(t|tb|td|tbd|C|Cr|Cb|Crb|Cd|Crd|Cbd|c|cd|b|ub|np|fa|dt|cms|cram|ctxcp|mla|amb)
        -(ngl|dev|ot|ncmoe|ctk|ctv)d? -(sm|ts|mg|fit|fitt|fitc)
        --(model|model-url|model-draft|mmproj|mmproj-url|docker-repo|alias|tags|load-mode)
        --hf-(repo|repo-draft|file) --models-(dir|preset|max) --lora(-scaled)?
        --control-vector(-scaled|-layer-range)? --lookup-cache-(static|dynamic)
        --(threads|cpu-mask|cpu-range|cpu-strict|prio|poll)(-batch)?(-draft)? --threads-http
        --(device|override-tensor|n-cpu-moe|(n-)?gpu-layers|cache-type-[kv]|ctx-size)(-draft)?
        --(numa|rpc|split-mode|tensor-split|main-gpu|fit|fit-target|fit-ctx|override-kv)
        --(u?batch-size|parallel|flash-attn|keep|(n-)?predict|defrag-thold|pooling)
        --(ctx|swa)-checkpoints --checkpoint-(min-step|every-n-tokens) --cache-(ram|reuse)
        --rope-(scaling|scale|freq-base|freq-scale) --yarn-(orig-ctx|(ext|attn)-factor|beta-\w+)
        --image-(min|max)-tokens --mtmd-batch-max-tokens --embd-normalize
        --spec-(type|ngram-[\w-]+|synth-\w+) --draft(-n|-max|-min|-n-min|-p-min|-p-split)?
        --spec-draft-(model|hf|n-max|n-min|p-min|p-split|device|ngl|type-[kv]|override-tensor)
        --spec-draft-(n-cpu-moe|ncmoe|(threads|cpu-mask|cpu-range|cpu-strict|prio|poll)(-batch)?)
        --(samplers|sampler-seq|sampling-seq|seed|temp|temperature|top-[kp]|min-p|top-n-?sigma)
        --(typical(-p)?|repeat-last-n|(repeat|presence|frequency)-penalty|logit-bias)
        --(xtc|dry|adaptive|dynatemp)-[a-z-]+ --mirostat(-lr|-ent)? --reverse-prompt
        --(grammar|json-schema|chat-template)(-file)? --chat-template-kwargs
        --reasoning(-format|-budget|-budget-message)?
        --(host|port|path|timeout|sse-ping-interval|sleep-idle-seconds)
        --(slot-save-path|slot-prompt-similarity|media-path|api-key-file|ssl-(key|cert)-file)
        --log-(file|colors|verbosity|prompts-dir) --verbosity
    """),
    own_settings=r"-(hf|hfr|hff|hfd|hfrd|otd?)|--(hf-.*|spec-draft-hf|.*override-tensor.*)",
    json_fields="(enable_|preserve_|clear_)?thinking|reasoning_effort",
    values=any_of(r"""
        .*\.(gguf|jinja) i?q\d_\w{1,2} b?f(16|32) (CUDA|Vulkan|ROCm|SYCL)\d
        ((draft|ngram)[-_](simple|mtp|eagle3|dflash|dspark|mod|cache|map[-_]k(4v)?),?)+
        (mtp|draft|ngram-[a-z-]+)(:([a-z_]+=[\d.]+,?)+)?
    """),
    variables=r"(LLAMA_ARG|GGML)_\w+|LLAMA_(CACHE|TRACE|SET_ROWS|\w+_DISABLE|\w+_DEBUG)",
    text_variables=any_of("""
        LLAMA_CACHE GGML_BACKEND_PATH
        LLAMA_ARG_(MODEL|MMPROJ)(_URL)? LLAMA_ARG_(HF_REPO|HFD_REPO|HF_FILE|DOCKER_REPO|ALIAS)
        LLAMA_ARG_(SPEC_TYPE|SPEC_DRAFT_MODEL|SPEC_DRAFT_HF_REPO|MODEL_DRAFT|MODELS_(DIR|PRESET))
        LLAMA_ARG_(DEVICE|SPLIT_MODE|OVERRIDE_TENSOR|NUMA|RPC|LOAD_MODE|ROPE_SCALING_TYPE)
        LLAMA_ARG_(CHAT_TEMPLATE(_FILE|_KWARGS)?|THINK|HOST|API_KEY_FILE|LOG_FILE)
    """),
    credentials={
        "--api-key": "LLAMA_API_KEY",
        "--api-prefix": "LLAMA_ARG_API_PREFIX",
        "-hft": "HF_TOKEN",
        "--hf-token": "HF_TOKEN",
        "--ui-config": "LLAMA_ARG_UI_CONFIG",
        "--webui-config": "LLAMA_ARG_WEBUI_CONFIG",
        "--mcp-servers-json": "LLAMA_ARG_MCP_SERVERS_JSON",
    },
    key_files="--api-key-file|LLAMA_ARG_API_KEY_FILE",
    model_flags="-m|--model|-hf|--hf-repo",
    writing_flags=(
        *("--log-file", "--log-prompts-dir", "--slot-save-path", *UPDATED),
        *("--logdir", "--sql-save-file"),  # of older builds and of ik_llama.cpp
    ),
    writing_variables=("LLAMA_ARG_LOG_FILE", "LLAMA_LOG_FILE"),
    of_a_child="LLAMA_SERVER_(ROUTER_PORT|CHILD_MODE)",
    proxies=r"llama-swap[\w-]*",
    models=any_of(r"""
        .*\.gguf -hfr? --hf-repo --models-(dir|preset)
        LLAMA_ARG_(MODEL|MODEL_URL|HF_REPO|DOCKER_REPO|MODELS_(DIR|PRESET))
    """),
    containers=r".*(llama[._-]?(cpp|server|swap)|\.gguf).*",
)
names_the_server = KNOWN.is_named
