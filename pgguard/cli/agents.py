"""`pgguard agents`."""

from dataclasses import asdict
from textwrap import shorten

import click

from pgguard.approvals import agents, subjects
from pgguard.cli.approver_io import connected, dsn_option, line, print_json, print_table, when
from pgguard.cli.policy_output import json_option

note_option = click.option("--note", help="Why, for the record.")
subject_option = click.option("--subject", help="In place of a role, the sub of a token.")


@click.group()
def command() -> None:
    """The stop switch: see sessions, end them, and keep a role out."""


@command.command("list")
@dsn_option
@json_option
def list_(dsn: str, as_json: bool) -> None:
    """Show the database's sessions, who blocks whom, and recent kills and pauses."""
    with connected(dsn, as_json) as connection:
        paused, sessions = agents.paused(connection), agents.sessions(connection)
        paused_subjects = subjects.paused(connection)
        history = agents.history(connection)
    if as_json:
        print_json(
            {
                "sessions": list(map(asdict, sessions)),
                "paused": list(map(asdict, paused)),
                "paused_subjects": list(map(asdict, paused_subjects)),
                "history": list(map(asdict, history)),
            }
        )
        return
    if sessions:
        headings = ["PID", "ROLE", "APPLICATION", "STATE", "SINCE", "BLOCKED BY", "QUERY"]
        print_table(headings, [_row(each) for each in sessions])
    else:
        line("No other session is connected to this database.")
    if any(each.state is None for each in sessions):
        line("Postgres shows other roles' states and queries only to members of pg_read_all_stats.")
    for role in paused:
        _print_pause(role.login, role)
    for subject in paused_subjects:
        _print_pause(f"The subject {subject.subject}", subject)
    if history:
        line("")
        line("Recent kills and pauses")
    for each in history:
        note = f": {each.note}" if each.note else "."
        line(f"{when(each.done_at)} {each.done_by} {each.verb} {each.login}{note}", "  ")


def _print_pause(who: str, pause: agents.Pause | subjects.Pause) -> None:
    note = f": {pause.note}" if pause.note else "."
    line(f"{who} was paused by {pause.paused_by} at {when(pause.paused_at)}{note}")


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
@click.argument("role", required=False)
@subject_option
@note_option
def pause(dsn: str, role: str | None, subject: str | None, note: str | None) -> None:
    """End a role's sessions, and keep it out of every database on the server.

    It needs pg_signal_backend and CREATEROLE, and from Postgres 16 ADMIN OPTION on the role.
    With --subject, that subject's statements fail in this database, and any approver may do it.
    """
    name = _one_of(role, subject)
    with connected(dsn) as connection:
        if role is None:
            subjects.pause(connection, name, note)
            line(f"Paused the subject {name} in database {connection.info.dbname}.")
        else:
            line(f"Paused {role}, and ended {_sessions(agents.pause(connection, role, note))}.")


@command.command()
@dsn_option
@click.argument("role", required=False)
@subject_option
@note_option
def resume(dsn: str, role: str | None, subject: str | None, note: str | None) -> None:
    """Let a paused role log in again, or a paused subject work."""
    name = _one_of(role, subject)
    with connected(dsn) as connection:
        (subjects if role is None else agents).resume(connection, name, note)
    line(f"The subject {name} can work again." if role is None else f"{role} can log in again.")


def _one_of(role: str | None, subject: str | None) -> str:
    if (role is None) == (subject is None):
        raise click.UsageError("give either ROLE or --subject")
    return role or subject or ""


def _sessions(count: int) -> str:
    return f"{count} session{'s' * (count != 1)}"
