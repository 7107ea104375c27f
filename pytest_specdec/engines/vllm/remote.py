"""A vLLM that is already running. It is asked, and never started or stopped."""

import os
from contextlib import suppress

import psutil

from pytest_specdec.engine import Description, Identity, Launcher, Placement, Remarks
from pytest_specdec.engines.shared.sameness import PROBES, predict_otherwise
from pytest_specdec.engines.shared.transport import Transport, understood
from pytest_specdec.engines.vllm.client import Client
from pytest_specdec.engines.vllm.command import API_KEY
from pytest_specdec.errors import RequestError, ServerError, SuiteError, remedy
from pytest_specdec.masking import API_KEY as USUAL_KEY
from pytest_specdec.masking import shown_urls
from pytest_specdec.suite import Cell
from pytest_specdec.suite.cells import Source

_NO_DEFAULTS = (
    "The server doesn't tell its default penalties, so requests that name none ran without any. "
    "Start it with --enable-scale-out."
)


def _transport(url: str, source: Source) -> Transport:
    return Transport(url, source.api_key or os.environ.get(API_KEY) or os.environ.get(USUAL_KEY))


def is_vllm(source: Source) -> bool:
    """Behind a gateway that passes only OpenAI's routes on, it is like any other server."""
    http = _transport(str(source.url), source)
    with suppress(RequestError), understood():
        if "version" in http.look_up("/version"):
            return bool(http.look_up("/v1/models")["data"][0]["owned_by"] == "vllm")
    return False


class Remote(Client):
    def __init__(self, url: str, source: Source, timeout: float | None) -> None:
        super().__init__(_transport(url, source), timeout, source.model)
        try:
            self.warm_up(expects_drafts=url == source.url)
        except (RequestError, ServerError) as error:
            raise ServerError(
                f"{shown_urls(url)} doesn't answer as vLLM does: {error}. Check the address, the "
                f"key and {remedy('--model', '`model`')}."
            ) from error
        self.needs_totals = True  # they show other people's requests

    def processes(self) -> list[psutil.Process]:
        return []

    def why_gone(self, within: float = 0) -> str | None:
        return None if self._http.is_healthy() else "it stopped answering"

    def close(self) -> str:
        return "it is not ours to read"


def remote_launcher(cell: Cell, source: Source, timeout: float | None) -> Launcher:
    url = str(source.url if cell.speculation else source.baseline_url)
    try:
        both = {
            own: Remote(own, source, timeout) for own in (source.url, source.baseline_url) if own
        }
        if cell.is_baseline:
            _refuse_other_models(*both.values())
    except (RequestError, ServerError) as error:
        raise SuiteError(str(error)) from error

    def open_alike(keep_log: object) -> Remote:
        """Both sides must have one clock and one set of penalties."""
        server = Remote(url, source, timeout)
        server.has_own_clock = all(own.has_own_clock for own in both.values())
        server.defaults = server.defaults if tell_defaults else {}
        return server

    tell_defaults, version = all(own.defaults for own in both.values()), both[url].version()
    return Launcher(
        open=open_alike,
        command=[],
        identity=Identity(build=f"vLLM {version}", arguments=[url]),
        k_limit=both[url].started.k_limit,
        placement=Placement.elsewhere(),
        description=Description(build=f"{shown_urls(url)} (vLLM {version})"),
        remarks=Remarks(notes=[] if tell_defaults else [_NO_DEFAULTS]),
    )


def _refuse_other_models(server: Remote, baseline: Remote) -> None:
    text = " ".join(PROBES)
    if server.encode(text) != baseline.encode(text):
        how = "their tokenizer"
    elif server.defaults and baseline.defaults and server.defaults != baseline.defaults:
        how = "their default samplers"
    elif predict_otherwise(baseline, server):
        how = "what they predict"
    else:
        return
    raise SuiteError(f"At the two URLs, the models differ in {how}. Give two servers of one model.")
