"""Results are their owner's alone, and git ignores them. The user's own files are left be."""

import os
import shutil
import subprocess

import pytest

from pytest_specdec.store import LocalFiles
from tests.support.lab import DRAFTING, ROOT

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Windows has no modes")


@pytest.fixture(autouse=True)
def repository(lab):
    earlier = os.umask(0o022)
    subprocess.run(["git", "init", "-q"], cwd=lab.folder, check=True)
    lab.prompts(4)
    yield
    os.umask(earlier)


def seen_by_git(lab):
    command = ["git", "ls-files", "--others", "--exclude-standard", "--exclude=build/"]
    return set(subprocess.check_output(command, cwd=lab.folder, text=True).splitlines())


def open_to_others(*paths):
    return [path for path in paths if path.stat().st_mode & 0o077]


def test_a_new_folder_is_closed_and_its_baseline_is_not(lab):
    before = seen_by_git(lab)
    lab.pytest("-m", "final", "-p", "no:cacheprovider")
    lab.specdec("baseline", lab.out, "saved")
    lab.specdec("compare", lab.out, lab.out, "--out", "compared")
    assert not open_to_others(lab.out, *lab.out.rglob("*"), lab.folder / "compared/compare.html")
    added = {name for name in seen_by_git(lab) - before if "__pycache__" not in name}
    assert added == {"saved/baseline.json"}
    assert open_to_others(lab.folder / "saved" / "baseline.json")


def test_in_a_folder_of_the_users_only_our_files_are_closed(lab):
    lab.folder.chmod(0o755)
    (lab.folder / "figures").mkdir()
    (lab.folder / "figures" / "mine.png").touch()
    (lab.folder / ".gitignore").write_text("*.o")
    theirs = {path: path.stat().st_mode for path in (lab.folder, *lab.folder.rglob("*"))}
    before, lab.out = seen_by_git(lab), lab.folder
    for _ in range(2):
        lab.check("--", *DRAFTING)
    ours = {path for path in lab.folder.rglob("*") if path.parent.name != "build"} - set(theirs)
    assert lab.folder / "share.md" in ours
    assert not open_to_others(*ours)
    assert {path: path.stat().st_mode for path in theirs} == theirs
    assert seen_by_git(lab) == before
    assert (lab.folder / ".gitignore").read_text() == "*.o"


@pytest.mark.parametrize("theirs", [[], ["notes.txt"]])
def test_a_folder_of_an_earlier_release_is_closed_when_it_is_written_to(lab, theirs):
    before = seen_by_git(lab)
    shutil.copytree(ROOT / "tests" / "data" / "cf9fad3" / "check", lab.out)
    for name in theirs:
        (lab.out / name).touch()
    assert lab.specdec("report", lab.out)[0] == 0
    files = (path for path in lab.out.rglob("*") if path.is_file())
    assert [path.name for path in open_to_others(*files)] == theirs
    assert seen_by_git(lab) - before == {f"out/{name}" for name in theirs}


def test_a_folder_whose_name_is_a_pattern_hides_nothing_else(lab):
    for name in ("a*", "ab"):
        (lab.folder / name).mkdir()
    (lab.folder / "ab" / "report.md").touch()
    before = seen_by_git(lab)
    LocalFiles(lab.folder / "a*").write("report.md", b"")
    assert seen_by_git(lab) == before


def test_a_file_of_the_users_with_one_of_our_names_is_not_replaced(lab):
    lab.out = lab.folder
    (lab.folder / "report.md").write_text("mine")
    for _ in range(2):
        status, output = lab.check("--", *DRAFTING)
        assert status == 4
        assert "report.md is not from a run of ours" in output
    assert (lab.folder / "report.md").read_text() == "mine"
