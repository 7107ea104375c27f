"""What a reader should know before trusting the figures, each with its remedy."""

from collections.abc import Iterator

from pytest_specdec.analysis.cell.result import CellResult
from pytest_specdec.campaigns import VERSUS
from pytest_specdec.errors import remedy


def warnings_for(cells: list[CellResult]) -> list[str]:
    ran = [cell for cell in cells if cell.status == "ok"]
    found = [text for cell in ran for text in _about_the_build(cell)]
    if busy := _during([cell for cell in ran if cell.telemetry.busy]):
        found.append(f"The device was busy with other work{busy}.")
    if throttled := _during([cell for cell in ran if cell.telemetry.throttled]):
        found.append(f"The GPU was throttling{throttled}, so check its cooling and power.")
    configs = [cell.config for cell in ran if cell.config and cell.entry.campaign != VERSUS]
    if len({(config.build_id, repr(config.hardware)) for config in configs}) > 1:
        found.append(
            "These cells ran on different builds or hardware. Each speedup is against its own "
            "baseline; don't compare tok/s between them."
        )
    return list(dict.fromkeys(found))


def notes_for(cells: list[CellResult], detail: bool = True) -> list[str]:
    notes = [note for cell in cells for note in cell.entry.notes]
    if detail and any(cell.launches < 3 and cell.speedup_ci for cell in cells):
        notes.append(
            "A server's speed shifts a little each time that it starts, and an interval from "
            "one start or two may miss that. A longer run starts it more often."
        )
    if dates := sorted({c.config.date[:10] for c in cells if c.config and c.entry.reused}):
        notes.append(f"Results reused from {', '.join(dates)}.{remedy(' --fresh measures again.')}")
    return list(dict.fromkeys(notes))


def _during(cells: list[CellResult]) -> str:
    """Empty for none."""
    names = list(dict.fromkeys(cell.id for cell in cells if not cell.name))
    more = f" and {len(names) - 3} more" if len(names) > 3 else ""
    return f" during {', '.join(names[:3]) or 'the run'}{more}" if cells else ""


def _about_the_build(cell: CellResult) -> Iterator[str]:
    if cell.config:
        machine = cell.config.hardware
        if machine.idle_gpus:
            yield unused_gpu(machine.idle_gpus)
        if not machine.gpus and (
            text := unused_vectors(cell.launch.cpu_features, machine.cpu_features)
        ):
            yield text


def unused_gpu(names: list[str]) -> str:
    return (
        f"This build doesn't use the machine's GPU ({', '.join(names)}), so these are CPU "
        f"figures. Give a CUDA, Metal or Vulkan build{remedy(' with --server')}."
    )


def unused_vectors(used: list[str] | None, cpu_features: list[str]) -> str | None:
    # AVX2 is what matters on x86: a build with it and without AVX-512 is fine.
    needed = next((name for name in ("AVX2", "AVX", "NEON") if name in cpu_features), None)
    if used is None or needed is None or needed in used:
        return None
    return (
        f"This build doesn't use the CPU's vector instructions ({needed}), so drafting rarely "
        f"pays. Use a native build{remedy(', or --server github:latest')}."
    )
