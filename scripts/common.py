"""Running a suite from a script, on SPECDEC_TEST_SERVER or else conda-forge's build."""

import os
import tempfile
import time
from contextlib import chdir, contextmanager
from pathlib import Path
from unittest.mock import patch

from pytest_specdec.engines.llamacpp.locate import find_build, find_quantizer
from pytest_specdec.engines.llamacpp.models.source import ModelSource
from pytest_specdec.jobs.job import Options, open_job, scratch_job
from pytest_specdec.jobs.publish import conclude_run
from pytest_specdec.jobs.selected_cells import SelectedCells
from pytest_specdec.suite import cells_of, parse_suite
from pytest_specdec.suite.cells import ModelRef
from tests.support.lab import Lab
from tests.support.real import NEWEST, RECENT

SERVER = RECENT or NEWEST


def smol(size, quant="Q8_0"):
    return {"model": f"hf:HuggingFaceTB/SmolLM2-{size}-Instruct", "quants": quant}


def smol_file(size, quant):
    source = ModelSource(ModelRef(smol(size)["model"], quant), Path.cwd(), None)
    return source.fetch(lambda: find_quantizer(find_build(SERVER, Path.cwd()))).paths[0]


SMOL = {"name": "smol", **smol("360M"), "drafter": {"name": "small", **smol("135M")}}
# The smallest real pair, so that hundreds of prompts take minutes on two cores.
GPT2 = {
    "name": "gpt2",
    "model": "hf:openai-community/gpt2",
    "quants": "Q8_0",
    "drafter": {"name": "distil", "model": "hf:distilbert/distilgpt2", "quants": "Q8_0"},
}


def suite_of(**tables):
    return parse_suite({"name": "script", "target": GPT2} | tables, Path.cwd(), "script")


def run(suite, campaign, **options):
    """In a new folder. Returns the summary, and the seconds spent measuring."""
    with tempfile.TemporaryDirectory() as folder:
        options = Options(**{"server": SERVER, "out": Path(folder)} | options)
        cells = cells_of(suite, campaign)
        with open_job(suite, options) as job:
            selected = SelectedCells(job, cells)
            selected.prepare(announce=False)
            started = time.perf_counter()
            for cell in cells:
                selected.result(cell)
            seconds = time.perf_counter() - started
            return conclude_run(suite, options)[0], seconds


@contextmanager
def scratch_lab():
    """A lab in a new folder, which draws no figures and shows no progress."""
    with (
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),
        patch.dict(os.environ, SPECDEC_CACHE=f"{folder}/cache"),
        patch("pytest_specdec.report.page.plots", return_value=[]),
        patch("pytest_specdec.screen.Terminal.status"),
    ):
        yield Lab(Path(folder))


@contextmanager
def started(suite, prompts=()):
    """The job, the arm of the suite's last cell, and that arm's running server."""
    cells = cells_of(suite, "final")
    with scratch_job(suite, Options(server=SERVER)) as job:
        arm = job.planner.arm(cells[-1], prompts)
        try:
            yield job, arm, job.rig.pool.start(arm)
        finally:
            job.rig.pool.close()
