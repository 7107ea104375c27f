"""Small untrained GGUFs, so that every drafter kind can run on a real llama-server.

eagle3.gguf, dflash.gguf and dspark.gguf are heads for SmolLM2-135M, and are nearly always wrong.
hybrid-mtp.gguf is a target of its own: three recurrent layers, an attention layer and an MTP block.
It writes nonsense, and its MTP block agrees with it on part of the tokens. tiny.gguf and
tiny-draft.gguf are a plain pair of that sort. Those three have a small vocabulary, for speed.

They show what the server does with flags, counters and rollbacks, and nothing about speed.
"""

from pathlib import Path

import gguf
import numpy as np

from pytest_specdec.cache import cache_dir, cached, file_sha256
from pytest_specdec.engines.llamacpp.locate import find_build, find_quantizer
from pytest_specdec.engines.llamacpp.models.source import ModelSource
from pytest_specdec.suite.cells import ModelRef

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RNG = np.random.default_rng(0)
HEADS, KV_HEADS, HEAD_SIZE, FFN = 2, 1, 64, 256
BLOCK_SIZE = 7
SMALL_VOCABULARY = 4096

Tensors = dict[str, np.ndarray]


def matrix(rows: int, columns: int, gain: float = 1.0) -> np.ndarray:
    return (RNG.standard_normal((rows, columns)) * gain / columns**0.5).astype(np.float32)


def ones(size: int) -> np.ndarray:
    return np.ones(size, np.float32)


def attention(width: int, inputs: int, gated: bool = False, gain: float = 1.0) -> Tensors:
    return {
        "attn_q.weight": matrix(HEADS * HEAD_SIZE * (2 if gated else 1), inputs),
        "attn_k.weight": matrix(KV_HEADS * HEAD_SIZE, inputs),
        "attn_v.weight": matrix(KV_HEADS * HEAD_SIZE, inputs),
        "attn_output.weight": matrix(width, HEADS * HEAD_SIZE, gain),
    }


def head_norms() -> Tensors:
    return {"attn_q_norm.weight": ones(HEAD_SIZE), "attn_k_norm.weight": ones(HEAD_SIZE)}


def block(
    index: int, width: int, mixer: Tensors, second_norm: str = "ffn_norm", gain: float = 1.0
) -> Tensors:
    tensors = mixer | {
        "attn_norm.weight": ones(width),
        f"{second_norm}.weight": ones(width),
        "ffn_gate.weight": matrix(FFN, width),
        "ffn_up.weight": matrix(FFN, width),
        "ffn_down.weight": matrix(width, FFN, gain),
    }
    return {f"blk.{index}.{name}": tensor for name, tensor in tensors.items()}


def tokenizer(source: gguf.GGUFReader, size: int | None = None) -> dict:
    """Cut to its first `size` tokens, which are the commonest."""
    found = {k: v.contents() for k, v in source.fields.items() if k.startswith("tokenizer.")}
    for name in ("tokenizer.ggml.tokens", "tokenizer.ggml.token_type"):
        found[name] = found[name][:size]
    kept, merges = set(found["tokenizer.ggml.tokens"]), found["tokenizer.ggml.merges"]
    return found | {"tokenizer.ggml.merges": [m for m in merges if m.replace(" ", "") in kept]}


