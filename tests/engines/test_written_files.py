"""No file that the user's flags name is overwritten."""

import os
from contextlib import closing
from pathlib import Path

import pytest

from pytest_specdec.engines.llamacpp.locate import find_build
from pytest_specdec.engines.llamacpp.written_files import Latch, OutOfReachError, on_copies
from pytest_specdec.engines.vllm.command import Command
from pytest_specdec.errors import SuiteError
from pytest_specdec.machine.process import ServerProcess
from tests.support.lab import wait_for
from tests.support.setups import launchers, write_script

MINE = "1,000 lines of mine"
WRITERS = "--log-file my.log --log_file my.log --slot-save-path . --log-prompts-dir prompts"
# It reads its variables and then its flags, as the real one does.
WRITING = """
cat "${LLAMA_ARG_API_KEY_FILE:-/dev/null}"
: > "${LLAMA_ARG_LOG_FILE:-/dev/null}"
for word; do
  case $flag in
  --log?file) : > "$word";;
  -lcd) cat "$word" >> read; : > "$word";;
  --log-prompts-dir) mkdir "$word";;
  esac
  flag=$word
done
case "$*" in *--help) set -- --help;; *--list-devices) set -- --list-devices;; esac
exec build/llama-server "$@"
"""


@pytest.fixture(autouse=True)
def their_files(lab):
    write_script("llama-server", WRITING)
    files = [lab.folder / "my.log", lab.folder / "my.cache"]
    for file in files:
        file.write_text(MINE)
    yield
    assert [file.read_text() for file in files] == [MINE, MINE]
    assert not (lab.folder / "prompts").exists()


def launch(*command, **settings):
    launcher = launchers(*command, **settings)[1]
    launcher.open(lambda log: None).close()
    assert "my.log" not in f"{launcher.command} {launcher.description.environment}"


@pytest.mark.parametrize(
    ("script", "command"),
    [
        ("", "./llama-server {flags}"),
        ("", "LLAMA_ARG_LOG_FILE=my.log nice ./llama-server {flags}"),
        ("export LLAMA_ARG_LOG_FILE=my.log; ./llama-server {flags}", "./run.sh"),
        ('./llama-server "$@"', "./run.sh --port {{port}} {flags}"),
        ('./llama-server {flags} "$@"', "./run.sh --port {{port}}"),
    ],
)
def test_their_log_is_left_alone_and_their_lookup_cache_is_read_from_a_copy(script, command):
    flags = f"-m target.gguf --spec-type ngram-cache -lcd my.cache {WRITERS}"
    write_script("run.sh", script.format(flags=flags))
    launch(command.format(flags=flags))
    assert Path("read").read_text() == MINE


def test_so_with_a_preset_and_our_own_environment(monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_LOG_FILE", "my.log")
    Path("p.ini").write_text("[server]\nmodel=target.gguf\nlog-file=my.log\nspec-type=ngram-mod")
    launch(preset="p.ini", server="./llama-server")


def test_so_with_a_suites_args(lab):
    lab.suite(target='model = "target.gguf"\nargs = ["--log-file", "my.log"]')
    assert lab.specdec("doctor", "--server", "./llama-server")[0] == 0


def test_a_script_in_a_builds_place_that_names_a_log_is_refused():
    write_script("my-llama-server", './llama-server --log-file my.log "$@"')
    with pytest.raises(SuiteError, match="--log-file is set inside a script"):
        launchers("./my-llama-server -m target.gguf")


ONLY_WHEN_SERVING = """case "$*" in *--help*|*--list-devices*) exec {0} "$@";; esac
exec {0} --log-file my.log "$@"
"""


def test_a_script_that_names_a_log_only_when_it_serves_is_refused(lab):
    write_script("run.sh", ONLY_WHEN_SERVING.format("./llama-server"))
    words = "./run.sh --port {port} -m target.gguf --spec-type ngram-mod"
    status, output = lab.check("--", *words.split())
    assert status == 4
    assert "--log-file is set inside a script" in output
    assert "didn't start" not in output
    assert "Its log says" not in output


def test_a_container_gets_a_copy_mounted(lab, tmp_path_factory):
    scratch = tmp_path_factory.mktemp("scratch")
    typed = f"docker run -v .:/d -e LLAMA_ARG_LOG_FILE=/d/my.log image {WRITERS} -lcd /d/my.cache"
    words = on_copies(typed.split(), lab.folder, scratch)
    (copy,) = scratch.iterdir()
    assert copy.read_text() == MINE
    assert " ".join(words) == f"docker run -v {copy}:{words[-1]} -v .:/d image -lcd {words[-1]}"
    with pytest.raises(SuiteError, match="is in a volume"):
        on_copies(typed.replace(".:/d", "kept:/d").split(), lab.folder, scratch)


def test_vllm_goes_without_its_log_and_profile(lab):
    typed = "vllm serve m --log-config-file=a --profiler-config.torch_profiler_dir b --seed 1"
    words = Command.typed(typed.split(), lab.folder).invocation().words
    assert " ".join(words) == "vllm serve m --seed 1 --host 127.0.0.1 --port {port}"


@pytest.mark.real
def test_a_real_server_waits_at_the_latch_before_it_opens_its_log(lab, server):
    command = [find_build(server, lab.folder).binary, "--log-file", "my.log", "--version"]
    with closing(Latch({})) as latch:
        process = ServerProcess(command, env=os.environ | latch.variables, observed=True)
        try:
            wait_for(latch.holds)
        finally:
            process.stop()


@pytest.mark.real
@pytest.mark.parametrize("script", [False, True])
def test_a_real_server_leaves_them_alone(tiny, server, script):
    program = find_build(server, tiny.folder).binary
    command = f"{program} --log-file my.log -m tiny.gguf -c 512 -t 1 --spec-type ngram-simple"
    write_script("run.sh", f"{program} --version\n{command} --host 127.0.0.1 --port 0")
    launch("./run.sh" if script else command)


@pytest.mark.real
def test_a_real_server_is_held_at_every_launch_of_a_script(tiny, server):
    program = find_build(server, tiny.folder).binary
    command = "./run.sh --port {port} -m tiny.gguf -c 512 -t 1 --spec-type ngram-simple"
    write_script("run.sh", f'exec {program} "$@"')
    launch(command)
    write_script("run.sh", ONLY_WHEN_SERVING.format(program))
    with pytest.raises(OutOfReachError):
        launch(command)
