"""The ways to start a server: `llama serve`, variables, scripts, services and forks."""

import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from pytest_specdec.engine import Place
from pytest_specdec.engines.llamacpp.build import Build
from pytest_specdec.engines.llamacpp.own.script import command_if_a_server
from pytest_specdec.engines.llamacpp.own.unit import unit_command
from pytest_specdec.errors import BrokenBuildError, ServerError, SuiteError
from pytest_specdec.machine.process import ServerProcess
from tests.support.lab import DRAFTING, PLAIN, is_running, wait_for, write_gguf
from tests.support.setups import arguments, engine_and_cells, findings, launchers, write_script

SERVER = " ".join(DRAFTING)
OWN = "-m target.gguf -md draft.gguf --spec-type draft-simple"
LISTENER = (
    "import os, socket, time; s = socket.create_server(('127.0.0.1', 0)); "
    "print(os.getpid(), file=open('pid', 'w'), flush=True); time.sleep(60)"
)


@pytest.fixture
def llama(lab):
    write_script(
        "llama",
        '[ "$1" = serve ] && shift && exec build/llama-server "$@"\n'
        'printf "Available commands:\\n  serve  HTTP API server\\n"',
    )


def test_llama_serve_is_the_server(llama):
    baseline, own = launchers(f"./llama serve {OWN}")
    assert arguments(baseline) == "serve -m target.gguf"
    assert own.description.to_paste == f"./llama serve {OWN}"


def test_either_program_takes_the_others_place(llama):
    assert arguments(launchers(f"llama serve {OWN}", server="build")[1]) == OWN
    assert arguments(launchers(SERVER, server="./llama")[1]) == f"serve {OWN}"


def test_a_build_is_asked_with_the_commands_variables_and_known_by_their_libraries(lab):
    write_script("llama-server", '[ "$LD_LIBRARY_PATH" ] || exit 127\nexec build/llama-server "$@"')
    (libraries := lab.folder / "libraries").mkdir()
    builds = set()
    for content in ("old", "new"):
        (libraries / "libggml.so").write_text(content)
        builds.add(launchers(f"LD_LIBRARY_PATH={libraries} ./llama-server {OWN}")[0].identity.build)
    assert len(builds) == 2


def test_a_named_build_does_not_get_the_libraries_of_the_one_that_it_replaces(lab):
    (lab.folder / "libggml.so").write_text("old")
    own = launchers(f"LD_LIBRARY_PATH={lab.folder}:/opt/cuda {SERVER}", server="build")[1]
    assert own.description.environment["LD_LIBRARY_PATH"] == "/opt/cuda"


@pytest.mark.parametrize(
    ("text", "command"),
    [
        (f"{SERVER} --port 0", "./run.sh"),
        (f'{SERVER} --port 0 "$@"', "sh run.sh"),
        (f'exec {SERVER} --port "${{1:-0}}"', "./run.sh {port}"),
        (f"nohup {SERVER} --port 0 > log 2>&1 &", "./run.sh"),
    ],
    ids=["ignores its arguments", "passes them on", "takes a port", "in the background"],
)
def test_a_script_gives_up_its_command_and_its_server_is_stopped(lab, text, command):
    write_script("run.sh", f"export GGML_FAST=1\n{text}")
    baseline, own = launchers(command)
    assert arguments(baseline) == "-m target.gguf"
    assert arguments(own) == OWN
    assert own.description.environment["GGML_FAST"] == "1"
    assert not any(is_running(entry["pid"]) for entry in lab.journal("start"))
    assert not [own for own in psutil.Process().children(True) if "-md" in own.cmdline()]


def test_a_process_that_has_no_words_for_a_moment_is_no_server(monkeypatch):
    process = psutil.Process()
    monkeypatch.setattr(process, "environ", lambda: {"LLAMA_ARG_MODEL": "target.gguf"})
    monkeypatch.setattr(process, "cmdline", list)
    assert command_if_a_server(process) is None


