"""Render reports/example and the README's first screen: python -m scripts.example_report

With --measure, it first runs `specdec check` anew, on SPECDEC_TEST_SERVER.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from pytest_specdec.engines.llamacpp.locate import find_build
from pytest_specdec.jobs.publish import publish
from pytest_specdec.report.answers.ranking import answers
from pytest_specdec.report.render.terminal import as_text
from scripts.common import SERVER, smol_file
from tests.support.browser import opened
from tests.support.lab import ROOT

EXAMPLE, README = ROOT / "reports" / "example", ROOT / "README.md"
COMMAND = (
    "llama-server -m SmolLM2-360M-Q8_0.gguf -c 4096 -np 1 --temp 0 --spec-type ngram-simple "
    "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 8"
)


def measure():
    build = find_build(SERVER, Path.cwd())
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "SmolLM2-360M-Q8_0.gguf").symlink_to(model := smol_file("360M", "Q8_0"))
        words = ["check", "--prompts", "edit-and-prose", "--max-tokens", "128", "--out", "example"]
        words += ["--", *COMMAND.split()]
        environment = os.environ | {"PATH": f"{build.binary.parent}:{os.environ['PATH']}"}
        program = [sys.executable, "-m", "pytest_specdec"]
        subprocess.run([*program, *words], cwd=folder, env=environment, check=True)
        shutil.rmtree(EXAMPLE)
        for part in ("cells", "runs"):
            shutil.copytree(Path(folder, "example", part), EXAMPLE / part)
    # The records are committed, so they name files and not where those lay.
    for path in (path for path in EXAMPLE.rglob("*") if path.is_file()):
        text = path.read_text("utf-8")
        for place in (folder, model.parent, build.binary.parent):
            text = text.replace(f"{place}/", "").replace(str(place), ".")
        path.write_text(text, "utf-8")


def rendered(folder):
    """Writes its reports, and gives its first screen."""
    return as_text(answers(publish(folder))[0]) + "\n"


def main():
    if "--measure" in sys.argv:
        measure()
    with tempfile.TemporaryDirectory() as folder:  # results hide themselves from git
        screen = rendered(copy := shutil.copytree(EXAMPLE, Path(folder, "example")))
        shutil.copytree(copy, EXAMPLE, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    text = re.sub(r"(?s)(?<=```text\n).*?(?=```)", lambda _: screen, README.read_text("utf-8"))
    README.write_text(text, "utf-8")
    with opened(EXAMPLE / "report.html", width=960, height=900) as (shown, _):
        shown.screenshot(path=EXAMPLE / "report.png")


if __name__ == "__main__":
    main()
