"""A GGUF's header, and whether one model can draft for another.

`gguf.GGUFReader` takes seconds on a vocabulary, and this takes 50 ms.
"""

import math
import mmap
import re
import struct
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from gguf.constants import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from pytest_specdec.errors import ModelError

_SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?"}
_SCALAR_CODES |= {10: "Q", 11: "q", 12: "d"}
_SPLIT_NAME = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.IGNORECASE)
# llama.cpp's rule, from common/speculative.cpp.
_MAX_SIZE_DIFFERENCE = 128
_FIRST_COMPARED_ID = 5


@dataclass(frozen=True)
class Header:
    fields: dict[str, Any]
    tensors: dict[str, int]  # name -> number of weights

    @property
    def architecture(self) -> str:
        return str(self.fields.get("general.architecture", ""))

    @property
    def title(self) -> str:
        """Its name and its quant, as far as it tells them."""
        from gguf import LlamaFileType

        quants = {own.value: own.name.partition("_")[2] for own in LlamaFileType}
        name, file_type = self.fields.get("general.name"), self.fields.get("general.file_type")
        quant = quants.get(file_type) if isinstance(file_type, int) else None
        return " ".join(str(part) for part in (name, quant) if part)

    @property
    def tokens(self) -> list[bytes]:
        return list(self.fields.get("tokenizer.ggml.tokens", []))

    @property
    def has_chat_template(self) -> bool:
        return "tokenizer.chat_template" in self.fields

    def setting(self, key: str) -> Any:
        """An architecture's own: a number, or a list with one for each layer."""
        return self.fields.get(f"{self.architecture}.{key}", 0)

    def number(self, key: str) -> int:
        """0 if unset; the largest, if it varies by layer."""
        value = self.setting(key)
        return int(max(value, default=0) if isinstance(value, list) else value)


def part_names(name: str) -> list[str]:
    """Every file of the split GGUF that `name` belongs to, first part first."""
    match = _SPLIT_NAME.fullmatch(name)
    if not match:
        return [name]
    stem, count = match.groups()
    return [f"{stem}-{part:05d}-of-{count}.gguf" for part in range(1, int(count) + 1)]


def read_header(path: Path) -> Header:
    """Raises ModelError unless the file is a GGUF with all of its tensor data."""
    with suppress(OSError):
        facts = path.stat()
        return _remembered(path.absolute(), facts.st_size, facts.st_mtime_ns)
    return _parsed(path)


@lru_cache(maxsize=64)
def _remembered(path: Path, size: int, modified: int) -> Header:
    """A file of many models names the same few GGUFs, and a vocabulary is slow to read."""
    return _parsed(path)


def _parsed(path: Path) -> Header:
    try:
        with path.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelError(
                    f"{path} is not a GGUF file. Download it again (a Git LFS pointer or an "
                    "error page looks like this), or convert it with convert_hf_to_gguf.py."
                )
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                header, needed = _Parser(data).parse()
                complete = len(data) >= needed
    except OSError as error:
        raise ModelError(
            f"Can't read the model {path}: {error.strerror}. Check its path in the suite."
        ) from error
    except (struct.error, KeyError, OverflowError, RecursionError, ZeroDivisionError):
        complete = False
    if not complete:
        raise ModelError(f"The model {path} is truncated or damaged. Delete it and fetch it again.")
    return header


class _Parser:
    def __init__(self, data: mmap.mmap) -> None:
        self._data = data
        self._at = 4

    def parse(self) -> tuple[Header, int]:
        """The header, and the file size that its tensors need."""
        _version, tensor_count, field_count = self._take("IQQ")
        fields: dict[str, Any] = {}
        for _ in range(field_count):
            key = self._bytes().decode(errors="replace")
            value = self._value(self._take("I")[0])
            fields[key] = value.decode(errors="replace") if isinstance(value, bytes) else value
        tensors, end = {}, 0
        for _ in range(tensor_count):
            name = self._bytes().decode(errors="replace")
            tensors[name] = math.prod(self._take(f"{self._take('I')[0]}Q"))
            kind, offset = self._take("IQ")
            # A type newer than the gguf package is checked up to its offset only.
            block, block_bytes = GGML_QUANT_SIZES.get(kind, (1, 0))
            end = max(end, offset + tensors[name] // block * block_bytes)
        padding = -self._at % fields.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        return Header(fields, tensors), self._at + (padding + end if tensors else 0)

    def _take(self, codes: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + codes, self._data, self._at)
        self._at += struct.calcsize("<" + codes)
        return values

    def _bytes(self) -> bytes:
        (size,) = self._take("Q")
        self._at += size
        return self._data[self._at - size : self._at]

    def _value(self, kind: int) -> Any:
        if kind == GGUFValueType.STRING:
            return self._bytes()
        if kind != GGUFValueType.ARRAY:
            return self._take(_SCALAR_CODES[kind])[0]
        item, count = self._take("IQ")
        if item in _SCALAR_CODES:
            return list(self._take(f"{count}{_SCALAR_CODES[item]}"))
        return [self._value(item) for _ in range(count)]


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