def test_a_scripts_server_runs_in_its_folder_and_a_change_names_the_script(lab):
    (lab.folder / "elsewhere").mkdir()
    write_script("run.sh", f"cd elsewhere\n../{PLAIN[0]} -m ../target.gguf --port 0")
    tuned = launchers("./run.sh", drafter={"name": "n", "kind": "ngram-mod", "k": "server"})[-1]
    assert tuned.target.files[0].name == "target.gguf"
    assert tuned.description.diff == "--- run.sh\n+++ run.sh\n+--spec-type ngram-mod"


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("./docker run -d -p 8080:8080 image", "that `docker` line"),
        ("./docker compose \\\n up", "that `docker` line"),
        ("./systemctl --user start llama", ".service file"),
        ("./ssh far llama-server", "on that machine"),
        ("./tmux new -d llama-server", "its command"),
        ("./s -m small.gguf &\n./s -m big.gguf", "several servers"),
        ("./vllm serve model", "starts vllm"),
    ],
)
def test_a_script_whose_server_could_not_be_stopped_is_not_run(lab, line, remedy):
    write_script("run.sh", f"touch ran\n{line.replace('./', '$PWD/')}")
    with pytest.raises(SuiteError, match=remedy):
        launchers("./run.sh")
    assert not Path("ran").exists()


def test_ssh_is_not_run_since_the_servers_over_there_cannot_be_seen(lab):
    write_script("ssh", "touch ran")
    with pytest.raises(SuiteError, match="on that machine"):
        launchers("./ssh -tt far ./restart.sh --port {port} -m target.gguf")
    assert not Path("ran").exists()


def test_what_a_script_puts_in_front_of_its_server_is_named(lab):
    write_script("taskset", 'shift 2; exec "$@"')
    write_script("run.sh", f"./taskset -c 0 {SERVER} --port 0")
    assert "taskset was left out" in findings(launchers("./run.sh")[1])["left-out"]


def test_a_long_download_is_shown_with_its_size(lab, monkeypatch):
    monkeypatch.setattr("pytest_specdec.machine.process.FIRST_NOTICE_S", 0)
    monkeypatch.setattr("pytest_specdec.machine.process.NOTICE_EVERY_S", 0)
    with Path("m.downloadInProgress").open("wb") as file:
        file.truncate(1_500_000_000)
    write_script(
        "llama-server",
        'case $1 in --*) exec build/llama-server "$@";; esac\n'
        "exec 3< m.downloadInProgress; for i in $(seq 99); do [ -e shown ] || sleep 0.05; done\n"
        'exec build/llama-server -m target.gguf "$@" 3<&-',
    )

    def say(text):
        if "downloading, 1.50 GB so far" in text:
            Path("shown").touch()

    baseline, _ = launchers("./llama-server -hf some/model", place=Place(root=Path(), say=say))
    assert Path("shown").exists()
    assert baseline.target.files[0].name == "target.gguf"


def test_a_script_that_starts_nothing_shows_its_last_words(lab, monkeypatch):
    monkeypatch.setattr("pytest_specdec.machine.process._LINGER_S", 0)
    write_script("run.sh", "# docker run -d is another way\necho error: no model here")
    with pytest.raises(SuiteError, match=r"saw it start no llama-server.*no model here"):
        launchers("./run.sh")


def test_a_build_for_another_machine_is_named(lab):
    Path("llama-server").write_bytes(b"\x7fELF of no machine")
    Path("llama-server").chmod(0o755)
    with pytest.raises(SuiteError, match=r"Can't run .*Exec format error"):
        launchers(f"./llama-server {OWN}")


def test_a_build_that_serves_in_place_of_its_help_is_refused_and_stopped(lab):
    write_script("llama-server", f'{sys.executable} -S -c "{LISTENER}"')
    with pytest.raises(BrokenBuildError, match="starts a server when it is asked for --help"):
        Build.inspect("script", lab.folder / "llama-server")
    wait_for(lambda: not is_running(int(Path("pid").read_text())), 5)


