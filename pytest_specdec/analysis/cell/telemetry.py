"""What a run took of the machine, at its peak."""

from collections.abc import Iterable
from dataclasses import dataclass

from pytest_specdec.records import Run

_BUSY_SHARE = 0.2


@dataclass(frozen=True, kw_only=True)
class Telemetry:
    peak_vram_mib: float | None = None
    peak_power_w: float | None = None
    joules_per_token: float | None = None
    peak_ram_mib: float | None = None
    busy: bool = False
    throttled: bool = False


def telemetry_of(run: Run) -> Telemetry:
    def peak(values: Iterable[float | None]) -> float | None:
        return max((value for value in values if value is not None), default=None)

    usages = [record.usage for record in run.records]
    metered = [record for record in run.records if record.usage.energy_j is not None]
    joules = sum(record.usage.energy_j or 0 for record in metered)
    return Telemetry(
        peak_vram_mib=peak(usage.vram_mib for usage in usages),
        peak_power_w=peak(usage.power_w for usage in usages),
        joules_per_token=joules / sum(r.token_count for r in metered) if joules else None,
        peak_ram_mib=peak(usage.ram_mib for usage in usages),
        busy=sum(usage.busy for usage in usages) > _BUSY_SHARE * len(usages),
        throttled=any(usage.throttled for usage in usages),
    )
