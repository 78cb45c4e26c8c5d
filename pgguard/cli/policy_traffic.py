"""`pgguard policy suggest`, `replay` and `grants`: from observed traffic to a policy in force."""

import sys
from dataclasses import asdict
from itertools import groupby
from pathlib import Path

import click
import psycopg

from pgguard.cli.options import option
from pgguard.cli.policy_output import fail, json_option, print_json, say
from pgguard.doctor.grants import GrantsError, align
from pgguard.policy.file.loading import PolicyError, load
from pgguard.policy.review.explain import LoginError, profile_for
from pgguard.policy.review.habits import TooManyRolesError, gather
from pgguard.policy.review.replay import Replay
from pgguard.policy.review.suggest import suggest as suggest_policy
from pgguard.policy.review.traffic import Traffic, UnreadableLogError
from pgguard.wire import libpq

MAX_AGENTS_SHOWN = 20

file_argument = click.argument("file", type=click.Path(path_type=Path))
logs_argument = click.argument("logs", nargs=-1, required=True, metavar="AUDIT_LOG...")


def _show_progress(lines: int) -> None:
    in_place = sys.stderr.isatty()
    click.echo(f"Read {lines:,} lines..." + "\r" * in_place, err=True, nl=not in_place)


@click.command()
@logs_argument
def suggest(logs: tuple[str, ...]) -> None:
    """Print a least-privilege policy that admits what the audit logs saw.

    Each profile builds on a shipped policy, and keeps its journal and approvals. Lone writes and
    destructive statements are listed for you to decide. A log may be compressed with gzip, and -
    is standard input. Exits 2 if none can be read.
    """
    traffic = Traffic(logs, _show_progress)
    try:
        roles = gather(traffic)
    except (UnreadableLogError, TooManyRolesError) as error:
        raise fail(str(error), False) from None
    click.echo(suggest_policy(roles, traffic.gaps()), nl=False)
    for gap in traffic.gaps():
        click.echo(gap, err=True)


@click.command()
@file_argument
@logs_argument
@json_option
def replay(file: Path, logs: tuple[str, ...], as_json: bool) -> None:
    """Say what a policy would have refused of the traffic in audit logs, by rule and agent.

    Every profile is judged as if it enforced. Exits 1 if anything would have been refused, 2 for
    a bad file or log, and else 0.
    """
    traffic = Traffic(logs, _show_progress)
    try:
        played = Replay(load(file))
        played.play(traffic)
    except (PolicyError, UnreadableLogError) as error:
        raise fail(str(error), as_json) from None
    notes = traffic.gaps()
    if unjudged := played.unjudged():
        notes.append(f"These need a live session, and were not judged: {', '.join(unjudged)}.")
    if as_json:
        groups = [asdict(group) for group in played.groups()]
        totals = {"attempts": traffic.attempts, "refused": played.refused}
        print_json({**totals, "refusals": groups, "notes": notes})
    else:
        _print_groups(played)
        say(
            f"It would have refused {played.refused:,} of {traffic.attempts:,} attempts.", bold=True
        )
        for note in notes:
            say(note)
    raise SystemExit(int(played.refused > 0))


def _print_groups(played: Replay) -> None:
    for rule, of_rule in groupby(played.groups(), lambda group: group.rule):
        groups = list(of_rule)
        say(f"{rule}: {sum(group.attempts for group in groups):,}", colour="red", bold=True)
        for group in groups[:MAX_AGENTS_SHOWN]:
            application = f" ({group.application_name})" * bool(group.application_name)
            tables = f", on {', '.join(group.tables)}" * bool(group.tables)
            say(
                f"{group.attempts:,} by {group.user} to {group.database}{application}{tables}", "  "
            )
            say(group.reason, "      ")
            say("; ".join(group.example)[:300], "      ")
        if len(groups) > MAX_AGENTS_SHOWN:
            say(f"and {len(groups) - MAX_AGENTS_SHOWN} more agents, which --json lists", "  ")
        click.echo()


@click.command()
@file_argument
@option("--dsn", required=True, help="The database, straight to Postgres, as any role.")
@option("--user", required=True, help="The agent's role.")
@option("--revoke-public", is_flag=True, help="Also revoke from PUBLIC, and so from other roles.")
@option("--widen", is_flag=True, help="Also grant what `tables` lists and the role lacks.")
def grants(file: Path, dsn: str, user: str, revoke_public: bool, widen: bool) -> None:
    """Print the statements that narrow a role's privileges to its profile.

    It changes nothing: read the statements, then run them as the tables' owner.
    """
    try:
        psycopg.conninfo.conninfo_to_dict(dsn)
    except psycopg.ProgrammingError:
        raise fail("--dsn is not a postgresql:// URL or a key=value string", False) from None
    try:
        policy = load(file)
        with libpq.connect(dsn) as server:
            script = align(server, user, profile_for(policy, user, server.info.dbname), widen)
    except (PolicyError, LoginError, GrantsError, psycopg.Error) as error:
        raise fail(str(error), False) from None
    statements = [*script.memberships, *script.revokes, *script.grants, *script.row_policies]
    notes = script.notes
    if revoke_public:
        statements += script.from_public
    elif script.from_public:
        notes = [*notes, "Every role has these, so they are left unless you add --revoke-public:"]
        notes += script.from_public
    statements += script.masking
    if not statements:
        notes = ["There is nothing to grant to this role, or to revoke from it.", *notes]
    for note in notes:
        click.echo("-- " + "".join(each if each.isprintable() else "?" for each in note))
    if statements:
        click.echo("\n".join(["BEGIN;", *statements, "COMMIT;"]))
