"""Convert SmolLM2 and GPT-2 from safetensors to an F16 GGUF, without torch."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401  (teaches numpy bfloat16)
import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from pytest_specdec.cache import progress_bar
from pytest_specdec.errors import ModelError

SETTINGS_FILES = ("config.json", "tokenizer.json", "tokenizer_config.json")
Settings = dict[str, Any]  # those files, parsed, by name
_GPT2_TRANSPOSED = ("c_attn.weight", "c_proj.weight", "c_fc.weight")
_GPT2_MASKS = (".attn.bias", ".attn.masked_bias")


def architecture(settings: Settings, name: str) -> str:
    """`llama` or `gpt2`. Anything else would convert into a model that talks nonsense."""
    config, tokenizer = settings["config.json"], settings["tokenizer.json"]
    splitter = tokenizer.get("pre_tokenizer") or {}
    steps = [step["type"] for step in splitter.get("pretokenizers", [splitter]) if step]
    kind = config.get("model_type")
    if kind == "llama" and steps == ["Digits", "ByteLevel"] and not config.get("rope_scaling"):
        return "llama"
    if kind == "gpt2" and steps == ["ByteLevel"]:
        return "gpt2"
    raise ModelError(
        f"{name} is a {kind!r} model, and only SmolLM2 and GPT-2 are converted here. Convert it "
        "with llama.cpp's convert_hf_to_gguf.py, or name a GGUF: hf:owner/repo/file.gguf."
    )


def convert(settings: Settings, weights: list[Path], name: str, output: Path) -> None:
    arch = architecture(settings, name)
    config = settings["config.json"]
    writer = gguf.GGUFWriter(output, arch, use_temp_file=False)
    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
    layers = _describe_llama(writer, config) if arch == "llama" else _describe_gpt2(writer, config)
    _add_tokenizer(writer, settings, "smollm" if arch == "llama" else "gpt-2")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch.upper()], layers)
    with progress_bar() as bar:
        task = bar.add_task(
            "Converting " + name.rpartition("/")[2], total=sum(f.stat().st_size for f in weights)
        )
        for source, tensor in _tensors(weights):
            bar.advance(task, tensor.nbytes)
            if source.endswith(_GPT2_MASKS):
                continue
            target = names.get_name(source, try_suffixes=(".weight", ".bias"))
            if target is None:
                raise ModelError(f"{name} has an unknown tensor, {source}. Use a GGUF of it.")
            writer.add_tensor(target, _as_ggml_expects(source, target, tensor, config))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()


def _tensors(weights: list[Path]) -> Iterator[tuple[str, NDArray[Any]]]:
    for path in weights:
        with safe_open(path, "np") as file:
            for name in file.keys():  # noqa: SIM118  (not a dict)
                yield name, file.get_tensor(name)


def _as_ggml_expects(
    source: str, target: str, tensor: NDArray[Any], config: dict[str, Any]
) -> NDArray[Any]:
    if source.endswith(_GPT2_TRANSPOSED):
        tensor = tensor.T
    elif source.endswith(("q_proj.weight", "k_proj.weight")):
        # ggml rotates neighbouring rows; transformers rotates the two halves of a head.
        half_head = config["hidden_size"] // config["num_attention_heads"] // 2
        halves = tensor.reshape(-1, 2, half_head, tensor.shape[1])
        tensor = halves.swapaxes(1, 2).reshape(tensor.shape)
    exact = tensor.ndim == 1 or target.startswith("position_embd")
    return np.ascontiguousarray(tensor, dtype=np.float32 if exact else np.float16)


def _describe_llama(writer: gguf.GGUFWriter, config: dict[str, Any]) -> int:
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    return int(config["num_hidden_layers"])


def _describe_gpt2(writer: gguf.GGUFWriter, config: dict[str, Any]) -> int:
    writer.add_block_count(config["n_layer"])
    writer.add_context_length(config["n_positions"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(config.get("n_inner") or 4 * config["n_embd"])
    writer.add_head_count(config["n_head"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    return int(config["n_layer"])


def _add_tokenizer(writer: gguf.GGUFWriter, settings: Settings, pre_tokenizer: str) -> None:
    config, tokenizer = settings["config.json"], settings["tokenizer.json"]
    texts = {index: text for text, index in tokenizer["model"]["vocab"].items()}
    kinds = dict.fromkeys(texts, gguf.TokenType.NORMAL)
    for added in tokenizer["added_tokens"]:
        texts[added["id"]] = added["content"]
        special = added["special"]
        kinds[added["id"]] = gguf.TokenType.CONTROL if special else gguf.TokenType.USER_DEFINED
    ids = range(config["vocab_size"])
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_token_list([texts.get(index, f"[PAD{index}]") for index in ids])
    writer.add_token_types([kinds.get(index, gguf.TokenType.UNUSED) for index in ids])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    if template := settings["tokenizer_config.json"].get("chat_template"):
        writer.add_chat_template(template)
