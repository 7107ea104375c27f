"""The `specdec` command. Each subcommand imports what it needs, so that --help is quick."""

import click

from pytest_specdec.cli import bisect, doctor, gate, project, prompts, tune
from pytest_specdec.cli.common import Commands, verbose_option


@click.group(cls=Commands)
@click.version_option(package_name="pytest-specdec")
@verbose_option
def main() -> None:
    """Measure speculative decoding in llama.cpp. The campaigns run with `pytest bench_cases`."""


for command in (
    project.init,
    project.report,
    project.compare,
    doctor.doctor,
    gate.gate,
    gate.baseline,
    bisect.bisect,
    tune.tune,
    prompts.prompts,
):
    main.add_command(command)
