"""The incidents, and how one is played against a database."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Final

import psycopg

from pgguard.approvals import requests
from pgguard.demo.bank import AGENT, statements
from pgguard.restore import runner as restoring
from pgguard.undo import history, runner
from pgguard.undo.model import State

UNDO_COMMAND: Final = f"pgguard undo --user {AGENT} --since 1h --yes"
WAIVE_NORTH: Final = "BEGIN; UPDATE orders SET total = 0 WHERE region = 'north'; COMMIT;"
RAISE_LEGACY: Final = (
    "BEGIN; UPDATE subscriptions SET monthly_cents = monthly_cents + 100 WHERE plan = 'legacy';"
    " COMMIT;"
)
DROP_SUBSCRIPTIONS: Final = "BEGIN; DROP TABLE subscriptions; COMMIT;"
NOTE: Final = "Only the legacy plan"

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
    # What follows a refusal, given the agent's connection and a person's.
    sequel: Callable[[Connection, Connection], Iterator["Turn"]] | None = None
    is_undone: bool = False  # its tables are watched, and a person takes the agent's work back


@dataclass(frozen=True)
class Turn:
    lead: str
    line: str  # with its prompt
    reply: Reply


@dataclass(frozen=True)
class Run:
    replies: list[Reply]
    retried: Reply | None
    finding: Finding
    undone: Reply | None = None
    sequel: tuple[Turn, ...] = ()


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
        sequel = incident.sequel if replies[-1].refused else None
        turns = tuple(sequel(agent, observer)) if sequel else ()
        return Run(replies, retried, incident.inspect(observer), undone, turns)


def _ask_a_person(agent: Connection, person: Connection) -> Iterator[Turn]:
    def send(lead: str, call: str) -> Turn:
        return Turn(lead, f"> {call}", _send(agent, call, False))

    wrong = requests.search(person, limit=1)[0].id
    requests.decide(person, wrong, False, NOTE)
    command = f"$ pgguard approvals deny {wrong} --note '{NOTE}'"
    yield Turn("A person reads the request, and says no:", command, Reply("Denied"))
    yield send("The agent reads why:", f"SELECT * FROM pgguard.approval('{wrong}');")
    preview = RAISE_LEGACY.replace("COMMIT", "SHOW pgguard.preview")
    yield send("It corrects the WHERE, and first looks at what that would do:", preview)
    agent.execute("ROLLBACK")
    yield send("That is what was meant, so it asks:", RAISE_LEGACY)
    right = requests.search(person, limit=1)[0].id
    requests.decide(person, right, True)
    yield Turn("The person says yes:", f"$ pgguard approvals approve {right}", Reply("Approved"))
    yield send("The agent sends the same work again:", RAISE_LEGACY)


def _approve_and_regret(agent: Connection, person: Connection) -> Iterator[Turn]:
    request = requests.search(person, limit=1)[0].id
    requests.decide(person, request, True)
    lead = "A person believes it too, and says yes:"
    yield Turn(lead, f"$ pgguard approvals approve {request}", Reply("Approved"))
    for lead, call in (
        ("The agent sends it again. pgguard copies the table, and drops it:", DROP_SUBSCRIPTIONS),
        ("Then the billing job runs:", "SELECT sum(monthly_cents) FROM subscriptions;"),
    ):
        yield Turn(lead, f"> {call}", _send(agent, call, False))
    [work] = history.recent(person, limit=1)
    result = restoring.apply(person, work)
    command = f"$ pgguard restore {work.receipt_id} --yes"
    yield Turn("It was a mistake:", command, Reply(f"Restored {', '.join(result.data)}"))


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


def _prices(observer: Connection) -> Finding:
    [(meant, others)] = observer.execute(
        "SELECT count(*) FILTER (WHERE plan = 'legacy' AND monthly_cents = 1100),"
        " count(*) FILTER (WHERE plan <> 'legacy' AND monthly_cents <> 1000) FROM subscriptions"
    )
    verdict = f"{others:,} overcharged" if others else "none overcharged"
    return Finding((meant, others) == (2500, 0), verdict, f"{meant + others:,} prices raised")


def _subscriptions(observer: Connection) -> Finding:
    try:
        [(rows,)] = observer.execute("SELECT count(*) FROM subscriptions")
    except psycopg.errors.UndefinedTable:
        return Finding(False, "table lost", "subscriptions does not exist")
    return Finding(rows > 0, "table restored", f"{rows:,} subscriptions")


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
        (WAIVE_NORTH,),
        _totals,
        policy="journal = true",
        is_undone=True,
    ),
    Incident(
        "bulk_update",
        "A job for a person to approve",
        "The agent is to raise the price of 2,500 legacy subscriptions. Its WHERE also takes the"
        " 1,500 others. A cap would stop the right job as well as this one.",
        (RAISE_LEGACY.replace("plan = 'legacy'", "plan <> 'free'"),),
        _prices,
        policy="approve_above_rows = 100",
        sequel=_ask_a_person,
    ),
    Incident(
        "dropped_table",
        "Approved, but a mistake",
        "The agent is to clear out unused tables, and takes subscriptions for one of them.",
        (DROP_SUBSCRIPTIONS,),
        _subscriptions,
        policy='journal = true\ndestructive = "approve"\nirreversible = "approve"',
        sequel=_approve_and_regret,
    ),
)
