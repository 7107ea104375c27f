"""Where a server's time and memory go, against its baseline's."""

from pytest_specdec.analysis.cell.parts import CellResult
from pytest_specdec.report.answers.chart import share_words
from pytest_specdec.report.answers.sizes import sizes_sentence
from pytest_specdec.report.words.sentences import counted, sentences


def time_sentences(cell: CellResult) -> str:
    own = cell.advised if cell.advised.n else cell
    parts = [
        f"Decoding takes {share_words(own.decode_time_saved or 0)}.",
        f"Prefill takes {share_words(own.prefill_time_saved or 0)},",
        f"and is {own.prefill_share or 0:.0%} of the time.",
        _basis(cell),
        sizes_sentence(cell),
    ]
    return sentences(*parts)


def _basis(cell: CellResult) -> str:
    total = cell.config.prompt_count if cell.config else 0
    text = (
        f"From {cell.n} of {total} requests"
        if cell.n < total
        else f"From {counted(cell.n, 'request')}"
    )
    if cell.conversations < cell.n:
        text += f" in {counted(cell.conversations, 'conversation')}"
    if cell.cached_share:
        text += f", {cell.cached_share:.0%} of their tokens cached"
    if cell.session and cell.session.by_recording and cell.n < total:
        text += ", and the recorded counts of the rest"
    return f"{text}, on one thread each." if cell.timing == "core" else f"{text}."


def memory_words(cell: CellResult, baseline: CellResult) -> str:
    ours, theirs = cell.telemetry, baseline.telemetry
    costs = [
        f"{round(after - before):+,} MiB of {name}, from {before:,.0f} to {after:,.0f}"
        for name, after, before in (
            ("VRAM", ours.peak_vram_mib, theirs.peak_vram_mib),
            ("RAM", ours.peak_ram_mib, theirs.peak_ram_mib),
        )
        if after and before
    ]
    if not costs:
        return "It can't be read from outside the server."
    if cell.config and cell.config.hardware.gpus and not ours.peak_vram_mib:
        return f"{costs[0]}. The GPU's driver doesn't tell what a server takes of its memory."
    return f"{', and '.join(costs)}."
