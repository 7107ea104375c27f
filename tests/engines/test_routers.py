"""A router's models, and the parts of presets and llama-swap files that name or change one."""

import subprocess
import threading
import tomllib
from pathlib import Path

import pytest

from pytest_specdec.engines.llamacpp.own import swap
from pytest_specdec.engines.llamacpp.own.preset import Preset
from pytest_specdec.engines.llamacpp.own.remote import Remote, is_llama_server
from pytest_specdec.engines.llamacpp.own.swap import Swap
from pytest_specdec.engines.shared.transport import Transport
from pytest_specdec.errors import SuiteError
from pytest_specdec.machine.process import free_port
from pytest_specdec.suite.cells import Source
from tests.engines.test_presets_and_swap import FLAGS
from tests.support import standin
from tests.support.lab import PLAIN, wait_for, write_gguf
from tests.support.setups import arguments, findings, launchers

ROUTER = "build/llama-server --models-preset models.ini --models-dir shelf --models-max 1"
PRESET = """[*]
c = 4096
temp = 0.6
[coder]
alias = fast, quick
model = target.gguf
spec-type = ngram-simple
dedup-cache-models = true
[shelved]
spec-type = ngram-mod
[someone/model-GGUF:UD-q4_k_xl]
spec-type = draft-mtp
"""


@pytest.fixture
def router(lab):
    Path("models.ini").write_text(PRESET)
    Path("shelf/seeing").mkdir(parents=True)
    for name in ("shelved", "seeing/mmproj-f16", "seeing/weights"):
        write_gguf(f"shelf/{name}.gguf")
    return lab


def test_a_routers_flags_reach_its_model_and_override_the_preset(router):
    router.prompts(3)
    words = f"{ROUTER} --port 8080 --ctx-size 2048 -ctk q8_0 --temp 0".split()
    assert "Speculation saves" in router.check("--model", "coder", "--", *words)[1]
    assert " ".join(router.journal("start")[-1]["arguments"]).startswith(
        "--ctx-size 2048 -ctk q8_0 --temp 0 --alias fast, quick --model target.gguf"
    )


@pytest.mark.parametrize(
    ("name", "files"),
    [
        ("quick", "--model target.gguf"),
        ("shelved", "--model shelf/shelved.gguf"),
        ("seeing", "--model shelf/seeing/weights.gguf --mmproj shelf/seeing/mmproj-f16.gguf"),
    ],
)
def test_a_model_is_found_by_its_alias_or_in_the_folder(router, name, files):
    assert files in arguments(launchers(ROUTER, model=name)[0])


def test_a_section_with_no_model_is_in_the_cache_or_needs_the_routers_command(router):
    cached = Preset(Path("models.ini"), "someone/model-GGUF:Q4_K_XL").typed("x", FLAGS)
    assert cached.words[1:3] == ["-hf", "someone/model-GGUF:Q4_K_XL"]
    with pytest.raises(SuiteError, match=r"--models-preset models\.ini --models-dir FOLDER"):
        Preset(Path("models.ini"), "shelved").typed("x", FLAGS)


def test_a_key_that_is_no_flag_is_left_out_and_named(router):
    own = launchers(preset="models.ini", model="coder", server="build")[1]
    assert "Line 8 of models.ini is no flag of this build" in findings(own)["left-out"]
    assert "dedup" not in str(findings(own))  # a stray line may be a key


def test_a_change_goes_where_the_flag_is_set(router):
    drafter = {"name": "n", "kind": "ngram-simple", "k": 8, "lookup": 4}
    tuned = launchers(f"{ROUTER} --spec-ngram-simple-size-m 5", model="coder", drafter=drafter)[-1]
    command, preset = tuned.description.diff.split("--- models.ini")
    assert "+--spec-ngram-simple-size-m 8" in command
    assert "+spec-ngram-simple-size-n = 4" in preset


def test_a_router_with_no_model_named_lists_them(router):
    status, output = router.check("--", *ROUTER.split())
    assert status == 4
    assert "needs --model. It has: coder, shelved," in output


def test_a_model_name_beside_a_plain_command_is_refused(router):
    with pytest.raises(SuiteError, match="Leave it out"):
        launchers("build/llama-server -m target.gguf", model="coder")


def test_init_asks_which_model_or_writes_the_only_one(router):
    assert "needs --model" in router.specdec("init", "new", "--preset", "models.ini")[1]
    assert "with --model" in router.specdec("init", "new", "--", *ROUTER.split())[1]
    assert not Path("new").exists()
    Path("one.ini").write_text("[only]\nmodel = target.gguf")
    router.specdec("init", "new", "--preset", "one.ini")
    assert tomllib.loads(Path("new/specdec.toml").read_text())["target"][0]["model"] == "only"


SWAP = """macros: {warm: 0.7, heat: "${warm}", think: true}
models:
  coder:
    cmd: llama-server --port ${PORT}
    filters:
      stripParams: top_k, min_p
      setParams:
        temperature: ${heat}
        stop: ["end of ${MODEL_ID}"]
        top_p?: 0.9
        min_p?: 0.1
      setParamsByID:
        ${MODEL_ID}: {chat_template_kwargs: {enable_thinking: "${think}"}}
        ${MODEL_ID}:cold: {temperature: 0, chat_template_kwargs.enable_thinking: false}
"""


