"""A llama-server that is already running. It is asked, and never started or stopped."""

import json
import os
from collections.abc import Callable
from contextlib import suppress
from threading import Timer
from typing import Any
from urllib.parse import quote, urlencode

import psutil

from pytest_specdec.engine import Description, Identity, Launcher, Placement
from pytest_specdec.engines.llamacpp.client import Client
from pytest_specdec.engines.llamacpp.endpoint import as_reported
from pytest_specdec.engines.shared.sameness import PROBES, predict_otherwise
from pytest_specdec.engines.shared.transport import Transport, understood
from pytest_specdec.errors import RequestError, ServerError, SuiteError, remedy
from pytest_specdec.kinds import UNKNOWN
from pytest_specdec.machine.process import FIRST_NOTICE_S
from pytest_specdec.masking import API_KEY, shown_urls
from pytest_specdec.records import Launch
from pytest_specdec.suite import Cell
from pytest_specdec.suite.cells import Source

_LOADING_S = 600  # a router may have to load the model
_META = {
    "n_params": "number of weights",
    "size": "size",
    "n_vocab": "vocabulary",
    "n_embd": "width",
}


class Remote(Client):
    def __init__(self, url: str, source: Source, timeout: float | None) -> None:
        super().__init__(_transport(url, source), timeout or _LOADING_S)
        self.model = source.model
        try:
            self.warm_up()
        except (RequestError, ServerError) as error:
            raise ServerError(
                f"{shown_urls(url)} doesn't answer as llama-server does: {error}. Check the "
                "address. A server with a key needs LLAMA_API_KEY, and one with several models "
                f"needs {remedy('--model', '`model`')}."
            ) from error
        told = as_reported(self.properties())
        self.started = Launch(generated=self.untimed_tokens, kinds=self.kinds, **told)

    def model_facts(self) -> dict[str, Any]:
        facts = {"file name": self.started.model}
        with suppress(RequestError), understood():
            listed = json.loads(self._http.send("/v1/models", None, 30))["data"]
            (entry,) = [own for own in listed if own["id"] == self.model] or listed
            facts |= {name: entry["meta"].get(key) for key, name in _META.items()}
        return facts | {"tokenizer": self.tokenize(" ".join(PROBES))}

    def processes(self) -> list[psutil.Process]:
        return []

    def ordinary_tokens(self) -> list[int]:
        return []

    def why_gone(self, within: float = 0) -> str | None:
        return None if self.is_healthy() else "it stopped answering"

    def close(self) -> str:
        return "it is not ours to read"


def _refuse_other_models(baseline: Remote, server: Remote) -> None:
    ours, theirs = baseline.model_facts(), server.model_facts()
    differing = [
        name for name in ours if ours[name] and theirs.get(name) not in (None, "", ours[name])
    ]
    if differing or predict_otherwise(baseline, server):
        how = " and ".join(differing) or "what they predict"
        raise SuiteError(
            f"At the two URLs, the models differ in {how}. Give two servers of the same model file."
        )


def _transport(url: str, source: Source) -> Transport:
    """llama-swap passes llama-server's own routes on only under the model's name."""
    key = source.api_key or os.environ.get(API_KEY)
    if source.model and "running" in Transport(url, key).look_up("/running"):
        return Transport(url, key, own_routes=f"/upstream/{quote(source.model)}")
    return Transport(url, key)


def is_llama_server(source: Source) -> bool:
    """A router gives its model's properties only when that is named."""
    query = f"?{urlencode({'model': source.model})}" if source.model else ""
    told = _transport(str(source.url), source).look_up(f"/props{query}", _LOADING_S)
    return "build_info" in told or "model_path" in told


def remote_launcher(
    cell: Cell, source: Source, timeout: float | None, say: Callable[[str], None] = print
) -> Launcher:
    url = str(source.url if cell.speculation else source.baseline_url)
    notice = Timer(
        FIRST_NOTICE_S, say, [f"specdec: waiting for {shown_urls(url)}, which may be loading"]
    )
    notice.start()
    try:
        server = Remote(url, source, timeout)
        if url != source.url:
            _refuse_other_models(server, Remote(str(source.url), source, timeout))
        told = server.properties().get("build_info")
    except (RequestError, ServerError) as error:
        raise SuiteError(str(error)) from error
    finally:
        notice.cancel()
    return Launcher(
        open=lambda keep_log: Remote(url, source, timeout),
        command=[],
        identity=Identity(build=str(told), arguments=[url]),
        kind=UNKNOWN if cell.speculation else None,
        placement=Placement.elsewhere(),
        description=Description(build=f"{shown_urls(url)} ({told})" if told else shown_urls(url)),
    )
