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
MODELS = {"SmolLM2-1.7B-Q8_0.gguf": "1.7B", "SmolLM2-135M-Q8_0.gguf": "135M"}
COMMAND = "llama-server -m {} -md {} --spec-type draft-simple -c 4096 -np 1 --temp 0".format(
    *MODELS
)


def measure():
    build = find_build(SERVER, Path.cwd())
    with tempfile.TemporaryDirectory() as folder:
        files = [smol_file(size, "Q8_0") for size in MODELS.values()]
        for name, file in zip(MODELS, files, strict=True):
            Path(folder, name).symlink_to(file)
        words = ["check", "--prompts", "edit-and-prose", "--max-tokens", "64", "--out", "example"]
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
        for place in (folder, build.binary.parent, *(file.parent for file in files)):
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
