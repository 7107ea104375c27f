import pytest

from pytest_specdec.errors import SuiteError
from pytest_specdec.suite import cells_of, load_suite
from pytest_specdec.suite.files import published_figures, shipped_suites

TARGET = '[[target]]\nname = "t"\nmodel = "m-{quant}.gguf"\nquants = ["Q4_K_M", "Q8_0"]\n'
DRAFTER = '[[target.drafter]]\nname = "d"\nmodel = "d.gguf"\n'


@pytest.fixture
def load(tmp_path):
    def load_text(text, encoding="utf-8"):
        (tmp_path / "mine.toml").write_bytes(text.encode(encoding))
        return load_suite(str(tmp_path / "mine.toml"))

    return load_text


def ids(suite, campaign):
    return [cell.id for cell in cells_of(suite, campaign)]


def test_ids_follow_the_axes(load):
    suite = load(TARGET + DRAFTER + 'quants = "F16"\nk = 3\np_min = [0, 0.2, "server"]')
    assert ids(suite, "final")[:4] == [
        "t-Q4_K_M-solo",
        "t-Q4_K_M-d-F16-k3",
        "t-Q4_K_M-d-F16-k3-p0.2",
        "t-Q4_K_M-d-F16-k3-pserver",
    ]
    assert {cell.k for cell in cells_of(suite, "ksweep")} == {None, 5, 7, 10}


def test_a_campaign_overrides_prompts_ctx_k_and_cells(load):
    tables = (
        '[prompts]\nlimit = 9\n[curves]\nctx = 512\nk = 2\ncells = "t-Q8_0-d"\nprompts = "a.txt"\n'
    )
    suite = load(tables + TARGET + DRAFTER)
    assert ids(suite, "curves") == ["t-Q8_0-solo", "t-Q8_0-d-k2"]
    setup = cells_of(suite, "curves")[0].setup
    assert (setup.decoding.ctx, setup.prompts.sets, setup.prompts.limit) == (512, ("a.txt",), None)


def test_a_file_saved_on_windows_reads_the_same(load):
    text = TARGET + DRAFTER
    saved = text.replace("\n", "\r\n").replace("name", "Name")
    assert ids(load(saved, "utf-8-sig"), "final") == ids(load(text), "final")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[decoding]\nmax_token = 3\n" + TARGET, "Did you mean 'max_tokens'"),
        (TARGET + DRAFTER + "k = 0", r"target\[1\].drafter\[1\].k\[1\]: k is a whole number"),
        (TARGET + DRAFTER + "k = [3, 3]", "duplicate cell id t-Q4_K_M-d-k3"),
        (TARGET + DRAFTER + "p_min = 75", "p_min is a number from 0 to 1"),
        (TARGET + '[[target.drafter]]\nname = "d"', "needs a `model`"),
        (TARGET + DRAFTER + 'kind = "ngram-simple"', "takes neither"),
        (TARGET.replace("-{quant}", ""), "put {quant} in its name"),
        (TARGET + 'args = "--host 0.0.0.0"', "loopback"),
        ('[final]\ncells = "nope"\n' + TARGET, "matches no cell"),
        ('name = "x"', "target: this key is required"),
        ("name = x", "not valid TOML"),
        (
            TARGET + DRAFTER + f"k = {list(range(1, 200))}\np_min = {[i / 99 for i in range(99)]}",
            "over 5000 cells",
        ),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_suite_is_told_in_one_message(load, text, message):
    with pytest.raises(SuiteError, match=message):
        load(text)


def test_utf16_is_refused_with_the_remedy(load):
    with pytest.raises(SuiteError, match="Save it as UTF-8"):
        load(TARGET, "utf-16")


@pytest.mark.parametrize("name", shipped_suites())
def test_shipped_suites_load(name):
    assert len(cells_of(load_suite(name), "final")) >= 2


def test_the_paper_suite_is_the_studys_matrix():
    suite = load_suite("paper")
    final, curves, ksweep = (cells_of(suite, name) for name in ("final", "curves", "ksweep"))
    assert (len(final), sum(bool(cell.absent) for cell in final)) == (28, 2)
    assert sum(not cell.is_baseline for cell in curves) == 20
    assert (len(ksweep), sum(cell.is_baseline for cell in ksweep)) == (24, 3)
    assert {cell.setup.decoding.ctx for cell in curves + ksweep} == {2048}
    long = {cell.setup.name for cell in final if cell.setup.decoding.ctx == 16384}
    assert long == {"gemma-Q4_K_M", "gemma-Q5_K_M"}
    assert set(published_figures(suite)) == {
        (c.campaign, c.id) for c in final + ksweep if not c.absent
    }
