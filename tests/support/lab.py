"""A folder with models, prompts, builds and a suite, and the ways to run it."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import gguf
import numpy as np
import psutil
import pytest
import statsmodels.regression.linear_model  # noqa: F401  (once, and not in every fork)
from click.testing import CliRunner

from pytest_specdec.cli import main
from pytest_specdec.engines.llamacpp.client import Client
from pytest_specdec.jobs.job import Options, open_job
from pytest_specdec.jobs.publish import conclude_run
from pytest_specdec.jobs.selected_cells import measure_all
from pytest_specdec.machine.process import ServerProcess
from pytest_specdec.suite import cells_of, load_suite
from tests.support.standin import help_text

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT / "tests" / "data" / "samples"
DRAFTER = '[[target.drafter]]\nname = "small"\nmodel = "draft.gguf"\n'
NGRAM = '[[target.drafter]]\nname = "ngram"\nkind = "ngram-simple"\n'
CELL, SOLO = "t-small-k3", "t-solo"
PLAIN = ["build/llama-server", "-m", "target.gguf"]
DRAFTING = [*PLAIN, "-md", "draft.gguf", "--spec-type", "draft-simple"]


def write_gguf(path, architecture="llama", vocabulary=300, tensors=("weight",), **numbers):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(Path(path).name)
    for key, value in ({"context_length": 4096, "block_count": 2} | numbers).items():
        writer.add_uint32(f"{architecture}.{key.replace('__', '.')}", value)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([f"t{index}" for index in range(vocabulary)])
    writer.add_token_types([3] * 40 + [1] * (vocabulary - 40))
    writer.add_chat_template("{{ messages }}")
    for name in tensors:
        writer.add_tensor(name, np.ones((8, 32), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def write_program(folder, module, settings):
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "llama-server"
    path.write_text(
        f"#!{sys.executable}\nimport sys\nsys.path.insert(0, {str(ROOT)!r})\n"
        f"from tests.support.{module} import main\nmain({settings!r})\n"
    )
    path.chmod(0o755)
    return path


def write_standin(folder, module="standin", **truth):
    """The shell gives the answers that never change, in a tenth of Python's time."""
    path = write_program(folder, module, truth)
    listed = "\n  ".join(["Available devices:", *truth.get("devices", [])])
    if os.name == "nt":
        return as_batch_file(path, {"--help": help_text(truth), "--list-devices": listed})
    devices = shlex.quote(listed)
    shown, status = shlex.quote(help_text(truth)), truth.get("help_status", 0)
    shell = (
        f'case "$1" in\n--help) printf %s {shown}; exit {status};;\n'
        f"--list-devices) echo {devices}; exit;;\nesac\n"
        f'exec {shlex.quote(sys.executable)} -S "$0" "$@"\n'
    )
    # To Python, the shell's part is a string.
    path.write_text(f'#!/bin/sh\n""":"\n{shell}"""\n{path.read_text()}')
    return path


def as_batch_file(program, answers):
    """Windows runs no #! line."""
    lines = ["@echo off"]
    for flag, text in answers.items():
        program.with_name(flag).write_text(text, "utf-8")
        lines += [f'if "%~1"=="{flag}" (', f'type "%~dp0{flag}"', "exit /b 0", ")"]
    lines.append(f'"{sys.executable}" -S -X utf8 "%~dp0standin.py" %*\n')
    program.replace(program.with_name("standin.py"))
    program.with_suffix(".bat").write_text("\n".join(lines), "utf-8")
    return program.with_suffix(".bat")


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


@contextmanager
def serving(*command):
    """A server that the user started. Gives its URL."""
    process = ServerProcess([*map(str, command), "--host", "127.0.0.1"])
    try:
        process.wait_until(Client(process.port).is_healthy, 600, print)
        yield f"http://127.0.0.1:{process.port}"
    finally:
        process.stop()


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def forked(main, arguments):
    """The exit status and the output."""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as output:
        if not (pid := os.fork()):
            status = 99
            try:
                for descriptor in (1, 2):
                    os.dup2(output.fileno(), descriptor)
                sys.stdout, sys.stderr = (os.fdopen(d, "w", 1, closefd=False) for d in (1, 2))
                status = int(main(arguments))
            finally:
                sys.stdout.flush()
                os._exit(status)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        output.seek(0)
        return status, output.read()


