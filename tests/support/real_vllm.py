"""The pinned vLLM on a CPU, with an untrained model of two layers whose tokens are bytes."""

import json

import numpy as np
from safetensors.numpy import save_file

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
FLAGS = [
    *("--dtype", "float32", "--enforce-eager", "--max-model-len", "4096"),
    *("--kv-cache-memory-bytes", "30000000"),
    *("--kernel-config", '{"enable_jit_warmup": false}'),
    *("--compilation-config", '{"custom_ops": ["none"]}'),
]
NGRAM = ["-sc.method", "ngram", "-sc.num_speculative_tokens", "3", "-sc.prompt_lookup_min", "2"]
_WIDTH, _LAYERS, _END = 64, 2, "<|end|>"
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


def write_model(folder):
    """It writes lower-case letters, and each depends mostly on the one before."""
    folder.mkdir()
    vocabulary = _write_tokenizer(folder)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": _WIDTH,
        "intermediate_size": _WIDTH,
        "num_hidden_layers": _LAYERS,
        "num_attention_heads": 1,
        "max_position_embeddings": 4096,
        "vocab_size": len(vocabulary),
        "eos_token_id": vocabulary[_END],
        "tie_word_embeddings": False,
    }
    (folder / "config.json").write_text(json.dumps(config))
    letters = [vocabulary[letter] for letter in "etaoinshrdlu"]
    save_file(_weights(len(vocabulary), letters), folder / "model.safetensors")
    return folder


def _write_tokenizer(folder):
    # A byte-level tokenizer names the printable bytes by themselves, and the rest from 256 on.
    codes = [*range(33, 127), *range(161, 173), *range(174, 324)]
    vocabulary = {chr(code): at for at, code in enumerate(codes)}
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    switches = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    tokenizer = {
        "version": "1.0",
        "added_tokens": [{"id": len(codes), "content": _END, "special": True, **switches}],
        "pre_tokenizer": as_bytes,
        "decoder": as_bytes,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": _END,
        "chat_template": _TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return vocabulary | {_END: len(codes)}


def _weights(tokens, letters):
    rng = np.random.default_rng(0)
    head = np.zeros((tokens, _WIDTH))
    head[letters] = rng.normal(0, 0.8, (len(letters), _WIDTH))
    weights = {
        "model.embed_tokens.weight": rng.normal(0, 1, (tokens, _WIDTH)),
        "model.norm.weight": np.ones(_WIDTH),
        "lm_head.weight": head,
    }
    matrices = [f"self_attn.{name}" for name in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    for layer in (f"model.layers.{number}" for number in range(_LAYERS)):
        for name in matrices:
            weights[f"{layer}.{name}_proj.weight"] = rng.normal(0, 0.1, (_WIDTH, _WIDTH))
        for name in ("input", "post_attention"):
            weights[f"{layer}.{name}_layernorm.weight"] = np.ones(_WIDTH)
    return {name: values.astype(np.float32) for name, values in weights.items()}
