"""Every setting takes effect, or is refused. What the report says ran is what ran."""

import pytest

from pytest_specdec.errors import SuiteError
from pytest_specdec.jobs.job import Options
from pytest_specdec.suite import cells_of, load_suite
from tests.support.lab import CELL, DRAFTER, NGRAM, SOLO, flat, write_gguf

TARGET = 'model = "target.gguf"\n'


def commands(lab):
    return [" ".join(start["arguments"]) for start in lab.journal("start")]


def ids(lab):
    return [cell.id for cell in cells_of(load_suite("specdec.toml"), "final")]


@pytest.mark.parametrize(
    ("target", "drafter", "message"),
    [
        ("--spec-type draft-mtp", "", "make the baseline draft"),
        ("--spec-default", "", "make the baseline draft"),
        ("--model-draft draft.gguf", "", "make the baseline draft"),
        ("--temp 0.6 -c 32768", "", "set `temperature`"),
        ("--top_k 3", "", "set `top_k`"),
        ("-n 9", "", "set `max_tokens`"),
        ("--repeat-penalty 1.1", "", "override --repeat-penalty"),
        ("-m draft.gguf", "", "replace the target"),
        ("--spec-draft-n-max 8", "", "k is 3"),
        ("", "--draft-p-min 0.5", "p_min is 0.1"),
        ("", "-md target.gguf", "replace the drafter's"),
    ],
)
def test_an_argument_that_couldnt_take_effect_is_refused(lab, target, drafter, message):
    lab.suite(f'{DRAFTER}p_min = 0.1\nargs = "{drafter}"', target=f'{TARGET}args = "{target}"')
    with pytest.raises(SuiteError, match=message):
        lab.run()
    assert (lab.journal("start"), lab.specdec("doctor")[0]) == ([], 1)


def test_a_baseline_that_drafts_for_any_reason_fails_with_its_cells(lab):
    lab.build(always_drafts="draft-mtp")
    assert all("the baseline drafts" in cell["reason"] for cell in lab.run().values())
    assert "the baseline drafts" in flat(lab.specdec("doctor")[1])


def test_the_report_gives_the_context_and_threads_that_ran(lab):
    lab.suite(target=TARGET + 'args = "-c 32768 -t 7 --temp 0"')
    assert lab.run()[CELL]["ctx"] == 32768
    report = (lab.out / "report.md").read_text()
    assert "ctx 32768" in report
    assert "ctx 2048" not in report
    assert "7 threads" in report


def test_k_in_a_drafters_arguments_is_its_k(lab):
    lab.suite(DRAFTER + 'args = "--spec-draft-n-max 8"')
    assert lab.run()["t-small-k8"]["k_effective"] == 8


@pytest.mark.parametrize(
    "written",
    [
        'kind = "ngram-mod,draft-dflash"',
        'kind = "dflash, ngram-mod"',
        'kind = ["ngram-mod", "dflash", "ngram-mod"]',
        'kind = "dflash"\nargs = "--spec-type ngram-mod"',
    ],
)
def test_a_chain_is_a_set_and_each_member_gets_its_flags(lab, written):
    write_gguf(lab.folder / "draft.gguf", "dflash")
    lab.suite(f"{DRAFTER}{written}\nngram_k = 48\n" if "args" not in written else DRAFTER + written)
    assert lab.run()[CELL]["kind"] == "dflash,ngram-mod"
    own = 3 if "args" in written else 48
    assert commands(lab)[1].count("--spec-type") == 1
    assert "--spec-type draft-dflash,ngram-mod --spec-draft-n-max 3 " in commands(lab)[1]
    assert f"--spec-draft-p-min 0 --spec-ngram-mod-n-max {own} " in commands(lab)[1]
    assert lab.specdec("doctor")[0] == 0


def test_a_newer_kind_of_head_needs_a_model(lab):
    for kind in ("draft-dflash2", "draft-lilicorr"):
        lab.suite(f'[[target.drafter]]\nname = "new"\nkind = "{kind}"')
        with pytest.raises(SuiteError, match="needs a `model`"):
            ids(lab)


