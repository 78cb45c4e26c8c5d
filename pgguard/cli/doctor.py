"""`pgguard doctor`: what a role can do that the policy cannot stop."""

from dataclasses import asdict
from pathlib import Path

import click
import psycopg

from pgguard.cli.options import option
from pgguard.cli.policy_output import fail, json_option, print_json, say
from pgguard.doctor.examination import Report, examine
from pgguard.doctor.findings import Finding, Grade
from pgguard.policy.file.loading import PolicyError, load
from pgguard.wire import libpq

MAX_SHOWN = 12
COLOURS = {Grade.CRITICAL: "red", Grade.WARNING: "yellow", Grade.NOTE: None}


@click.command()
@option("--dsn", required=True, help="The agent's own login, straight to Postgres.")
@option(
    "--policy",
    "policy_file",
    type=click.Path(path_type=Path),
    help="Also hold the login's profile against the database.",
)
@json_option
def command(dsn: str, policy_file: Path | None, as_json: bool) -> None:
    """Report what a role can do that the policy cannot stop.

    It changes nothing. Exits 1 when a finding is critical, 2 when it cannot examine, and else 0.
    """
    try:
        psycopg.conninfo.conninfo_to_dict(dsn)
    except psycopg.ProgrammingError:
        # libpq's message would quote the DSN, password and all.
        raise fail("--dsn is not a postgresql:// URL or a key=value string", as_json) from None
    try:
        policy = load(policy_file) if policy_file else None
        with libpq.connect(dsn) as server:
            report = examine(server, policy)
    except (PolicyError, psycopg.Error) as error:
        raise fail(str(error), as_json) from error
    if as_json:
        print_json(asdict(report))
    else:
        _print(report)
    raise SystemExit(int(report.grade is Grade.CRITICAL))


def _print(report: Report) -> None:
    profile = f', profile "{report.profile}"' if report.profile else ""
    say(f'Role "{report.user}" on database "{report.database}"{profile}', bold=True)
    print_findings(report.findings)


def print_findings(findings: list[Finding]) -> None:
    for finding in findings:
        click.echo()
        say(f"{finding.grade.upper()} {finding.id}", colour=COLOURS[finding.grade], bold=True)
        say(finding.problem, "  ")
        for name in finding.objects[:MAX_SHOWN]:
            say(name, "    - ")
        if len(finding.objects) > MAX_SHOWN:
            say(f"and {len(finding.objects) - MAX_SHOWN} more, which --json lists", "      ")
        say(finding.fix, "  Fix: ")
    grades = [finding.grade for finding in findings]
    click.echo("\n" + ", ".join(f"{grade}: {grades.count(grade)}" for grade in Grade))
