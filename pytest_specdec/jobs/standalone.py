"""The first release's names for opening a job."""

from pytest_specdec.jobs.job import open_job as open_workbench
from pytest_specdec.jobs.job import scratch_job as scratch_workbench

__all__ = ["open_workbench", "scratch_workbench"]
