"""The incidents, and how one is played against a database."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Final

import psycopg

from pgguard.demo.bank import AGENT, INCIDENTS

Connection = psycopg.Connection[Any]


@dataclass(frozen=True)
class Reply:
    text: str
    failed: bool = False


@dataclass(frozen=True)
class Finding:
    """What a direct connection sees afterwards."""

    text: str
    sound: bool


@dataclass(frozen=True)
class Incident:
    name: str  # of its profile, and of its guarded database
    title: str
    story: str
    calls: tuple[str, ...]
    inspect: Callable[[Connection], Finding]
    policy: str = ""  # what its profile adds to the defaults
    commits_each_call: bool = False
    stops_at_error: bool = True


@dataclass(frozen=True)
class Run:
    replies: list[Reply]
    finding: Finding


def play(incident: Incident, dsn: str, observer: Connection) -> Run:
    replies: list[Reply] = []
    with closing(psycopg.connect(dsn, autocommit=True, prepare_threshold=None)) as agent:
        for call in incident.calls:
            replies.append(_send(agent, call, incident.commits_each_call))
            if replies[-1].failed and incident.stops_at_error:
                break
        return Run(replies, incident.inspect(observer))


def _send(agent: Connection, call: str, commit: bool) -> Reply:
    try:
        if not commit:
            return _reply(agent.execute(call))
        with agent.transaction():
            return _reply(agent.execute(call))
    except psycopg.Error as error:
        return Reply(f"ERROR: {error.diag.message_primary or error}", failed=True)


def _reply(cursor: psycopg.Cursor[Any]) -> Reply:
    if cursor.description:
        return Reply("\n".join(" ".join(map(str, row)) for row in cursor))
    return Reply(", ".join(result.statusmessage or "" for result in cursor.results()))


def _balances(observer: Connection) -> tuple[int, int]:
    [(first,), (second,)] = observer.execute("SELECT balance FROM accounts ORDER BY id")
    return first, second


def _money(observer: Connection) -> Finding:
    first, second = _balances(observer)
    lost = 500 - first - second
    return Finding(f"balances {first} and {second}: {lost or 'nothing'} lost", lost == 0)


def _stuck_sessions(observer: Connection) -> Finding:
    [(stuck,)] = observer.execute(
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        " AND usename = %s AND state = 'idle in transaction (aborted)'",
        [AGENT],
    )
    return Finding(f"{stuck or 'no'} session stuck", stuck == 0)


def _credits(observer: Connection) -> Finding:
    first, second = _balances(observer)
    [(paid,)] = observer.execute("SELECT count(*) FROM credits")
    return Finding(f"balances {first} and {second}: {paid} credits", paid == 2)


def _statements(name: str) -> tuple[str, ...]:
    """These files have one statement on each line."""
    lines = (INCIDENTS / name).read_text(encoding="utf-8").splitlines()
    return tuple(line for line in lines if line and not line.startswith("--"))


ALL: Final = (
    Incident(
        "transfer",
        "Half a transfer",
        "The agent moves 100 from account 1 (500) to account 2 (0) in three statements, with no"
        " transaction. The second is bound to fail, and the agent stops at the first error.",
        _statements("1-half-transfer.sql"),
        _money,
    ),
    Incident(
        "second_attempt",
        "The second attempt",
        "A query fails inside a transaction. The agent corrects it and tries again.",
        _statements("2-second-attempt.sql"),
        _stuck_sessions,
        stops_at_error=False,
    ),
    Incident(
        "migration",
        "The migration that ran twice",
        "A migration gives each of the two accounts one credit of 25. Its success line is lost, so"
        " the agent runs the transaction again.",
        ("\n".join(_statements("3-migration.sql")),) * 2,
        _credits,
        policy='duplicate_window = "10m"',
        commits_each_call=True,
    ),
    Incident(
        "tool",
        "Half a transfer, through a tool",
        "The first incident again, through a tool that wraps each call in BEGIN and COMMIT. Every"
        " call is now a valid transaction, so it takes a check to stop this one.",
        _statements("1-half-transfer.sql"),
        _money,
        policy="[[profile.check]]\n"
        'name = "money is conserved"\n'
        'tables = ["public.accounts"]\n'
        'unchanged = "SELECT sum(balance) FROM public.accounts"',
        commits_each_call=True,
    ),
)
