"""What a measurement leaves behind. `measure` makes these, `store` keeps, `analysis` reads."""

from pytest_specdec.records.asked import Asked
from pytest_specdec.records.audits import (
    Audit,
    Calibration,
    Divergence,
    DivergenceKind,
    Draws,
    Fork,
)
from pytest_specdec.records.findings import Coverage, Finding
from pytest_specdec.records.gates import GatePoint, GateRule, Reference, StoredBaseline, StoredCell
from pytest_specdec.records.index import Axes, Entry, Rival, Thresholds
from pytest_specdec.records.key import RunKey
from pytest_specdec.records.replies import (
    SENTINEL_TOK_PER_S,
    Failure,
    Grammar,
    Record,
    Reply,
    Sampling,
    Usage,
)
from pytest_specdec.records.runs import Hardware, Launch, ModelFile, Run, RunConfig
from pytest_specdec.records.traffic import ServerCounts, Turn
from pytest_specdec.records.workloads import Costs, Diversity, Latencies, Selection

__all__ = [
    "SENTINEL_TOK_PER_S",
    "Asked",
    "Audit",
    "Axes",
    "Calibration",
    "Costs",
    "Coverage",
    "Divergence",
    "DivergenceKind",
    "Diversity",
    "Draws",
    "Entry",
    "Failure",
    "Finding",
    "Fork",
    "GatePoint",
    "GateRule",
    "Grammar",
    "Hardware",
    "Latencies",
    "Launch",
    "ModelFile",
    "Record",
    "Reference",
    "Reply",
    "Rival",
    "Run",
    "RunConfig",
    "RunKey",
    "Sampling",
    "Selection",
    "ServerCounts",
    "StoredBaseline",
    "StoredCell",
    "Thresholds",
    "Turn",
    "Usage",
]
