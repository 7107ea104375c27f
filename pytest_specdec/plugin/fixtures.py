"""The fixtures. A test that uses `cell` under a campaign's marker runs once for each cell."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import cycle
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from pytest_specdec.analysis.cell.result import CellResult
    from pytest_specdec.analysis.change.gate_rule import GateCell
    from pytest_specdec.measure.servers import ServerPool
    from pytest_specdec.plugin.runner import Runner
    from pytest_specdec.plugin.verdicts import CellFixture, GateFixture
    from pytest_specdec.suite import Cell

_FIGURES = ("speedup", "speedup_ci", "alpha", "tokens_per_round", "alpha_be", "alpha_be_cost")
_OUTCOME = ("time_saved", "time_saved_ci", "lossless")
_GATE_FIGURES = ("verdict", "cause", "change", "change_ci")


def _runner(request: pytest.FixtureRequest) -> Runner:
    from pytest_specdec.plugin.runner import Runner

    return Runner.of(request.config)


def _properties(source: CellResult | GateCell, names: tuple[str, ...]) -> list[tuple[str, Any]]:
    """As plain JSON, which xdist needs."""
    values = ((name, getattr(source, name)) for name in names)
    known = [(k, list(v) if isinstance(v, tuple) else v) for k, v in values if v is not None]
    return [*known, *(("finding", str(finding)) for finding in source.findings)]


@pytest.fixture
def cell(request: pytest.FixtureRequest) -> Cell:
    """One target, quant, drafter and k; or a baseline."""
    if not hasattr(request, "param"):
        pytest.fail(
            "Mark a test that uses `cell` with a campaign: pytest.mark.final.", pytrace=False
        )
    return _runner(request).cell_of(request.node)


@pytest.fixture(scope="session")
def server_pool(request: pytest.FixtureRequest) -> Iterator[ServerPool]:
    """Owns every llama-server of the session."""
    pool = _runner(request).selected.job.rig.pool
    yield pool
    pool.close()


@pytest.fixture
def measurement(request: pytest.FixtureRequest, cell: Cell, server_pool: ServerPool) -> CellResult:
    """The cell's figures, measured once for all of its tests."""
    result = _runner(request).result(cell)
    request.node.user_properties += _properties(
        result, ("id", "status", "tok_per_s", *_FIGURES, *_OUTCOME)
    )
    if result.status == "absent":
        pytest.skip(f"absent: {result.reason}")
    return result


@pytest.fixture
def comparison(request: pytest.FixtureRequest, measurement: CellResult) -> CellFixture:
    """The measurement with its verdicts. Tests that use it don't run for baselines."""
    from pytest_specdec.plugin.verdicts import CellFixture

    return CellFixture(**vars(measurement), strict=_runner(request).strict)


@pytest.fixture
def gate_verdict(
    request: pytest.FixtureRequest, cell: Cell, server_pool: ServerPool
) -> GateFixture:
    """The cell on the new build against the old."""
    from pytest_specdec.plugin.verdicts import GateFixture

    runner = _runner(request)
    result = runner.result(cell)
    if not runner.selected.is_gated(cell):
        pytest.skip(f"{cell.id} is absent: {result.reason}")
    verdict = runner.selected.verdict(cell)
    request.node.user_properties += _properties(verdict, ("id", *_GATE_FIGURES))
    return GateFixture(**vars(verdict), strict=runner.gate_is_strict)


@pytest.fixture
def specdec_clock(request: pytest.FixtureRequest, cell: Cell) -> list[float]:
    """The time that pytest-benchmark reads, which `specdec_benchmark` moves."""
    elapsed = [0.0]

    def server_timings() -> float:
        return elapsed[0]

    group = f"{cell.campaign} {cell.setup.name}, time for a token"
    if request.config.pluginmanager.has_plugin("benchmark"):
        request.node.add_marker(pytest.mark.benchmark(timer=server_timings, group=group))
    return elapsed


class WithoutBenchmark:
    """Under -p no:benchmark there are no rows to make."""

    @pytest.fixture
    def benchmark(self) -> None:
        return None


@pytest.fixture
def specdec_benchmark(
    specdec_clock: list[float], benchmark: Any
) -> Iterator[Callable[[CellResult], None]]:
    """Call it with a measurement for a pytest-benchmark row: a round is one prompt."""

    def record(result: CellResult) -> None:
        samples = cycle(result.seconds_per_token)

        def one_token() -> None:
            specdec_clock[0] += next(samples)

        names = (*_FIGURES, *_OUTCOME, "predicted")
        benchmark.extra_info |= {name: getattr(result, name) for name in names}
        benchmark.pedantic(one_token, rounds=len(result.seconds_per_token))

    yield record if benchmark else lambda _: None
    if benchmark and not benchmark.stats:
        benchmark.skipped = True  # a failed cell has no row, and that needs no warning