def test_a_launcher_stays_in_front_and_its_flags_are_not_the_servers(lab):
    write_script(
        "llama-server", 'case "$*" in *--help) set -- --help;; esac; build/llama-server "$@"'
    )
    baseline, _ = launchers(f"nice -n 5 ./llama-server {OWN} --port 8080 --host 0.0.0.0")
    assert " ".join(baseline.command) == (
        "nice -n 5 ./llama-server -m target.gguf --port {port} --host 127.0.0.1"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_server_that_a_daemon_started_for_us_is_counted_and_stopped():
    wrapper = ServerProcess(["sh", "-c", "sleep 60", "{port}"])
    with subprocess.Popen(
        ["sh", "-c", "read line", "--port", str(wrapper.port)], stdin=-1
    ) as stray:
        wait_for(wrapper.strays, 5)
        wrapper.stop()
        assert stray.wait(5) == -9


def test_a_server_on_another_port_is_not_waited_for(lab, monkeypatch):
    monkeypatch.setattr("pytest_specdec.engines.llamacpp.endpoint._REACH_S", 0)
    write_script(
        "run.sh",
        'case "$*" in *--help) exec build/llama-server --help;; *--list-devices) exit;; esac\n'
        "echo listening on http://127.0.0.1:9931; sleep 60",
    )
    with pytest.raises(ServerError, match=r"listens on http://127.0.0.1:9931, and not where"):
        launchers("./run.sh {port} -m target.gguf")[0].open(lambda log: None)


def test_a_service_gives_its_command_variables_and_folder(lab, monkeypatch):
    monkeypatch.setenv("HOME", str(lab.folder))
    Path("settings").write_text('# the drafter\nDRAFT="-md draft.gguf --spec-type draft-simple"\n')
    Path("units").mkdir()
    Path("units/llama.service").write_text(
        "[Service]\nWorkingDirectory=%h\nEnvironmentFile=%h/settings\nEnvironmentFile=-/no/file\n"
        'Environment="GGML_BACKEND_PATH=a b" MODEL=target\n'
        "ExecStart=%h/build/llama-server -m ${MODEL}.gguf \\\n# -c 1 \\\n  $DRAFT\nRestart=always\n"
    )
    own = launchers("units/llama.service")[1]
    assert arguments(own) == OWN
    assert own.description.environment["GGML_BACKEND_PATH"] == "a b"


def test_a_services_drop_in_replaces_its_command(lab):
    Path("llama.service").write_text("[Service]\nExecStart=old -m old.gguf\n")
    Path("llama.service.d").mkdir()
    command = f"build/llama-server {OWN}"
    Path("llama.service.d/override.conf").write_text(f"[Service]\nExecStart=\nExecStart={command}")
    assert arguments(launchers("llama.service")[1]) == OWN


def test_a_service_of_another_engine_is_refused_with_its_command(lab):
    Path("v.service").write_text("[Service]\nExecStart=/opt/bin/vllm serve model\n")
    with pytest.raises(SuiteError, match="after --: /opt/bin/vllm serve model"):
        launchers("v.service")


@pytest.mark.parametrize(
    ("kind", "file"),
    [
        ("mtp", {"nextn_predict_layers": 1}),
        ("dflash", {"architecture": "dflash"}),
        ("dspark", {"architecture": "dflash", "tensors": ["markov_w1.weight"]}),
    ],
)
def test_a_head_with_no_kind_named_is_taken_and_tuned_as_what_it_is(lab, kind, file):
    write_gguf(lab.folder / "head.gguf", **file)
    engine, (baseline, own) = engine_and_cells([*PLAIN, "-md", "head.gguf"])
    assert engine.launcher(own).kind.name == kind
    assert engine.drafters_to_try(baseline)[0]["kind"] == [kind]


@pytest.mark.parametrize(
    ("written", "remedy"),
    [
        ("mtp", "Write --spec-type draft-mtp."),
        ("mtp:n_max=3,p_min=0.5", "draft-mtp --spec-draft-n-max 3 --spec-draft-p-min 0.5."),
        ("magic", "It has: none, draft-simple,"),
    ],
)
def test_a_kind_that_the_build_spells_otherwise_comes_with_its_spelling(lab, written, remedy):
    assert remedy in findings(launchers([*PLAIN, "--spec-type", written])[1])["unknown-kind"]


def test_a_drafter_that_keeps_the_server_from_starting_is_given_as_the_cause(lab):
    lab.build(wont_start_with="--spec-type", last_words="error: unknown speculative type")
    lab.prompts(2)
    output = lab.check("--", *PLAIN, "--spec-type", "mtp")[1]
    assert "error: unknown speculative type" in output
    assert "Write --spec-type draft-mtp." in output


def test_a_switch_that_has_since_gained_a_value_is_named(lab):
    own = launchers([*DRAFTING, "--flash-attn"])[1]
    assert "Write --flash-attn [on|off|auto]." in findings(own)["no-value"]


@pytest.fixture
def fork(lab):
    Path("help.txt").write_text(
        "  -m,  --model FNAME   the model\n  -md, --model-draft FNAME   the drafter\n"
        "  --spec-type SPEC[:k=v,...]   a stage\n"
        f"{' ' * 30}types: none, draft, mtp, ngram-simple, ngram-mod\n"
        f"{' ' * 30}examples: --spec-type mtp:n_max=1\n"
    )
    write_script("ik-llama-server", "cat help.txt")
    write_gguf(lab.folder / "target.gguf", nextn_predict_layers=1)
    return "./ik-llama-server -m target.gguf --spec-type"


def test_a_stage_with_settings_is_read_and_every_setting_to_try_is_written_as_one(fork):
    command = f"{fork} mtp:n_max=3,heads=1"
    engine, (baseline, _) = engine_and_cells(command)
    _, own, *tried = launchers(command, drafter=engine.drafters_to_try(baseline)[:1])
    assert own.kind.name == "mtp"
    assert own.k_limit == 3
    assert not findings(own)
    assert arguments(tried[0]).endswith("--spec-type mtp:n_max=1,heads=1,n_min=0,p_min=0")


def test_upstreams_spelling_on_that_fork_comes_with_the_forks(fork):
    assert "Write --spec-type mtp." in findings(launchers(f"{fork} draft-mtp")[1])["unknown-kind"]


def test_a_builds_path_after_a_space_leaves_pytests_root_where_it_was(lab, tmp_path_factory):
    (tree := tmp_path_factory.mktemp("llama.cpp")).joinpath("pyproject.toml").write_text("")
    (lab.folder / "bench_cases" / "test_root.py").write_text("def test_it(): pass")
    status, output = lab.pytest(
        "--specdec-server", str(tree), "-k", "test_it", "--co", "-p", "no:xdist"
    )
    assert f"rootdir: {lab.folder}" in output
    assert status == 0


def test_a_service_is_split_as_systemd_splits_it(lab, monkeypatch):
    monkeypatch.setenv("HOME", str(lab.folder))
    unit = Path("share/systemd/user/llama.service")
    edits = Path(".config/systemd/user/llama.service.d")
    for folder in (unit.parent, edits):
        folder.mkdir(parents=True)
    unit.write_text("[Service]\nExecStart=old\n")
    start = r"""server -ot blk\.\d+=CPU -a %n --x "a \"b\"" c\sd $$1"""
    (edits / "override.conf").write_text(f"[Service]\nExecStart=\nExecStart={start}\n")
    words = ["server", "-ot", r"blk\.\d+=CPU", "-a", "llama.service", "--x", 'a "b"', "c d", "$1"]
    assert unit_command(unit).words == words


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("llama.container", "[Container]\nImage=llama.cpp"),
        ("llama@.service", "[Service]\nExecStart=server -m %i.gguf"),
        ("llama.service", "[Service]\nExecStart=server -a \\x41"),
    ],
)
def test_a_form_that_we_cannot_read_exactly_points_to_running(lab, name, text):
    Path(name).write_text(text)
    with pytest.raises(SuiteError, match="check --running"):
        launchers(name)


def test_faked_acceptance_is_lossy_by_design(lab):
    assert "lossy-by-design" in findings(launchers([*DRAFTING, "--spec-synth-len", "3"])[1])
