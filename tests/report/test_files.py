import csv
import json
import re
import shutil
from html.parser import HTMLParser

import pytest

from pytest_specdec.report.tables.table import Estimate, as_terminal, table
from tests.support.lab import DRAFTER, ROOT
from tests.support.standin import WRONG

pytestmark = pytest.mark.figures

HOSTILE = "=<img src=x>|$a_{\\[l](u)`&%"


def derived_files(folder):
    names = [*folder.glob("*.*"), *folder.glob("tables/*"), *folder.glob("figures/*")]
    return {path.relative_to(folder): path.read_bytes() for path in names if path.name[0] != "."}


def test_report_rebuilds_everything_from_the_records_alone(lab):
    lab.suite(DRAFTER + "p_min = [0, 0.4]", "[ksweep]\nk = [2, 4]")
    lab.run("final", "curves", "ksweep")
    before = derived_files(lab.out)
    for name in before:
        (lab.out / name).unlink()
    for name in ("build", "bench_cases"):
        shutil.rmtree(lab.folder / name)
    assert lab.specdec("report", lab.out)[0] == 0
    assert derived_files(lab.out) == before
    tables = (
        "configurations",
        "acceptance",
        "speedup",
        "target_quant",
        "draft_quant",
        "break_even",
        "p_min",
    )
    figures = ("acceptance_by_position", "speedup_vs_alpha", "break_even_vs_k", "acceptance_by_k")
    wanted = {f"tables/{t}.{end}" for t in tables for end in ("csv", "md", "tex")}
    assert wanted | {f"figures/{name}.png" for name in figures} <= set(map(str, before))


def test_the_page_opens_on_the_answer_and_needs_nothing_else(lab):
    lab.build(ms_per_k=10.0, round_ms=10.0)
    lab.suite(DRAFTER + "k = [2, 12]")
    lab.run()
    page = (lab.out / "report.html").read_text()
    headings = re.findall(r"<h2[^>]*>(.*?)</h2>", page)
    assert headings[0].startswith("t-small-k2 pays: it saves")
    assert headings[1:] == ["Why", "Details", "What the words mean"]
    answer = page.partition('id="tables"')[0]
    assert "<table" not in answer
    assert "<td>all</td><td>t-small-k2</td>" in page
    assert "--spec-draft-n-max 2" in re.sub("</?span>", "", answer)
    assert all(source.startswith("data:") for source in re.findall(r'src="([^"]*)"', page))
    links = re.findall(r'<a href="([^"#]+)"', page)
    assert {"summary.json", "share.md"} <= set(links)
    assert all((lab.out / link).exists() for link in links)


def test_users_text_stays_text(lab):
    lab.build(swaps={"5": WRONG}, says="<script>\x1b[2J")
    lab.prompts(
        0,
        *({"id": f"{HOSTILE}{i}", "prompt": f"q{i}", "domain": HOSTILE[i % 2 :]} for i in range(6)),
    )
    lab.suite(DRAFTER.replace('"small"', json.dumps(f"../{HOSTILE}")))
    lab.run()
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes).get("src")))
    parser.feed((lab.out / "report.html").read_text())
    assert ("img", "x") not in tags
    assert tags.count(("script", None)) == 1  # the page's own
    markdown = re.sub(r"(?s)```.*?```", "", (lab.out / "report.md").read_text())
    assert not re.search(r"<img|<script|\[l\]\(u\)", markdown)
    rows = (lab.out / "tables" / "speedup.md").read_text().splitlines()[:4]
    assert len({len(re.findall(r"(?<!\\)\|", row)) for row in rows}) == 1
    with (lab.out / "tables" / "break_even.csv").open() as file:
        assert f"'{HOSTILE}" in [row["domain"] for row in csv.DictReader(file)]
    assert r"\$a\_\{\textbackslash{}" in (lab.out / "tables" / "speedup.tex").read_text()
    assert "\x1b" not in lab.printed
    assert all(re.fullmatch(r"[\w.-]+", path.name) for path in (lab.out / "runs").iterdir())


def test_a_lossy_drafter_is_never_the_answer(lab):
    lab.build(swaps={"5": WRONG})
    lab.run()
    assert "No drafter can be recommended" in (lab.out / "report.md").read_text()


def test_cells_that_left_the_suite_leave_the_report(lab):
    lab.suite(DRAFTER + "p_min = [0, 0.4]")
    lab.run()
    (lab.out / "tables" / "mine.csv").write_text("kept")
    lab.suite("")
    assert list(lab.run()) == ["t-solo"]
    assert not (lab.out / "tables" / "p_min.csv").exists()
    assert (lab.out / "tables" / "mine.csv").read_text() == "kept"


def test_a_long_name_wraps_to_keep_100_columns():
    columns = [("cell", "", str), ("speedup", ".2f", lambda _: Estimate(1.5, (1.4, 1.6)))]
    lines = as_terminal(table("", "", ["x" * 170], columns)).splitlines()
    assert (max(map(len, lines)), "".join(lines).count("x")) == (100, 170)


def test_a_folder_without_results_is_told(lab):
    status, output = lab.specdec("report", lab.folder / "build")
    assert status == 4
    assert "holds no results" in output


def test_the_committed_example_of_format_1_opens_whole(lab):
    shutil.copytree(ROOT / "tests" / "data" / "format1" / "real", lab.out)
    stored = lab.cells()
    assert lab.specdec("report", lab.out)[0] == 0
    keys = ("status", "n", "draft_n_accepted", "lossless")
    for name, cell in lab.cells().items():
        assert [cell[key] for key in keys] == [stored[name][key] for key in keys]
        assert round(cell["tok_per_s"], 6) == round(stored[name]["tok_per_s"], 6)
    assert len(stored) == len(lab.cells()) == 6
