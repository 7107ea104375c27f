"""Two running servers, which are asked and never started or stopped."""

import os
from collections.abc import Sequence
from dataclasses import replace

from pytest_specdec.engine import Description, Identity, Launcher, Placement, Remarks, Request
from pytest_specdec.engines.shared.openai_stream import (
    CHAT,
    WARM_UP,
    read_stream,
    sendable,
    stop_words,
)
from pytest_specdec.engines.shared.transport import Transport, understood
from pytest_specdec.errors import RequestError, ServerError, SuiteError
from pytest_specdec.keys import API_KEY, shown_urls
from pytest_specdec.prompts.routes import COMPLETIONS
from pytest_specdec.records import Reply, Sampling
from pytest_specdec.remedies import remedy
from pytest_specdec.suite import Cell
from pytest_specdec.suite.cells import Source

_SILENCE_S = 600  # it may have to load the model, or read a long prompt
_NOTE = (
    "These servers give only text and a token count, so times are by the client's clock. Nothing "
    "shows whether speculation is on, other requests ran meanwhile, or the models are the same."
)


class Compatible:
    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout or _SILENCE_S

    def launcher(self, cell: Cell, args: Sequence[str] = ()) -> Launcher:
        source = cell.setup.source
        if not (source and source.url):
            raise SuiteError("The engine `openai` starts no server. Give its target a `url`.")
        url = str(source.url if cell.speculation else source.baseline_url)
        try:
            server = Server(url, source, self._timeout)
            if url != source.url:
                _refuse_other_models(server, Server(source.url, source, self._timeout))
        except ServerError as error:
            raise SuiteError(str(error)) from error
        return Launcher(
            open=lambda keep_log: Server(url, source, self._timeout),
            command=[],
            identity=Identity(build="OpenAI-compatible", arguments=[url]),
            placement=Placement.elsewhere(),
            description=Description(build=shown_urls(url)),
            remarks=Remarks(notes=[_NOTE]),
        )


class Server:
    def __init__(self, url: str, source: Source, timeout: float) -> None:
        key = source.api_key or os.environ.get(API_KEY)
        self._http, self._timeout, self._model = Transport(url, key), timeout, source.model
        try:
            self.warm_up = self._warm_up()
        except (RequestError, ServerError) as error:
            raise ServerError(
                f"{shown_urls(url)} doesn't answer a streamed chat request: {error}. Check the "
                f"address. A server with a key needs {API_KEY}, and one with several models needs "
                f"{remedy('--model', '`model`')}."
            ) from None

    def _warm_up(self) -> Reply:
        """A server that wants to hear its only model's name is told it."""
        request = Request(chat=WARM_UP, max_tokens=2, greedy=True)
        try:
            return self.generate(request)
        except RequestError:
            listed = self._http.look_up("/v1/models").get("data")
            if self._model or not (isinstance(listed, list) and len(listed) == 1):
                raise
        with understood():
            self._model = str(listed[0]["id"])
        return self.generate(request)

    def generate(self, request: Request) -> Reply:
        is_raw = request.route == COMPLETIONS
        asked = {**(request.original if is_raw else request.chat or {}), **request.sampling}
        # Servers share no draws anyway, and a seed stops mlx-lm from batching requests.
        asked.pop("seed", None)
        if request.greedy:
            asked["temperature"] = 0
        body = sendable(asked, self._model, request.max_tokens)
        pieces = self._http.pieces(COMPLETIONS if is_raw else CHAT, body, self._timeout)
        with understood():
            stream = read_stream(pieces)
            temperature = float(body.get("temperature", 0))
            return replace(
                stream.reply("".join(chunk.text + chunk.calls for chunk in stream.chunks)),
                max_tokens=request.max_tokens,
                stop_words=stop_words(body),
                sampling=Sampling(temperature=temperature) if temperature else None,
            )

    def close(self) -> str:
        return "it is not ours to read"


def _refuse_other_models(baseline: Server, server: Server) -> None:
    ours, theirs = baseline.warm_up.depth, server.warm_up.depth
    if ours != theirs:
        raise SuiteError(
            f"At the two URLs, the models differ: one request is {theirs} tokens long on one, and "
            f"{ours} on the other. Give two servers of the same model and chat template."
        )
