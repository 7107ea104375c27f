"""What two GGUF headers say about whether one can draft for the other."""

from pytest_specdec.models.header import Header

# llama.cpp's rule, from common/speculative.cpp.
_MAX_SIZE_DIFFERENCE = 128
_FIRST_COMPARED_ID = 5


def vocabulary_mismatch(target: Header, draft: Header) -> str | None:
    def setting(header: Header, key: str) -> object:
        return header.fields.get(f"tokenizer.ggml.{key}")

    if setting(target, "model") != setting(draft, "model"):
        return f"tokenizer types {setting(target, 'model')} and {setting(draft, 'model')}"
    ours, theirs = target.tokens, draft.tokens
    if abs(len(ours) - len(theirs)) > _MAX_SIZE_DIFFERENCE:
        return f"{len(ours)} tokens against {len(theirs)}"
    for token in ("bos", "eos"):
        adds = [setting(header, f"add_{token}_token") for header in (target, draft)]
        ids = [setting(header, f"{token}_token_id") for header in (target, draft)]
        if (None not in adds and adds[0] != adds[1]) or (all(adds) and ids[0] != ids[1]):
            return f"different {token.upper()} tokens"
    for index in range(_FIRST_COMPARED_ID, min(len(ours), len(theirs))):
        if ours[index] != theirs[index]:
            return f"token {index} has different text"
    return None


def has_mtp_head(header: Header) -> bool:
    return header.number("nextn_predict_layers") > 0 or header.architecture.endswith("assistant")


def kind_of_file(draft: Header) -> str:
    """The drafter kind that a file was made for."""
    if "eagle3" in draft.architecture:
        return "eagle3"
    # DSpark is the DFlash architecture with a Markov head.
    if "dspark" in draft.architecture or "markov_w1.weight" in draft.tensors:
        return "dspark"
    if "dflash" in draft.architecture:
        return "dflash"
    return "mtp" if has_mtp_head(draft) else "draft-model"
