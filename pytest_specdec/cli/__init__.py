"""The `specdec` command. Each subcommand imports what it needs, so that --help is quick."""

import click

from pytest_specdec.cli import (
    bisect,
    check,
    doctor,
    gate,
    log,
    project,
    prompts,
    record,
    tune,
    versus,
)
from pytest_specdec.cli.common import Commands, verbose_option


@click.group(cls=Commands)
@click.version_option(package_name="pytest-specdec")
@verbose_option
def main() -> None:
    """Measure speculative decoding in llama.cpp. Start with: specdec check -- llama-server ..."""


for command in (
    check.check,
    log.log,
    record.record,
    project.init,
    project.report,
    project.compare,
    doctor.doctor,
    gate.gate,
    gate.baseline,
    bisect.bisect,
    tune.tune,
    versus.versus,
    prompts.prompts,
):
    main.add_command(command)