@pytest.mark.parametrize(
    ("name", "temperature", "template"),
    [
        ("coder", 0.7, {"enable_thinking": True}),
        ("coder:cold", 0, {"enable_thinking": False, "style": "short"}),
    ],
)
def test_llama_swaps_filters_follow_the_name_that_is_asked(tmp_path, name, temperature, template):
    (path := tmp_path / "swap.yaml").write_text(SWAP)
    body = {"top_k": 5, "top_p": 0.5, "min_p": 0.3, "chat_template_kwargs": {"style": "short"}}
    assert swap.Swap(path, name).typed().filtered(body) == {
        "temperature": temperature,
        "top_p": 0.5,
        "min_p": 0.1,
        "stop": ["end of coder"],
        "chat_template_kwargs": template,
    }


def test_a_no_break_space_parts_words_and_an_empty_macro_is_nothing(tmp_path):
    text = "macros: {more: }\nmodels: {m: {cmd: 'llama-server\N{NO-BREAK SPACE}-v ${more}'}}"
    (path := tmp_path / "swap.yaml").write_text(text, "utf-8")
    assert swap.Swap(path, "m").typed().words == ["llama-server", "-v"]


def test_on_windows_a_quoted_path_loses_its_quotes_and_keeps_its_backslashes(tmp_path, monkeypatch):
    monkeypatch.setattr(swap, "WINDOWS", True)
    command = r'''"C:\My Tools\llama-server.exe" -m D:\new\m.gguf --kwargs "{\"a\": 1}"'''
    (path := tmp_path / "swap.yaml").write_text(f"models:\n  m:\n    cmd: |\n      {command}")
    assert swap.Swap(path, "m").typed().words == [
        r"C:\My Tools\llama-server.exe",
        "-m",
        r"D:\new\m.gguf",
        "--kwargs",
        '{"a": 1}',
    ]


@pytest.mark.parametrize("beside", ["mtp-weights", "dflash-a", "weights-Q4_0"])
def test_a_folder_that_builds_read_differently_points_to_running(router, beside):
    write_gguf(f"shelf/seeing/{beside}.gguf")
    with pytest.raises(SuiteError, match="check --running"):
        launchers(ROUTER, model="seeing")
    assert "shelved.gguf" in arguments(launchers(ROUTER, model="shelved")[0])


def test_patch_takes_the_diff_of_a_llama_swap_file(lab):
    path = Path("swap.yaml")
    path.write_text(
        "macros:\n  spec: --spec-type ngram-simple\nmodels:\n  other:\n    cmd: x ${spec}\n"
        "  coder:\n    cmd: |\n      llama-server --port ${PORT}\n      # -md old.gguf\n"
        "      ${spec} -md a.gguf\n    env:\n      - LLAMA_ARG_SPEC_DRAFT_P_MIN=1\n      - A=1\n"
    )
    changes = {"--spec-type": "ngram-mod", "-md": None, "--spec-draft-p-min": "0.5"}
    diff = Swap(path, "coder").typed(FLAGS).diff(changes)
    subprocess.run(
        ["git", "apply", "-p0", "--unidiff-zero"], input=f"{diff}\n".encode(), check=True
    )
    typed = Swap(path, "coder").typed()
    assert " ".join(typed.words[3:]) == "--spec-type ngram-mod --spec-draft-p-min 0.5"
    assert typed.env == {"A": "1"}
    assert Swap(path, "other").typed().words == ["x", "--spec-type", "ngram-simple"]


@pytest.mark.parametrize("line", ["\xa0\xa0coder:", "  coder:\xa0"])
def test_a_no_break_space_in_the_layout_is_named_with_its_line(lab, line):
    Path("swap.yaml").write_text(f"models:\n{line}\n    cmd: llama-server\n", "utf-8")
    with pytest.raises(SuiteError, match="line 2 has a no-break space"):
        Swap(Path("swap.yaml"), "coder")


def test_behind_llama_swap_the_servers_own_routes_go_under_its_name(lab):
    model, port = standin.Model({}, lab.folder, PLAIN), free_port()

    def swap(path, request):
        own = path.removeprefix("/upstream/coder")
        if path == "/running":
            return 200, {"running": []}
        return model.answer(own, request) if own != path or "/v1/" in path else (404, "no")

    threading.Thread(target=standin.serve, args=(port, swap), daemon=True).start()
    wait_for(lambda: Transport(f"http://127.0.0.1:{port}").look_up("/running"))
    source = Source(url=f"http://127.0.0.1:{port}", model="coder")
    assert is_llama_server(source)
    assert Remote(source.url, source, None).encode("a")


def test_check_takes_every_model_of_a_file(lab):
    lab.prompts(3)
    section = "model = target.gguf\nspec-type = ngram-simple\n"
    Path("models.ini").write_text(f"[first]\n{section}[second]\n{section}c = 999\n")
    assert lab.check("--preset", "models.ini", "--server", "build")[0] == 0
    assert all(lab.cells()[f"{name}-own"]["traffic_time_saved"] for name in ("first", "second"))
