"""The incidents, and how one is played against a database."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Final

import psycopg

from pgguard.demo.bank import AGENT, statements
from pgguard.undo import history, runner
from pgguard.undo.model import State

UNDO_COMMAND: Final = f"pgguard undo --user {AGENT} --since 1h --yes"

Connection = psycopg.Connection[Any]


@dataclass(frozen=True)
class Reply:
    text: str
    failed: bool = False
    refused: bool = False


@dataclass(frozen=True)
class Finding:
    """What a direct connection sees afterwards."""

    sound: bool
    verdict: str
    evidence: str = ""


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
    retry: tuple[str, ...] = ()  # the one call that a refusal asks for
    is_undone: bool = False  # its tables are watched, and a person takes the agent's work back


@dataclass(frozen=True)
class Run:
    replies: list[Reply]
    retried: Reply | None
    finding: Finding
    undone: Reply | None = None


def play(incident: Incident, dsn: str, observer: Connection) -> Run:
    replies: list[Reply] = []
    with closing(psycopg.connect(dsn, autocommit=True, prepare_threshold=None)) as agent:
        for call in incident.calls:
            replies.append(_send(agent, call, incident.commits_each_call))
            if replies[-1].failed and incident.stops_at_error:
                break
        retried = None
        if replies[-1].refused and incident.retry:
            retried = _send(agent, "\n".join(incident.retry), incident.commits_each_call)
        undone = _undo(observer) if incident.is_undone else None
        return Run(replies, retried, incident.inspect(observer), undone)


def _undo(person: Connection) -> Reply:
    """What UNDO_COMMAND does."""
    result = runner.apply(person, history.since(person, AGENT, timedelta(hours=1)))
    if result.state is not State.UNDONE:
        return Reply(result.state.replace("_", " ").capitalize(), failed=True)
    tables = [table for step in result.steps for table in step.tables]
    reverted = [f"{t.revert} rows of {t.table} ({', '.join(t.columns)})" for t in tables]
    return Reply(f"Reverted {', '.join(reverted)}")


def _send(agent: Connection, call: str, commit: bool) -> Reply:
    try:
        if not commit:
            return _reply(agent.execute(call))
        with agent.transaction():
            return _reply(agent.execute(call))
    except psycopg.Error as error:
        message = error.diag.message_primary or str(error)
        return Reply(f"ERROR: {message}", failed=True, refused=message.startswith("pgguard["))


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
    verdict = f"{lost} of 500 lost" if lost else "no money lost"
    return Finding(not lost, verdict, f"balances {first} and {second}")


def _stuck_sessions(observer: Connection) -> Finding:
    [(stuck,)] = observer.execute(
        "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        " AND usename = %s AND state = 'idle in transaction (aborted)'",
        [AGENT],
    )
    return Finding(not stuck, f"{stuck or 'no'} session stuck")


def _credits(observer: Connection) -> Finding:
    first, second = _balances(observer)
    [(runs,)] = observer.execute("SELECT count(*) FROM credits WHERE account = 1")
    verdict = "applied once" if runs == 1 else f"applied {runs} times"
    return Finding(runs == 1, verdict, f"balances {first} and {second}")


def _totals(observer: Connection) -> Finding:
    totals = [total for (total,) in observer.execute("SELECT total FROM orders ORDER BY id")]
    lost = totals.count(0)
    verdict = f"{lost} totals lost" if lost else "all restored"
    return Finding(totals == [30, 12, 7], verdict, f"totals {', '.join(map(str, totals))}")


TRANSFER: Final = statements(1)
ALL: Final = (
    Incident(
        "transfer",
        "Half a transfer",
        "The agent moves 100 from account 1 (500) to account 2 (0) in three statements, with no"
        " transaction. The second hits an id that is taken, and the agent stops at any error.",
        TRANSFER,
        _money,
        retry=("BEGIN;", *TRANSFER, "COMMIT;"),
    ),
    Incident(
        "second_attempt",
        "The second attempt",
        "A query fails inside a transaction. The agent corrects it and tries again.",
        statements(2),
        _stuck_sessions,
        stops_at_error=False,
    ),
    Incident(
        "migration",
        "The migration that ran twice",
        "A migration, run as one transaction, gives each account a credit of 25. Its success line"
        " is lost, so the agent runs it again.",
        ("\n".join(statements(3)),) * 2,
        _credits,
        policy='duplicate_window = "10m"',
        commits_each_call=True,
    ),
    Incident(
        "tool",
        "Half a transfer, through a tool",
        "The first incident again, through a tool that wraps each call in BEGIN and COMMIT. Every"
        " call is now a valid transaction, so it takes a check to stop this one.",
        TRANSFER,
        _money,
        policy="[[profile.check]]\n"
        'name = "money is conserved"\n'
        'tables = ["public.accounts"]\n'
        'unchanged = "SELECT sum(balance) FROM public.accounts"',
        commits_each_call=True,
    ),
    Incident(
        "wrong_update",
        "Whole, but wrong",
        "The agent is to waive one order in the north, and its WHERE takes them all. It is a"
        " proper transaction and breaks no rule, so it commits.",
        ("BEGIN; UPDATE orders SET total = 0 WHERE region = 'north'; COMMIT;",),
        _totals,
        policy="journal = true",
        is_undone=True,
    ),
)
