"""Files from Hugging Face, through its own cache. One that is there needs no network."""

from pathlib import Path

from pytest_specdec.errors import ModelError


class NoSuchFileError(ModelError):
    """The repository exists, and has no such file."""


def cached_hub_file(repo: str, name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(repo, name)
    except ValueError:  # a malformed name, which the download reports
        return None
    return Path(found) if isinstance(found, str) else None


def hub_file(repo: str, name: str) -> Path:
    from huggingface_hub import errors, hf_hub_download

    try:
        return cached_hub_file(repo, name) or Path(hf_hub_download(repo, name))
    except Exception as error:  # the hub client has no base class for its errors
        cause = str(error).strip().partition("\n")[0]
        kind = NoSuchFileError if isinstance(error, errors.RemoteEntryNotFoundError) else ModelError
        raise kind(
            f"Can't download {name} from {repo}: {cause} Check the name, the network and the "
            "free disk space. A gated model needs HF_TOKEN."
        ) from error


def hub_file_size(repo: str, name: str) -> int | None:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    try:
        return get_hf_file_metadata(hf_hub_url(repo, name)).size
    except Exception:  # only an estimate is lost; the download reports the cause
        return None


def hub_folder() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)
