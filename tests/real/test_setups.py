"""Set-ups that only a real server can show: its downloads, its router and its log."""

import json
import shutil
from pathlib import Path

import httpx
import psutil
import pytest

from pytest_specdec.engine import Place
from pytest_specdec.engines.llamacpp.arguments import Arguments
from pytest_specdec.engines.llamacpp.locate import find_build
from tests.support.lab import serving
from tests.support.setups import findings, launchers, write_script
from tests.support.web import file_server

pytestmark = pytest.mark.real
COMMIT = "a" * 40
SMALL = "-c 512 -t 1 -dev none"


@pytest.fixture
def program(tiny, server, monkeypatch):
    monkeypatch.setenv("LLAMA_CACHE", str(tiny.folder / "cache"))
    yield find_build(server, tiny.folder).binary
    assert not [p for p in psutil.Process().children(recursive=True) if p.name() == "llama-server"]


@pytest.fixture
def hub(tiny, monkeypatch):
    """Hugging Face's routes for one repository, on loopback."""
    name, site = "hybrid-Q8_0.gguf", tiny.folder / "site"
    (api := site / "api/models/some/model/tree").mkdir(parents=True)
    (api.parent / "refs").write_text(
        json.dumps({"branches": [{"name": "main", "targetCommit": COMMIT}]})
    )
    (api / COMMIT).write_text(json.dumps([{"type": "file", "path": name, "oid": "b" * 40}]))
    (files := site / "some/model/resolve" / COMMIT).mkdir(parents=True)
    shutil.copy("hybrid-mtp.gguf", files / name)
    with file_server(site) as url:
        monkeypatch.setenv("MODEL_ENDPOINT", url)
        yield


def test_a_model_that_the_server_downloads_is_there_and_known_before_any_timing(program, hub):
    said = []
    place = Place(root=Path.cwd(), say=said.append)
    baseline, _ = launchers(f"{program} -hf some/model:Q8_0 {SMALL}", place=place)
    assert baseline.target.files[0].name == "hybrid-Q8_0.gguf"
    assert baseline.placement.memory.device > 0
    assert "Add --spec-type draft-mtp" in baseline.remarks.suggestions[0]
    assert len([line for line in said if "fetches its model" in line]) == 1


def test_a_routers_model_gets_the_flags_that_the_router_gives_it(program):
    Path("shelf").mkdir()
    Path("shelf/shelved.gguf").symlink_to(Path("hybrid-mtp.gguf").resolve())
    Path("models.ini").write_text(
        "[*]\nc = 512\ntemp = 0.6\nno-warmup = true\n"
        "[shelved]\nspec-type = draft-mtp\nspec-draft-n-max = 2\nstop-timeout = 1\n"
    )
    router = f"{program} --models-preset models.ini --models-dir shelf --models-max 1 --temp 0"
    with serving(*router.split()) as url:
        (told,) = httpx.get(f"{url}/models").json()["data"]
    flags = find_build(str(program), Path()).help

    def settings(command):
        named = {
            flags.aliases(one.flag)[0]: one.value for one in Arguments(command[1:], flags).items
        }
        return {flag: value for flag, value in named.items() if flag not in ("--port", "-a")}

    assert settings(launchers(router, model="shelved")[1].command) == settings(
        told["status"]["args"]
    )


def test_a_script_that_ignores_its_arguments_gives_up_its_command(program):
    flags = f"-m hybrid-mtp.gguf {SMALL} --spec-type draft-mtp"
    write_script("run.sh", f"{program} {flags} --host 127.0.0.1 --port 0")
    assert " ".join(launchers("./run.sh")[1].command).endswith(f"{flags} --host 127.0.0.1")


def test_the_remedy_for_a_forks_spelling_drafts(program):
    plain = f"{program} -m hybrid-mtp.gguf {SMALL}"
    advice = findings(launchers(f"{plain} --spec-type mtp:n_max=2")[1])["unknown-kind"]
    server = launchers(f"{plain} {advice.partition('Write ')[2].rstrip('.')}")[1].open(print)
    server.close()
    assert server.drafts
