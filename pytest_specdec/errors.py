"""The errors that reach users. Each message names the cause and the remedy."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager


class SpecdecError(Exception):
    """Shown as one message, without a traceback."""


class SuiteError(SpecdecError):
    """A suite file or an option is wrong."""


class PromptError(SpecdecError):
    """A prompt set can't be read."""


class ModelError(SpecdecError):
    """A model can't be found, read or converted."""


class BuildError(SpecdecError):
    """A llama.cpp build can't be found or installed."""


class BrokenBuildError(BuildError):
    """The build is there, and doesn't run at all."""


class StoreError(SpecdecError):
    """A results folder can't be read or written."""


class ServerError(SpecdecError):
    """A server didn't start, or stopped answering."""


class RequestError(SpecdecError):
    """A live server refused one request."""


class OverContextError(RequestError):
    """The prompt is longer than the context, so a retry can't help."""


class UnsupportedError(SpecdecError):
    """This build or model can't run the cell, which is then `absent`."""


@contextmanager
def disk_trouble_explained() -> Iterator[None]:
    """For the locks and temporary files that have no message of their own."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES):
            raise
        raise SpecdecError(
            f"Can't write {error.filename or 'a temporary file'}: {error.strerror}. Free some "
            "space, or set SPECDEC_CACHE and TMPDIR to other folders."
        ) from error
