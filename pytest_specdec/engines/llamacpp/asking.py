"""Run a program that is to answer a question, such as --help, and not to serve."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

from pytest_specdec.engines.llamacpp.written_files import Latch, OutOfReachError, writer_of
from pytest_specdec.engines.shared.container import is_container
from pytest_specdec.errors import ServerError
from pytest_specdec.machine.process import ServerProcess
from pytest_specdec.masking import hidden

ANSWER_S = 120
_PULL_S = 3600  # a container's image may have to be fetched first


class Said(NamedTuple):
    text: str
    status: str | None  # None if it had to be stopped

    @property
    def succeeded(self) -> bool:
        return self.status == "0"


def ask(
    command: Sequence[str],
    environment: Mapping[str, str],
    say: Callable[[str], None],
    *,
    is_latched: bool,
    serves_instead: Callable[[ServerProcess], bool] = lambda process: False,
    folder: Path | None = None,
    stop: Sequence[str] = (),
) -> Said:
    """With `is_latched`, a server that it starts is held before that can write to a file."""

    def must_be_stopped() -> bool:
        if latch.holds() and (writer := writer_of(process.family())):
            raise OutOfReachError.of(writer)
        latch.release()
        return serves_instead(process)

    def tell(waited: float) -> None:
        doing = "is fetching its image" if "Pulling" in process.log() else "has yet to answer"
        say(f"specdec: {hidden(command)[0]} {doing} ({waited:.0f} s)")

    with closing(Latch(environment, is_latched)) as latch:
        env = {**environment, **latch.variables}
        process = ServerProcess(command, env=env, folder=folder, stop=stop, takes_a_port=False)
        try:
            with suppress(ServerError):
                process.wait_until(
                    must_be_stopped, _PULL_S if is_container(command) else ANSWER_S, tell
                )
            status = process.exit_status if process.has_exited(0) else None
        finally:
            text = process.stop()
    return Said(text, status)
