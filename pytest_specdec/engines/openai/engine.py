"""Two running servers, or a command that we start with and without its speculation."""

import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from pytest_specdec.abilities import Unprepared
from pytest_specdec.engine import Description, Identity, Launcher, Place, Placement, Remarks
from pytest_specdec.engines.openai.client import Client, Launched
from pytest_specdec.engines.openai.command import Command
from pytest_specdec.engines.shared.commands import Outputs
from pytest_specdec.engines.shared.container import is_container
from pytest_specdec.engines.shared.python_server import (
    Invocation,
    PythonServer,
    find_install,
    line_of,
)
from pytest_specdec.engines.shared.transport import Transport
from pytest_specdec.errors import RequestError, ServerError, SuiteError, remedy
from pytest_specdec.kinds import UNKNOWN
from pytest_specdec.machine.process import PORT
from pytest_specdec.masking import API_KEY, hidden, model_named_in, servers, shown_urls
from pytest_specdec.shell import short_path, split_words
from pytest_specdec.suite import Cell, Suite
from pytest_specdec.suite.cells import Source

_CLOCK = "This server gives no token ids or times, so its text and the client's clock are used."
_UNSEEN = (
    "Nothing shows whether other requests ran meanwhile, or whether the two models are the same."
)


class Compatible(Unprepared):
    def __init__(self, server: str | None, suite: Suite, place: Place) -> None:
        """`server` is another install of the command's program, or a whole command with {port}."""
        self._server, self._suite, self._place = server, suite, place
        self._timeout = suite.measure.timeout

    def why_not(self, cell: Cell, args: Sequence[str] = ()) -> str | None:
        source = _source_of(cell)
        if cell.speculation and not cell.as_typed:
            return "this server's drafter is measured only as you type it"
        if source.url or source.baseline_command or cell.is_baseline:
            return None
        typed = self._typed(source, args)
        if typed.dialect and typed.given(typed.dialect.turns_it_on):
            return None
        return "the command turns on no speculation that we know"

    def launcher(self, cell: Cell, args: Sequence[str] = ()) -> Launcher:
        source = _source_of(cell)
        if source.url:
            return self._at_its_url(source, bool(cell.speculation))
        command = typed = self._typed(source, [*cell.args, *args])
        is_plain = cell.is_baseline and bool(source.baseline_command or typed.dialect)
        if is_plain and source.baseline_command:
            command = self._typed(
                replace(source, command=source.baseline_command), [*cell.args, *args]
            )
            ours, theirs = model_named_in(command.words), model_named_in(typed.words)
            if ours and theirs and Path(ours).name != Path(theirs).name:
                raise SuiteError(
                    f"The baseline's command runs {ours}, and yours {theirs}. Give both the same "
                    "model, or compare two models with `specdec versus -- COMMAND -- COMMAND`."
                )
        elif is_plain and typed.dialect:
            command = typed.without(typed.dialect.speculation)
        how = Invocation(
            words=command.words,
            variables=command.variables,
            environment=source.inherited | command.variables,
            folder=source.folder_from(self._suite.folder),
        )

        def start(keep_log: Callable[[str], None]) -> Launched:
            with tempfile.TemporaryDirectory(prefix="specdec-") as scratch:
                words = command.runnable(Path(scratch, "settings.yaml"))
                outputs = Outputs.of(*servers())  # it may be one of those, under any name
                harmless = replace(
                    how,
                    words=outputs.out_of_command(words),
                    environment=outputs.out_of_environment(how.environment),
                )
                server = PythonServer(harmless, API_KEY, keep_log)
                return Launched(
                    server, self._place.say, self._timeout, source.model, command.dialect
                )

        return how.launcher(
            build=short_path(hidden(command.words)[0]),
            to_paste=line_of(command.variables, command.words),
            as_typed=line_of(typed.variables, typed.words),
            open=start,
            kind=None if is_plain else UNKNOWN,
            remarks=Remarks(notes=[_CLOCK], findings=list(command.lossy_by_design())),
        )

    def _typed(self, source: Source, args: Sequence[str]) -> Command:
        folder = source.folder_from(self._suite.folder)
        if self._server and PORT in self._server:
            if source.baseline_command:
                raise SuiteError(
                    "The other build is given as one whole command, so it has no baseline. "
                    "Leave the baseline's command out."
                )
            return Command.typed([*split_words(self._server), *args], folder)
        typed = Command.typed([*source.command, *args], folder)
        if is_container(typed.words) and (not typed.has_port or typed.settings is not None):
            raise SuiteError(
                f"For this container, give its command with {PORT} for the port that is published, "
                f"and its settings as flags. {remedy('Or give its address with --url.')}"
            )
        if not self._server:
            return typed
        program = find_install(self._server, self._place.root, Path(typed.words[0]).name)
        return replace(typed, words=[str(program), *typed.words[1:]])

    def _at_its_url(self, source: Source, speculates: bool) -> Launcher:
        def connect(url: str) -> tuple[Client, int]:
            """With the length of the warm-up's prompt."""
            http = Transport(url, source.api_key or os.environ.get(API_KEY))
            client = Client(http, self._timeout, source.model, None)
            try:
                return client, client.warm_up().depth
            except (RequestError, ServerError) as error:
                raise ServerError(
                    f"{shown_urls(url)} doesn't answer a streamed chat request: {error}. Check the "
                    f"address. A server with a key needs {API_KEY}, and one with several models "
                    f"needs {remedy('--model', '`model`')}."
                ) from None

        url = str(source.url if speculates else source.baseline_url)
        try:
            lengths = {own: connect(own)[1] for own in {str(source.url), url}}.values()
        except ServerError as error:
            raise SuiteError(str(error)) from error
        if min(lengths) != max(lengths):
            raise SuiteError(
                f"At the two URLs, the models differ: one request is {min(lengths)} tokens long on "
                f"one, and {max(lengths)} on the other. Give two servers of the same model and "
                "chat template."
            )
        return Launcher(
            open=lambda keep_log: connect(url)[0],
            command=[],
            identity=Identity(build="OpenAI-compatible", arguments=[url]),
            placement=Placement.elsewhere(),
            description=Description(build=shown_urls(url)),
            remarks=Remarks(notes=[f"{_CLOCK} {_UNSEEN}"]),
        )


def _source_of(cell: Cell) -> Source:
    if not ((source := cell.setup.source) and (source.url or source.command)):
        raise SuiteError("The engine `openai` needs a target with a `command` or a `url`.")
    return source
