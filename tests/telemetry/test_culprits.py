"""What /status.json says of who blocks whom, held against Postgres's own account."""

import json
from contextlib import suppress

import psycopg
import pytest
from drivers.pgbouncer import start_pgbouncer

from pgguard.telemetry import happenings
from pgguard.telemetry.happenings import Happenings, What, Who
from pgguard.telemetry.status import without_quotations
from support import release, wait_until, wire
from support.wire import dial

DEBIT = "UPDATE accounts SET balance = balance - 1 WHERE id = 1"


def status(proxy):
    return json.loads(proxy.get("/status.json")[1])


@pytest.mark.parametrize(
    ("held", "holds", "waits"),
    [
        (DEBIT, "writes", [DEBIT, f"{DEBIT}; COMMIT"]),
        ("SELECT * FROM public.accounts FOR UPDATE", "locks", [DEBIT]),
        ("LOCK accounts", "locks", ["SELECT * FROM accounts"]),
        ("TABLE accounts", None, ["ALTER TABLE accounts ADD x int", "TABLE accounts"]),
    ],
    ids=["write", "row_lock", "table_lock", "reader_behind_ddl"],
)
def test_the_root_of_a_queue_is_first(db, guard, held, holds, waits):
    proxy = guard(private=True)
    dial(proxy).each("BEGIN", "INSERT INTO t VALUES (1)")  # older, but in nobody's way
    holder = dial(proxy)
    holder.each("BEGIN", held, "SELECT 1")
    waiters = [dial(proxy) for _ in waits]
    for number, (waiter, sql) in enumerate(zip(waiters, waits, strict=True), 1):
        waiter.send(wire.Q(f"BEGIN; {sql}"))
        wait_until(lambda number=number: db.blocked() == number, "the wait")
    assert db.value("SELECT pg_blocking_pids(%s)", [waiters[0].pid]) == [holder.pid]

    wait_until(lambda: status(proxy)["sessions"][0]["likely_blocks"] == len(waits), "the verdict")
    first, *blocked, bystander = status(proxy)["sessions"]
    assert (first["backend_pid"], first["holds"], first["running"]) == (holder.pid, holds, False)
    assert {each["backend_pid"] for each in blocked} == {waiter.pid for waiter in waiters}
    assert {(each["concern"], each["running"]) for each in blocked} == {("blocked", True)}
    assert (bystander["concern"], bystander["last_write"]) == (
        "holding",
        "INSERT INTO t VALUES (?)",
    )


def test_behind_a_pooler_no_made_up_pid_is_shown(db, guard):
    with start_pgbouncer(db.server, "transaction") as port:
        proxy = guard(upstream=f"postgresql://127.0.0.1:{port}")
        for _ in range(5):
            proxy.connect()
        # One made-up pid in a thousand looks real.
        assert [each["backend_pid"] for each in status(proxy)["sessions"]].count(None) >= 4


def test_a_refusal_at_commit_shows_the_write_and_its_check_or_count(guard):
    check = {"name": "solvent", "tables": ["public.accounts"], "after": "SELECT 8675309 < 0"}
    proxy = guard(private=True, check=[check], max_rows_changed=2)
    hidden = "WITH x AS (INSERT INTO t SELECT generate_series(1, 5)) SELECT 1"
    for sql in DEBIT, hidden:
        with pytest.raises(psycopg.Error):
            proxy.connect().execute(f"BEGIN; {sql}; COMMIT")
    groups = {group["name"]: group for group in status(proxy)["event_groups"]}
    failed, capped = groups["check_failed"], groups["too_many_rows"]
    assert (failed["check"], failed["writes"]) == ("solvent", [DEBIT.replace("1", "?")])
    assert (capped["rows_changed"], "INSERT INTO t" in str(capped)) == (5, True)
    assert "8675309" not in proxy.get("/status.json")[1]


def test_everything_in_the_releases_document_is_still_there(guard):
    def shape(value):
        if isinstance(value, list):
            return {("[]", *path) for item in value for path in shape(item)}
        if isinstance(value, dict):
            keys = value.keys() - {"description"}
            return {(key, *path) for key in keys for path in shape(value[key])}
        return {(type(value).__name__,)}

    documents = []
    for proxy in guard(env=release.FIRST.env()), guard(private=True):
        agent = proxy.connect()
        for _ in range(3):
            with suppress(psycopg.Error):
                agent.execute(DEBIT)
        documents.append(status(proxy))
    old, new = documents
    assert shape(old) <= shape(new)
    assert (new["version"], len(new["events"])) == (1, len(old["events"]))


def test_an_agent_in_a_loop_pushes_out_neither_others_nor_its_first_cause():
    seen = Happenings()
    quiet, loud = Who("quiet", "app", "", "a"), Who("loud", "app", "", "a")
    seen.add(quiet, What("refusal", "not_allowed"), 0)
    seen.add(loud, What("refusal", "check_failed"), 1)
    for number in range(1000):
        seen.add(loud, What("refusal", "transaction_failed"), 2)
        seen.add(loud, What("refusal", "missing_where", f"DELETE FROM t{number}"), 3)
    kept = {(group.who, group.what.name): group for group in seen.newest_first()}
    assert kept[loud, "transaction_failed"].count == 1000
    assert kept[loud, "check_failed"].is_first_cause
    assert len(seen.newest_first()) == 1 + happenings.MAX_GROUPS_PER_AGENT

    for number in range(1000):
        seen.add(loud._replace(application_name=str(number)), What("refusal", "not_allowed"), 4)
    assert len(seen.newest_first()) == happenings.MAX_GROUPS
    assert quiet in [group.who for group in seen.newest_first()]


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("p.toml:4: 'rede' is not one of 'read' or 'write'", None),
        (
            """after: syntax error at or near "'secret'" here""",
            "after: syntax error at or near … here",
        ),
        (
            "the server's key: must be a list, not 'a secret'",
            "the server's key: must be a list, not …",
        ),
    ],
)
def test_a_failed_reload_quotes_only_plain_words(message, shown):
    assert without_quotations(message) == (shown or message)
