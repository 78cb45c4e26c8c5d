"""`pgguard agents`."""

from dataclasses import asdict
from textwrap import shorten

import click

from pgguard.approvals import agents
from pgguard.cli.approver_io import connected, dsn_option, line, print_json, print_table, when
from pgguard.cli.policy_output import json_option

note_option = click.option("--note", help="Why, for the record.")


@click.group()
def command() -> None:
    """The stop switch: see sessions, end them, and keep a role out."""


@command.command("list")
@dsn_option
@json_option
def list_(dsn: str, as_json: bool) -> None:
    """Show the database's sessions, who blocks whom, and the paused roles."""
    with connected(dsn, as_json) as connection:
        paused, sessions = agents.paused(connection), agents.sessions(connection)
    if as_json:
        print_json({"sessions": list(map(asdict, sessions)), "paused": list(map(asdict, paused))})
        return
    if sessions:
        headings = ["PID", "ROLE", "APPLICATION", "STATE", "SINCE", "BLOCKED BY", "QUERY"]
        print_table(headings, [_row(each) for each in sessions])
    else:
        line("No other session is connected to this database.")
    if any(each.state is None for each in sessions):
        line("Postgres shows other roles' states and queries only to members of pg_read_all_stats.")
    for each in paused:
        note = f": {each.note}" if each.note else "."
        line(f"{each.login} was paused by {each.paused_by} at {when(each.paused_at)}{note}")


def _row(session: agents.Session) -> list[str]:
    return [
        str(session.pid),
        session.login,
        session.application,
        session.state or "",
        when(session.state_at),
        ",".join(map(str, session.blocked_by)),
        shorten(session.query or "", 60),
    ]


@command.command()
@dsn_option
@click.argument("role")
@click.option("--pid", type=click.IntRange(1, 2**31 - 1), help="End only this session.")
@note_option
def kill(dsn: str, role: str, pid: int | None, note: str | None) -> None:
    """End a role's sessions in this database. It can connect again.

    It needs pg_signal_backend.
    """
    with connected(dsn) as connection:
        line(f"Ended {_sessions(agents.kill(connection, role, pid, note))} of {role}.")


@command.command()
@dsn_option
@click.argument("role")
@note_option
def pause(dsn: str, role: str, note: str | None) -> None:
    """End a role's sessions, and keep it out of every database on the server.

    It needs pg_signal_backend and CREATEROLE, and from Postgres 16 ADMIN OPTION on the role.
    """
    with connected(dsn) as connection:
        line(f"Paused {role}, and ended {_sessions(agents.pause(connection, role, note))}.")


@command.command()
@dsn_option
@click.argument("role")
@note_option
def resume(dsn: str, role: str, note: str | None) -> None:
    """Let a paused role log in again."""
    with connected(dsn) as connection:
        agents.resume(connection, role, note)
    line(f"{role} can log in again.")


def _sessions(count: int) -> str:
    return f"{count} session{'s' * (count != 1)}"
