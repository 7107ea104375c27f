"""The `specdec` command. Each subcommand imports what it needs, so that --help is quick."""

import click

from pytest_specdec.cli import builds, measuring, project, prompts, traffic
from pytest_specdec.cli.common import Commands, verbose_option


@click.group(cls=Commands)
@click.version_option(package_name="pytest-specdec")
@verbose_option
def main() -> None:
    """Measure speculative decoding in llama.cpp. Start with: specdec check --running"""


for command in (
    *(measuring.check, measuring.tune, measuring.versus),
    *(traffic.log, traffic.record, prompts.prompts),
    *(builds.gate, builds.baseline, builds.bisect),
    *(project.init, project.doctor, project.report, project.compare),
):
    main.add_command(command)
