"""Running a suite from a script, and timing it."""

import tempfile
import time
from pathlib import Path

from pytest_specdec.jobs.job import open_job
from pytest_specdec.jobs.options import Options
from pytest_specdec.jobs.publish import conclude_run
from pytest_specdec.jobs.session import Session
from pytest_specdec.suite import cells_of, parse_suite

SERVER = "conda:9222"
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
            session = Session(job, cells)
            session.prepare(announce=False)
            started = time.perf_counter()
            for cell in cells:
                session.result(cell)
            seconds = time.perf_counter() - started
            return conclude_run(suite, options)[0], seconds
