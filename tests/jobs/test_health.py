"""The health campaign, on faults of state that the stand-in is given."""

import pytest

from tests.support.lab import CELL, DRAFTER, DRAFTING

pytestmark = pytest.mark.sequence
WORDS = ["--health", "--", *DRAFTING, "-c", "512"]


def depth_covered(cell):
    return cell["health"]["evidence"][0]["smallest"]


@pytest.mark.slow
def test_a_sound_server_has_no_finding_as_deep_as_the_suites_context(lab):
    lab.suite(decoding="ctx = 2048")
    assert lab.pytest("-m", "health")[0] == 0
    assert lab.cells()[CELL]["findings"] == []
    assert 2000 < depth_covered(lab.cells()[CELL]) < 2048


def test_the_probes_go_as_deep_as_asked_and_name_a_sleep_that_is_too_long(lab):
    words = [*DRAFTING, "-c", 8192, "--sleep-idle-seconds", 600]
    output = lab.check("--health", "--depth", 1500, "--", *words)[1]
    assert depth_covered(lab.own()) == 1500
    assert "The budget didn't cover sleep. Raise it" in output
    assert lab.own()["health"]["verdict"] == "unproven"


def test_a_server_is_not_called_sound_without_its_probes(lab):
    output = lab.check("--budget", "0.001s", *WORDS)[1]
    assert "not every probe ran" in output
    assert lab.own()["health"]["verdict"] == "unproven"


@pytest.mark.whole_sequence
@pytest.mark.slow
def test_a_fault_that_takes_two_stresses_is_cut_down_to_those_two(lab):
    lab.build(spoiled_by=["grammar", "stop"])
    status, output = lab.check(*WORDS)
    assert (status, lab.kinds()) == (1, ["history"])
    script = next(lab.out.rglob("history.sh")).read_text()
    assert "grammar" in script
    assert '"stop"' in script
    assert script.count("n_predict") <= 4
    assert "history.sh" in output


def test_a_fault_that_the_baseline_shares_is_not_blamed_on_speculation(lab):
    lab.build(spoiled_by=["grammar"], spoils_all=True)
    assert (lab.check("--budget", "4s", *WORDS)[0], set(lab.kinds()) - {"unprobed"}) == (0, set())
    assert lab.own()["health"]["verdict"] != "fault"


@pytest.mark.parametrize(
    ("truth", "kind"),
    [({"collapses": True}, "acceptance-collapse"), ({"leaks_mib": 2}, "memory-growth")],
)
@pytest.mark.slow
def test_a_fault_of_state_is_named(lab, truth, kind):
    lab.build(agreement=0.9, spread=0, **truth)
    assert (lab.check(*WORDS)[0], lab.kinds()) == (1, [kind])


@pytest.mark.slow
def test_the_gate_reports_a_finding_that_only_the_new_build_has(lab):
    lab.suite(DRAFTER, "[gate]\nhealth = true\nlaunches = 2", decoding="max_tokens = 32\nctx = 512")
    cell = lab.gate("build", server=lab.build("leaky", leaks_mib=1))[CELL]
    assert (cell["verdict"], [f["kind"] for f in cell["findings"]]) == (
        "regressed",
        ["memory-growth"],
    )
    assert cell["old_alpha"] == cell["new_alpha"] > 0


def test_a_gate_that_is_interrupted_in_its_sequence_clears_no_cell(lab, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("pytest_specdec.measure.sequence.moves.Moves._turns", interrupted)
    lab.suite(DRAFTER, "[gate]\nlaunches = 2")
    status, output = lab.specdec("gate", "--health", "--against", "build", "--out", lab.out)
    assert status == 130
    assert "Ship" not in output
    assert {cell["verdict"] for cell in lab.read("gate.json")["cells"]} == {"inconclusive"}
