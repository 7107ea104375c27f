"""The manual's links, commands, snippets and tables agree with the code."""

import ast
import re
import shlex
import shutil
import tomllib
from pathlib import Path

import click
import pytest

from pytest_specdec.cli import main
from pytest_specdec.suite import parse_suite, schema
from scripts.example_report import EXAMPLE, rendered
from scripts.reference import PAGE, reference
from tests.jobs.test_log import LOADING, requests
from tests.support.lab import ROOT, forked, write_gguf

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


TUTORIALS = sorted((ROOT / "docs").glob("tutorial-*.md"))


def text_of(name):
    return (ROOT / "docs" / f"{name}.md").read_text()


def snippets(text, language):
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


def commands(text):
    lines = (line for block in snippets(text, "sh") for line in block.splitlines())
    return [shlex.split(line) for line in lines if line.startswith(("specdec ", "pytest "))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere_and_snippets_are_valid(page, pytestconfig):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    for snippet in snippets(text, "toml"):
        assert parse_suite(tomllib.loads(snippet), ROOT, page.name).target
    for snippet in snippets(text, "python"):
        assert ast.parse(snippet).body
    for program, *words in commands(text):
        command = main
        while program == "specdec" and isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        if program == "specdec":
            with click.Context(main) as root:
                command.make_context(command.name, words, root)
        else:
            assert not pytestconfig._parser.parse_known_and_unknown_args(words)[1]


def test_the_reference_is_up_to_date():
    assert PAGE.read_text() == reference()


def test_every_suite_key_is_described():
    text = "".join(map(text_of, ("suites", "gate", "workloads")))
    tables = [*schema.Table.__subclasses__(), schema.Workload]
    keys = {key for table in tables for key in table.model_fields}
    assert {key for key in keys if not re.search(rf"[`\[.]{key}[`\]]", text)} == set()


def test_troubleshooting_quotes_real_messages():
    trees = [ast.parse(path.read_text()) for path in (ROOT / "pytest_specdec").rglob("*.py")]
    nodes = (node for tree in trees for node in ast.walk(tree))
    said = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    quoted = re.findall(r"(?m)^\| `([^`]*)` \|", text_of("troubleshooting"))
    assert quoted
    assert [words for words in quoted if words not in said] == []


@pytest.fixture
def newcomer(lab, monkeypatch):
    """An empty project with a model, and stand-ins in place of every download."""
    monkeypatch.setenv("PATH", str(lab.folder / "build"), prepend=":")
    write_gguf(lab.folder / "model.gguf", nextn_predict_layers=1)
    for name in ("old", "new", "9222", "8646"):
        lab.build(name)
    lab.build("7126", round_ms=10.0)
    conda = "pytest_specdec.engines.llamacpp.conda"
    monkeypatch.setattr(f"{conda}.install", lambda version: lab.folder / str(version))
    monkeypatch.setattr(f"{conda}.versions", lambda: [7126, 8646, 9222])
    # The stand-in is a script, which isn't run beside a server of the user's.
    monkeypatch.setattr(
        "pytest_specdec.machine.running_servers.name_of_a_users_server", lambda: None
    )
    shipped = shutil.copytree(ROOT / "fixtures", lab.folder / "shipped")
    (shipped / "default.toml").write_text(with_local_models((shipped / "default.toml").read_text()))
    for module in ("suite.files", "cli.project"):
        monkeypatch.setattr(f"pytest_specdec.{module}.FIXTURES", shipped)
    Path("server.log").write_text("\n".join([*LOADING, *requests(2)]))
    Path("prompts.jsonl").rename("traffic.jsonl")
    Path("specdec.toml").unlink()
    shutil.rmtree("bench_cases")
    return lab


def with_local_models(suite):
    return re.sub(r'hf:[^"]*', Path("model.gguf").absolute().as_posix(), suite)


@pytest.mark.parametrize("page", [PAGES[0], *TUTORIALS], ids=lambda page: page.stem)
def test_a_page_runs_as_it_is_written(newcomer, start, page):
    """In its order. Only the budget of `tune` is cut, and the recorder has tests of its own."""
    text = page.read_text()
    if "--running" in text:
        start("llama-server", "-m", "model.gguf", "-c", 4096, "--spec-type", "ngram-simple")
    for program, *words in commands(text):
        if program == "pytest":
            status, output = forked(pytest.main, words)
        elif words[0] != "record":
            short = ["--budget", "2s"] * (words[0] == "tune")
            status, output = newcomer.specdec(words[0], *short, *words[1:])
        assert status == 0, output
        for suite in snippets(text, "toml") if words == ["init"] else ():
            Path("specdec.toml").write_text(with_local_models(suite))
    for snippet in snippets(text, "python"):
        exec(snippet, {})
    for path in re.findall(r"`(reports/[\w/.]+)`", text):
        assert Path(path).exists()


@pytest.mark.figures
def test_the_example_is_what_todays_code_makes_of_its_records(tmp_path):
    """To mend it, run `python -m scripts.example_report`."""
    copy = shutil.copytree(EXAMPLE, tmp_path / "example")
    first_screen = rendered(copy)

    def without_pictures(folder):
        return re.sub(r"base64,[^\"]*", "", (folder / "report.html").read_text())

    assert without_pictures(copy) == without_pictures(EXAMPLE)
    assert snippets(PAGES[0].read_text(), "text") == [first_screen]


def test_the_ci_tutorials_comment_is_about_the_new_build_alone(lab):
    lab.prompts(4)
    lab.build("old", loops_on="<1")
    lab.suite(decoding="max_tokens = 96")
    lab.run(server="old")
    assert "loop" in (lab.out / "ci" / "comment.md").read_text()
    lab.specdec("baseline", lab.out, "specdec-baseline")
    lab.gate("specdec-baseline", budget=1)
    assert "loop" not in (lab.out / "ci" / "comment.md").read_text()
    assert all(name.startswith("regression/") for name in lab.read("ci/bencher.json"))
