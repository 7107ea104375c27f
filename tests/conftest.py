import os

import pytest
from hypothesis import settings

from tests.support.lab import Lab

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def own_environment(request, tmp_path_factory, monkeypatch):
    """Only the tests on a real server share the user's cache."""
    for name in [name for name in os.environ if name.startswith(("GITHUB_", "PYTEST_XDIST"))]:
        monkeypatch.delenv(name)
    if not request.node.get_closest_marker("real"):
        monkeypatch.setenv("SPECDEC_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture
def lab(request, tmp_path, monkeypatch):
    if not request.node.get_closest_marker("figures"):  # drawing is most of a small run's time
        monkeypatch.setattr("pytest_specdec.report.page.plots", lambda summary: [])
    monkeypatch.chdir(tmp_path)
    return Lab(tmp_path)