def test_a_drafters_argument_that_changes_the_target_gets_a_matching_baseline(lab):
    lab.suite(DRAFTER + 'args = "-ctk q8_0 -ctkd q4_0"\n' + NGRAM)
    assert list(lab.run()) == [SOLO, "t-ngram-k3", "t-ctk_q8_0-solo", CELL]
    matching = commands(lab)[2]
    assert "-ctk q8_0" in matching
    assert "-ctkd" not in matching
    assert "-md" not in matching


def test_any_flag_can_be_an_axis(lab):
    vary = 'vary = { "--spec-draft-n-min" = [0, 1], "--no-mmap" = [true, false] }\n'
    lab.suite(DRAFTER + vary, target=TARGET + 'vary = { "-ctk" = ["f16", "q8_0"] }')
    lab.prompts(2)
    cells = lab.run()
    name = "t-ctk_q8_0-no-mmap_true-small-k3-spec-draft-n-min_1"
    assert cells[name]["vary"] == {"-ctk": "q8_0", "--no-mmap": "true", "--spec-draft-n-min": "1"}
    assert sum(cell["drafter"] is not None for cell in cells.values()) == 8
    with_both = [line for line in commands(lab) if "-ctk q8_0 --no-mmap" in line]
    assert ["-md" in line for line in with_both] == [False, True, True]
    assert "-ctk" in (lab.out / "tables" / "speedup.csv").read_text().partition("\n")[0]


def test_a_threshold_that_lets_nothing_through_is_no_failure(lab):
    lab.build(no_drafts=True)
    lab.suite(DRAFTER + 'kind = "dspark"\np_min = 0.6')
    assert lab.run()[f"{CELL}-p0.6"]["status"] == "ok"
    assert "its threshold let no draft through" in flat(lab.printed)


def test_a_lookup_without_effect_is_told(lab):
    lab.suite(DRAFTER + "lookup = 4")
    lab.run()
    assert "`lookup` has no effect" in lab.printed


@pytest.mark.parametrize(
    ("written", "words"),
    [
        (r"-ot blk\.\d+\.ffn=CPU", ["-ot", r"blk\.\d+\.ffn=CPU"]),
        (r'--lora "C:\my models\a.gguf"', ["--lora", r"C:\my models\a.gguf"]),
        (r'--chat-template-kwargs "{\"a\": 1}"', ["--chat-template-kwargs", '{"a": 1}']),
    ],
)
def test_backslashes_stay(lab, written, words):
    lab.suite(target=f"{TARGET}args = '{written}'")
    assert list(load_suite("specdec.toml").target[0].args) == words


@pytest.mark.parametrize(
    ("args", "unpinned"),
    [("--fit on", {"-ngl", "-ngld"}), ("--rpc 127.0.0.1:1", {"-dev", "-devd"})],
)
def test_pins_give_way_to_fit_and_rpc(lab, args, unpinned):
    lab.build(devices=["CUDA0: Card (16000 MiB, 15000 MiB free)"])
    lab.suite(target=f'{TARGET}args = "{args}"')
    lab.run()
    assert {"-ngl", "-ngld", "-dev", "-devd"} - set(commands(lab)[1].split()) == unpinned


def test_no_report_offers_the_measuring_pins_to_paste(lab):
    lab.run()
    advice = (lab.out / "report.md").read_text().partition("```")[2].partition("```")[0]
    assert "--spec-draft-n-max 3" in advice
    assert not {"--cache-ram", "--reasoning", "-np", "--host", "--fit"} & set(advice.split())


def test_suites_named_in_any_script_get_a_folder_each(lab):
    suite = load_suite("specdec.toml")
    names = ("日本語", "中文", "my suite")
    folders = [Options().folder_for(suite.model_copy(update={"name": n})).name for n in names]
    assert (len(set(folders)), folders[2]) == (3, "my_suite")


def test_a_key_in_the_arguments_is_used_and_never_stored(lab):
    lab.suite(target=TARGET + 'args = "--api-key hunter2"')
    lab.run()
    assert "hunter2" in commands(lab)[0]
    assert not any(b"hunter2" in p.read_bytes() for p in lab.out.rglob("*") if p.is_file())
