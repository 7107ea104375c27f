"""A server's fingerprint. A stored run is reused only if both its key and this match."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

import platformdirs

from pytest_specdec.cache import digest, file_sha256
from pytest_specdec.engines.llamacpp.arguments import DRAFT_REPO, Arguments
from pytest_specdec.engines.llamacpp.build import Build
from pytest_specdec.keys import is_credential, matters
from pytest_specdec.records.runs import UNIDENTIFIED

# What these name can change while the command stays the same.
_ELSEWHERE = ("-hf", "--hf-repo", "-mu", "--model-url", "-mmu", "-dr", "--rpc", *DRAFT_REPO)
_LIST_SEPARATOR = re.compile(r",|(?<!\b[A-Za-z]):")  # of a.gguf:0.5,b.gguf, and not of C:
_CONFIG = "llama.cpp/config.ini"


def fingerprint(
    build: Build | None, given: Arguments, typed: Mapping[str, str], folder: Path
) -> str:
    """Of the variables that matter or are `typed`, and of each file that the command names."""
    if build is None or build.is_wrapper or given.has(*_ELSEWHERE):
        return UNIDENTIFIED
    variables = {
        name: value
        for name, value in given.env.items()
        if matters(name) or (name in typed and not is_credential(name))
    }
    words = [*(word for item in given.items for word in item.words), *variables.values()]
    names = {part for word in words for part in (word, *_LIST_SEPARATOR.split(word))}
    paths = [folder / os.path.expanduser(name) for name in names]  # noqa: PTH111
    home = given.env.get("XDG_CONFIG_HOME") or platformdirs.user_config_dir(roaming=True)
    paths += [Path(home, _CONFIG), Path("/etc", _CONFIG)]
    # Path.is_file would raise on an argument that is too long for a path.
    return digest([variables, sorted(map(file_sha256, filter(os.path.isfile, paths)))])
