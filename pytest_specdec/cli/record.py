"""specdec record."""

from pathlib import Path

import click


@click.command()
@click.option("--upstream", required=True, metavar="URL", help="Your server.")
@click.option(
    "--port",
    type=click.IntRange(1, 65535),
    default=8089,
    help="Where to listen, on loopback [8089].",
)
@click.option(
    "--out",
    type=Path,
    default="traffic.jsonl",
    help="The prompt file. It is added to [traffic.jsonl].",
)
def record(upstream: str, port: int, out: Path) -> None:
    """Pass a client's requests on to your server, and keep them as a prompt file."""
    from pytest_specdec.jobs.recorder import record_traffic

    record_traffic(upstream, port, out, lambda text: click.echo(text, err=True))
