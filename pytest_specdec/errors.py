"""The errors that reach users. Each message names the cause and the remedy."""

import errno
import logging
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FrameType

# Exit statuses. The first three are pytest's, and the last is as shells have it.
FAILED, CRASH, NOTHING_MEASURED, UNDECIDED_STATUS, INTERRUPTED = 1, 3, 4, 5, 130
NOTHING_KNOWN = "Stopped before anything was known."
OPTION = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")
# From an option as `specdec` spells it, to what is typed under pytest.
_SHARED = "against budget data fresh history no-strict out precision server strict suite"
UNDER_PYTEST = {"-k": "-k", "-m": "-m", "-v": "-v"} | {
    f"--{name}": f"--specdec-{name}" for name in _SHARED.split()
}
_spellings = [UNDER_PYTEST]  # the last is the running command's


class SpecdecError(Exception):
    """Shown as one message, without a traceback."""


class SuiteError(SpecdecError):
    """A suite file or an option is wrong."""


class WhichModelError(SuiteError):
    """A file of models has none by the name that was given, or several to choose from."""

    def __init__(self, message: str, models: list[str]) -> None:
        super().__init__(message)
        self.models = models


class PromptError(SpecdecError):
    """A prompt set can't be read."""


class ModelError(SpecdecError):
    """A model can't be found, read or converted."""


class BuildError(SpecdecError):
    """A llama.cpp build can't be found or installed."""


class BrokenBuildError(BuildError):
    """The build is there, and doesn't run at all."""


class UnreachableError(BuildError):
    """A download site can't be reached now, which says nothing about the build."""


class StoreError(SpecdecError):
    """A results folder can't be read or written."""


class ServerError(SpecdecError):
    """A server didn't start, or stopped answering."""


class NoMemoryError(ServerError):
    """A server ran out of memory as it started."""


class RequestError(SpecdecError):
    """A live server refused one request."""


class RefusedError(RequestError):
    """The request itself is at fault, so a second try can't help."""


class DisconnectedError(RequestError):
    """The connection broke, which is how a crash shows first."""


class InvalidReplyError(RefusedError):
    """The reply's counters or times can't be true."""


class OverContextError(RefusedError):
    """The prompt is longer than the context."""


class UnsupportedError(SpecdecError):
    """This build or model can't run the cell, which is then `absent`."""


class InternalError(SpecdecError):
    """A fault of this program. It has an exit status of its own, which no verdict shares."""


@contextmanager
def explained(*others: type[Exception]) -> Iterator[None]:
    """Whatever goes wrong inside comes out as a SpecdecError, or as one of `others`."""
    try:
        with on_ctrl_c(_interrupt_between_imports), disk_trouble_explained():
            yield
    except Exception as error:
        if isinstance(error, (SpecdecError, *others)):
            raise
        logging.getLogger(__package__).info("internal error", exc_info=True)
        raise InternalError(
            f"pytest-specdec itself failed ({error!r:.300}). What was measured is kept. "
            "Run it again with -v, and report what that prints."
        ) from error


@contextmanager
def on_ctrl_c(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    """A program that ignores Ctrl-C, or has a handler of its own, is left as it is."""
    is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not (is_usual and threading.current_thread() is threading.main_thread()):
        yield
        return
    usual_hook = sys.unraisablehook

    def on_swallowed(error: "sys.UnraisableHookArgs") -> None:
        """Finalizers, and callbacks from compiled code, can't pass an exception on."""
        if error.exc_type is KeyboardInterrupt:
            _interrupt_soon()
        else:
            usual_hook(error)

    sys.unraisablehook = on_swallowed
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.unraisablehook = usual_hook


def _interrupt_between_imports(_number: int, frame: FrameType | None) -> None:
    """An import that is cut short fails with some other error, or swallows the interrupt."""
    files = (caller.f_code.co_filename for caller, _ in traceback.walk_stack(frame))
    if "<frozen importlib._bootstrap>" not in files:
        raise KeyboardInterrupt
    _interrupt_soon()


def _interrupt_soon() -> None:
    threading.Timer(0.02, signal.raise_signal, [signal.SIGINT]).start()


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


@contextmanager
def advising_on(options: Iterable[str]) -> Iterator[None]:
    """While a command with those options runs."""
    _spellings.append({option: option for option in options})
    try:
        yield
    finally:
        _spellings.pop()


def remedy(*wordings: str) -> str:
    """The first wording whose options the command has, as it spells them. Else nothing."""
    spelling = _spellings[-1]
    usable = (text for text in wordings if spelling.keys() >= set(OPTION.findall(text)))
    return OPTION.sub(lambda option: spelling[option[0]], next(usable, ""))