def start(
    path: Path,
    architecture: str,
    source: gguf.GGUFReader,
    width: int,
    blocks: int,
    vocabulary: int | None = None,
) -> gguf.GGUFWriter:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_context_length(32768)
    writer.add_embedding_length(width)
    writer.add_block_count(blocks)
    writer.add_feed_forward_length(FFN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_key_length(HEAD_SIZE)
    writer.add_value_length(HEAD_SIZE)
    writer.add_layer_norm_rms_eps(1e-5)
    for name, value in tokenizer(source, vocabulary).items():
        writer.add_key_value(name, value, *source.fields[name].types[:2])
    return writer


def save(writer: gguf.GGUFWriter, tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_heads(source: gguf.GGUFReader, out: Path) -> None:
    width = source.fields["llama.embedding_length"].contents()
    depth = source.fields["llama.block_count"].contents()
    vocabulary = len(source.fields["tokenizer.ggml.tokens"].data)
    tapped = [2, depth // 2, depth - 3]
    common = {"fc.weight": matrix(width, 3 * width), "output_norm.weight": ones(width)}

    writer = start(out / "eagle3.gguf", "eagle3", source, width, 1)
    writer.add_array("eagle3.target_layers", tapped)
    writer.add_uint32("eagle3.target_hidden_size", width)
    save(
        writer,
        common | block(0, width, attention(width, 2 * width) | {"attn_norm_2.weight": ones(width)}),
    )

    markov = {
        "markov_w1.weight": matrix(vocabulary, 32),
        "markov_w2.weight": matrix(vocabulary, 32),
        "conf_proj.weight": matrix(1, width + 32),
    }
    for name, extra in [("dflash", {}), ("dspark", markov)]:
        writer = start(out / f"{name}.gguf", "dflash", source, width, 1)
        writer.add_array("dflash.target_layers", tapped)
        writer.add_uint32("dflash.block_size", BLOCK_SIZE)
        writer.add_mask_token_id(3)
        layer = block(0, width, attention(width, width) | head_norms())
        save(writer, common | layer | extra | {"enc.output_norm.weight": ones(width)})


def words_only(source: gguf.GGUFReader, width: int) -> Tensors:
    """The two ends of a model that writes only whole words."""
    tokens = tokenizer(source, SMALL_VOCABULARY)["tokenizer.ggml.tokens"]
    is_word = np.array(
        [token[0] == "Ġ" and token[1:].isascii() and token[1:].isalpha() for token in tokens]
    )
    return {
        "token_embd.weight": matrix(len(tokens), width, width**0.5),
        "output.weight": matrix(len(tokens), width, 4) * is_word[:, None],
        "output_norm.weight": ones(width),
    }


def write_pair(source: gguf.GGUFReader, out: Path) -> None:
    """They share their ends, and differ in the one layer between."""
    width, gain = 128, 0.15
    ends = words_only(source, width)
    for name in ("tiny", "tiny-draft"):
        layer = block(0, width, attention(width, width, gain=gain), gain=gain)
        save(start(out / f"{name}.gguf", "llama", source, width, 1, SMALL_VOCABULARY), ends | layer)


def write_hybrid(source: gguf.GGUFReader, out: Path) -> None:
    """The next token depends mostly on the last one, which the MTP block sees."""
    width, state, gain = 128, 64, 0.08
    tensors = words_only(source, width)
    for index in range(3):
        recurrent = {
            "attn_qkv.weight": matrix(4 * state, width),
            "attn_gate.weight": matrix(2 * state, width),
            "ssm_conv1d.weight": matrix(4 * state, 4),
            "ssm_dt.bias": ones(2),
            "ssm_a": ones(2) * -0.1,
            "ssm_alpha.weight": matrix(2, width),
            "ssm_beta.weight": matrix(2, width),
            "ssm_norm.weight": ones(state),
            "ssm_out.weight": matrix(width, 2 * state, gain),
        }
        tensors |= block(index, width, recurrent, "post_attention_norm", gain)
    mtp = {
        "nextn.eh_proj.weight": np.eye(width, 2 * width, dtype=np.float32),
        "nextn.enorm.weight": ones(width),
        "nextn.hnorm.weight": ones(width),
    }
    for index, extra in [(3, {}), (4, mtp)]:
        mixer = attention(width, width, gated=True, gain=gain) | head_norms() | extra
        tensors |= block(index, width, mixer, "post_attention_norm", gain)

    writer = start(out / "hybrid-mtp.gguf", "qwen35", source, width, 5, SMALL_VOCABULARY)
    writer.add_rope_dimension_count(16)
    writer.add_rope_dimension_sections([3, 3, 2, 0])
    writer.add_nextn_predict_layers(1)
    writer.add_ssm_conv_kernel(4)
    writer.add_ssm_inner_size(2 * state)
    writer.add_ssm_state_size(state)
    writer.add_ssm_time_step_rank(2)
    writer.add_ssm_group_count(1)
    save(writer, tensors)


def tiny_models() -> Path:
    """The folder that holds them, with the SmolLM2-135M that the heads are for as smol.gguf."""
    source = ModelSource(ModelRef(f"hf:{SMOL}", "Q8_0"), Path(), None)
    smol = source.fetch(lambda: find_quantizer(find_build("conda:9222", Path()))).paths[0]

    def write(folder: Path) -> None:
        folder.mkdir()
        (folder / "smol.gguf").symlink_to(smol)
        reader = gguf.GGUFReader(smol)
        write_heads(reader, folder)
        write_hybrid(reader, folder)
        write_pair(reader, folder)

    return cached(cache_dir() / "models" / f"tiny-{file_sha256(Path(__file__))[:8]}", write)
