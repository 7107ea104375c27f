"""A worker's line to the controller. Records go there at once, so a lost worker loses none."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pytest_specdec.errors import StoreError


class Link:
    """Stands in for the owner, its files and its screen."""

    def __init__(self, channel: Any) -> None:
        self._channel = channel

    def _call(self, *request: object) -> Any:
        try:
            self._channel.send(request)
            succeeded, answer = self._channel.receive()
        except (OSError, EOFError) as error:
            raise StoreError("The controller is gone. Run again to resume.") from error
        if not succeeded:
            raise StoreError(answer)
        return answer

    @property
    def screen(self) -> "Link":
        return self

    def open(self) -> "Link":
        self._call("open")
        return self

    def tell_groups(self, groups: dict[str, str]) -> None:
        self._call("groups", groups)

    @contextmanager
    def measuring(self) -> Iterator[None]:
        """A worker that is lost in here has lost a measurement, and no test is to blame."""
        self._call("measuring", True)
        try:
            yield
        finally:
            self._call("measuring", False)

    def fatal(self, message: str, is_crash: bool = False) -> None:
        self._call("fatal", message, is_crash)

    def say(self, text: str) -> None:
        self._call("say", text)

    def status(self, text: str) -> None:
        self._call("status", text)

    def read(self, name: str) -> bytes:
        return bytes(self._call("read", name))

    def write(self, name: str, data: bytes) -> None:
        self._call("write", name, data)

    def append(self, name: str, data: bytes) -> None:
        self._call("append", name, data)

    def names(self, folder: str) -> list[str]:
        return list(self._call("names", folder))

    def remove(self, name: str) -> None:
        self._call("remove", name)
