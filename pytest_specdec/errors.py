"""The errors that reach users. Each message names the cause and the remedy."""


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
