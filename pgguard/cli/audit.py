"""`pgguard audit`."""

import click

from pgguard.cli.options import option
from pgguard.cli.policy_output import fail, json_option, print_json
from pgguard.telemetry import verify as verification
from pgguard.telemetry.chain import read_key


@click.group()
def command() -> None:
    """Work with audit logs."""


@command.command()
@option(
    "--audit-key",
    "keys",
    required=True,
    multiple=True,
    type=read_key,
    metavar="FILE",
    help="The key that serve was given. Repeat it if the key has changed.",
)
@click.option("--strict", is_flag=True, help="Also exit 1 if anything is left unproven.")
@click.option("--excerpt", is_flag=True, help="The lines were cut from a stream, at any point.")
@json_option
@click.argument("logs", nargs=-1, required=True, metavar="LOG...")
def verify(
    keys: tuple[bytes, ...], strict: bool, excerpt: bool, as_json: bool, logs: tuple[str, ...]
) -> None:
    """Name the first line that was changed, removed or reordered.

    Give the oldest LOG first; - is standard input. Exits 1 if there is such a line, 2 if a log
    cannot be read, and else 0.
    """
    try:
        report = verification.verify(logs, keys, excerpt)
    except verification.Unreadable as error:
        raise fail(str(error), as_json) from None
    broken, last = report.broken, report.last
    if as_json:
        fault = broken and {
            "file": broken.line.file,
            "line": broken.line.number,
            "kind": broken.kind,
            "message": str(broken),
        }
        counts = {"chained": report.chained, "unchained": report.unchained}
        print_json(
            {"fault": fault, **counts, "unproven": report.doubts, "last": last and last._asdict()}
        )
    elif broken:
        click.echo(broken)
    else:
        for doubt in report.doubts:
            click.echo(f"unproven: {doubt}")
        if last:
            click.echo(f"intact: {report.chained} chained lines; the last has the hash {last.mac}")
        else:
            click.echo("unchained: no line carries a hash, so none could be verified")
    raise SystemExit(int(bool(broken or (strict and (report.doubts or not last)))))