def flat(text):
    return " ".join(text.split())


class Lab:
    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        write_gguf(folder / "target.gguf")
        write_gguf(folder / "draft.gguf")
        (folder / "bench_cases").mkdir()
        for path in (ROOT / "bench_cases").glob("*.py"):
            (folder / "bench_cases" / path.name).write_bytes(path.read_bytes())
        self.build()
        self.prompts(12)
        self.suite()

    def build(self, name="build", **truth):
        return str(write_standin(self.folder / name, **truth))

    def faults(self, **faults):
        (self.folder / "build" / "faults.json").write_text(json.dumps(faults))

    def prompts(self, count, *extra):
        domains = ("math", "code", "chat")
        rows = [
            {"id": f"p{i}", "prompt": f"question <{i}>", "domain": domains[i % 3]}
            for i in range(count)
        ]
        (self.folder / "prompts.jsonl").write_text(
            "".join(json.dumps(r) + "\n" for r in [*rows, *extra])
        )

    def suite(
        self,
        drafters=DRAFTER,
        tables="",
        target='model = "target.gguf"',
        decoding="max_tokens = 48",
    ):
        (self.folder / "specdec.toml").write_text(
            f'name = "lab"\nserver = "build"\n[decoding]\n{decoding}\n'
            '[prompts]\nsets = "prompts.jsonl"\n'
            f'{tables}\n[[target]]\nname = "t"\n{target}\n{drafters}'
        )

    def run(self, *campaigns, **options):
        """In this process. Returns summary.json's cells by id."""
        suite = load_suite(str(self.folder / "specdec.toml"))
        options = Options(**{"root": self.folder, "out": self.out, "detail": True} | options)
        cells = [cell for campaign in campaigns or ["final"] for cell in cells_of(suite, campaign)]
        with open_job(suite, options) as job:
            measure_all(cells, job, announce=True)
            _, self.printed = conclude_run(suite, options)
        return self.cells()

    def check(self, *arguments, command="check", in_full=True):
        """The exit status, and the output on one line. `in_full` is -v without its log."""
        given = ["--prompts", "prompts.jsonl"] * ("--prompts" not in arguments)
        given += ["--max-tokens", 48] * ("--max-tokens" not in arguments)
        with patch("pytest_specdec.cli.common.is_verbose", return_value=in_full):
            status, self.printed = self.specdec(command, "--out", self.out, *given, *arguments)
        return status, flat(self.printed)

    def own(self):
        """The cell of the user's own setting."""
        return next(cell for name, cell in self.cells().items() if name.endswith("-own"))

    def kinds(self):
        return [finding["kind"] for finding in self.own()["findings"]]

    def everything_stored(self):
        files = (path for path in self.out.rglob("*") if path.is_file())
        return "".join(path.read_text("utf-8", errors="replace") for path in files)

    def gate(self, against, **options):
        self.run("regression", against=str(against), **options)
        return {cell["id"]: cell for cell in self.read("gate.json")["cells"]}

    def read(self, name):
        def refuse(constant):
            raise AssertionError(f"{constant} is not JSON")

        return json.loads((self.out / name).read_text("utf-8"), parse_constant=refuse)

    def cells(self):
        return {cell["id"]: cell for cell in self.read("summary.json")["cells"]}

    def journal(self, event, build="build"):
        path = self.folder / build / "journal.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [entry for entry in map(json.loads, lines) if entry["event"] == event]

    def start_pytest(self, *arguments, **settings):
        command = [
            sys.executable,
            "-m",
            "pytest",
            "bench_cases",
            f"--specdec-out={self.out}",
            *arguments,
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(command, cwd=self.folder, **pipes, **settings)

    def pytest(self, *arguments):
        """In a copy of this process, which has the slow imports behind it."""
        return forked(pytest.main, ["bench_cases", f"--specdec-out={self.out}", *arguments])

    def pytest_anew(self, *arguments, **settings):
        process = self.start_pytest(*arguments, **settings)
        output = process.communicate(timeout=600)[0]
        return process.returncode, output

    def specdec(self, *arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        return result.exit_code, result.output
