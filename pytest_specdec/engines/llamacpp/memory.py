"""What a server will need, from its models' headers and its arguments."""

from collections.abc import Sequence

from pytest_specdec.engines.llamacpp.arguments import K_FLAGS, Arguments
from pytest_specdec.engines.llamacpp.models.header import Header
from pytest_specdec.engines.llamacpp.models.source import Model
from pytest_specdec.kinds import kind_named
from pytest_specdec.machine.device import Memory

_BACKEND_BYTES = 400e6  # its own context, and the buffers of a usual batch
_BITS = {"f32": 32, "q8_0": 8.5, "q5_1": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5, "iq4_nl": 4.5}
# One layer in so many attends to the whole context, where the header doesn't say which.
_WINDOW_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "gpt-oss": 2, "cohere2": 4, "olmo2": 4}
_BATCH = 512
_CACHED_CONTEXTS = 4  # that the prompt cache is taken to hold, within its limit


def memory_needed(models: Sequence[Model], given: Arguments, on_gpu: bool) -> Memory:
    """`given` is the whole command."""
    target = models[0].header
    device, host = _BACKEND_BYTES, 0.0
    for model, suffix in zip(models, ("", "d"), strict=False):
        layers = max(1, model.header.number("block_count"))
        cache = _cache_bytes(model.header, given, suffix)
        weights, offloaded = 1.05 * model.bytes, given.number(f"-ngl{suffix}")
        share = 1 if offloaded is None or offloaded < 0 else min(1, offloaded / layers)
        on_cpu = layers if given.has(f"-cmoe{suffix}") else given.number(f"-ncmoe{suffix}") or 0
        experts = model.expert_share * min(1, on_cpu / layers)
        there = share * (weights * (1 - experts) + cache) if on_gpu else weights + cache
        device, host = device + there, host + weights + cache - there
    has_inner_head = "draft-mtp" in given.spec_types and not models[1:]
    if has_inner_head:
        device += _head_cache_bytes(target, given)
    contexts = len(models) + has_inner_head
    batches = contexts * (given.number("-ub") or _BATCH) - _BATCH
    device += max(0, batches) * _bytes_per_batch_token(target, given)
    return Memory(device + _state_bytes(target, given), host + _prompt_cache_bytes(target, given))


def _context(header: Header, given: Arguments) -> int:
    return int(given.number("-c") or header.number("context_length"))


def _element_bytes(given: Arguments, suffix: str) -> float:
    """Of a key's element and a value's together."""
    return sum(_BITS.get(given.value(f"-ct{part}{suffix}") or "", 16) for part in "kv") / 8


def _cache_bytes(header: Header, given: Arguments, suffix: str) -> float:
    elements = _cache_elements(header, _context(header, given), given.has("--swa-full"))
    return elements * _element_bytes(given, suffix)


def _head_cache_bytes(header: Header, given: Arguments) -> float:
    """An MTP head inside the target attends to the whole context, in a cache of its own."""
    heads = header.number("attention.head_count_kv") or header.number("attention.head_count")
    elements = header.number("nextn_predict_layers") * heads * _key_width(header)
    return elements * _context(header, given) * _element_bytes(given, "d")


def _bytes_per_batch_token(header: Header, given: Arguments) -> float:
    """Its row of logits, and its row of the attention mask."""
    return 4 * (len(header.tokens) + _context(header, given))


def _state_bytes(header: Header, given: Arguments) -> float:
    """A hybrid model's recurrent state, with a copy to go back to for each drafted token."""
    state = 4 * header.number("ssm.inner_size") * header.number("ssm.state_size")
    drafts = any(not kind_named(name).is_ngram for name in given.spec_types)
    k = given.number(*K_FLAGS) or float(given.help.default(*K_FLAGS) or 0)
    copies = 1 + (k if drafts else 0)
    return state * header.number("block_count") * copies * max(1, given.number("-np") or 1)


def _prompt_cache_bytes(header: Header, given: Arguments) -> float:
    limit = given.number("--cache-ram")
    if limit is None:
        limit = float(given.help.default("--cache-ram") or 0)
    wanted = _CACHED_CONTEXTS * _cache_bytes(header, given, "")
    return wanted if limit < 0 else min(wanted, limit * 2**20)


def _key_width(header: Header) -> int:
    heads = header.number("attention.head_count") or 1
    return header.number("attention.key_length") or header.number("embedding_length") // heads


def _cache_elements(header: Header, ctx: int, full_windows: bool) -> int:
    """The number of elements in the KV cache's keys. Its values have as many."""
    layers, heads = header.number("block_count"), header.number("attention.head_count") or 1
    width = _key_width(header)
    window, total = header.number("attention.sliding_window"), 0
    pattern = header.setting("attention.sliding_window_pattern")
    period = pattern or _WINDOW_PERIODS.get(header.architecture, 1)
    attends_every = header.number("full_attention_interval") or 1  # the rest are recurrent
    kv_heads = header.setting("attention.head_count_kv") or heads
    for layer in range(attends_every - 1, layers, attends_every):
        own = kv_heads[layer % len(kv_heads)] if isinstance(kv_heads, list) else kv_heads
        slides = period[layer % len(period)] if isinstance(period, list) else (layer + 1) % period
        if window and slides and not full_windows:
            narrow = header.number("attention.key_length_swa") or width
            total += min(ctx, window + _BATCH) * own * narrow
        else:
            total += ctx * own * width
    return total
