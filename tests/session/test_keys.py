"""Work under one key is applied once."""

import json

import pytest
from session.common import (
    BAD_READ,
    CREDIT,
    DEBIT,
    DEBITED,
    DUPLICATE,
    MOVED,
    ORPHAN,
    READ,
    UNTOUCHED,
    attempt,
    failed,
    insert,
    keyed,
    refused,
    transact,
)

from support.wire import CopyData, CopyDone, Q, Sync, X, dial

DSN_KEY = {"options": "-c pgguard.key=k"}
SOURCES = {
    "begin": ([keyed("BEGIN"), DEBIT], {}),
    "read": (["BEGIN", keyed(READ), DEBIT], {}),
    "first write": (["BEGIN", READ, f"{DEBIT} /* pgguard key='k' */"], {}),
    "set local": (["BEGIN", "SET LOCAL pgguard.key = 'k'", DEBIT], {}),
    "dsn": (["BEGIN", DEBIT], DSN_KEY),
}


def outcome(db, key="k"):
    return dial(db).sql(f"SELECT status FROM pgguard.outcome('{key}')").value


@pytest.mark.parametrize("source", SOURCES)
def test_a_repeat_gets_the_stored_receipt_and_runs_nothing(db, guard, connect, ledger, source):
    opening, options = SOURCES[source]
    proxy = guard(autocommit_writes="allow")
    first = connect(proxy, **options)
    first.each(*opening, CREDIT, "COMMIT")
    receipt = first.show("receipt")
    assert (receipt["outcome"], receipt["key"]) == ("committed", "k")

    second = connect(proxy, **options)
    *_, repeat, rest, _ = attempt(second, *opening, CREDIT, "COMMIT")
    stored = json.loads(refused(repeat, "already_applied").detail)
    assert (stored["id"], stored["outcome"]) == (receipt["id"], "committed")
    assert stored["writes"] == receipt["writes"]
    assert (repeat.tags, rest.tags, db.balances()) == ([], [], MOVED)
    assert second.show("receipt")["outcome"] == "already_applied"


def test_what_follows_already_applied_never_says_to_send_the_unit_again(guard, connect, ledger):
    client = connect(guard())
    transact(client, keyed(DEBIT), CREDIT).ok()
    for reply in attempt(client, "BEGIN", keyed(DEBIT), CREDIT, "COMMIT")[2:]:
        assert "already" in reply.message


def test_a_key_holds_for_a_unit_in_one_request(db, guard, connect, ledger):
    client = connect(guard())
    unit = [keyed("BEGIN"), DEBIT, CREDIT, "COMMIT"]
    assert client.sql(*unit).tags == ["BEGIN", "UPDATE 1", "UPDATE 1", "COMMIT"]
    refused(client.sql(*unit), "already_applied", "I")
    assert db.balances() == MOVED


def test_a_key_holds_for_a_hidden_write(db, guard, connect, ledger, routines):
    client = connect(guard())
    assert client.sql(keyed("SELECT debit(1, 100)")).value == "400"
    refused(client.sql(keyed("SELECT debit(1, 100)")), "already_applied", "I")
    assert db.balances() == DEBITED


def test_a_key_holds_for_copy(db, guard, connect, ledger):
    client = connect(guard())
    copy = client.request(keyed("COPY credits (amount) FROM STDIN"))
    client.send(copy)
    client.read_until("G")
    client.run(CopyData("1\n2\n"), CopyDone, Sync * client.extended, ready=1).ok()
    refused(client.run(copy), "already_applied", "I")
    assert db.column("SELECT amount FROM credits") == [1, 2]


def test_a_different_first_write_is_a_reused_key(db, guard, connect, ledger):
    client = connect(guard())
    client.sql(keyed(insert(1))).ok()
    error = refused(client.sql(keyed(insert(2))), "key_reused", "I")
    assert json.loads(error.detail)["outcome"] == "committed"
    assert db.ids() == [1]


def test_different_parameters_are_a_reused_key(db, guard, ledger):
    client = dial(guard())
    sql = keyed("INSERT INTO orders VALUES (4, $1, length($2))")
    client.run(X(sql, "ab", "c"), Sync).ok()
    for values in ("ab", "d"), ("a", "bc"), ("ab", None):
        refused(client.run(X(sql, *values), Sync), "key_reused", "I")
    refused(client.run(X(sql, "ab", "c"), Sync), "already_applied", "I")
    assert db.value(READ) == 4


def test_a_repeat_is_known_however_the_key_and_the_statements_travel(db, guard, ledger):
    client = dial(guard())
    client.run(Q(f"{keyed('BEGIN')};\n  {DEBIT};\n  COMMIT;")).ok()
    refused(client.run(Q(keyed(DEBIT))), "already_applied")
    refused(client.run(X(keyed(DEBIT)), Sync), "already_applied")
    refused(transact(client, "SET LOCAL pgguard.key = 'k'", DEBIT + ";"), "already_applied")
    assert db.balances() == DEBITED


def test_a_digest_replaces_the_first_write_as_the_identity(db, guard, connect, ledger):
    client = connect(guard())
    comment = "/* pgguard key='k' digest='{}' */ "
    client.sql(comment.format("a") + insert(1)).ok()
    refused(client.sql(comment.format("a") + insert(2)), "already_applied")
    refused(client.sql(comment.format("b") + insert(1)), "key_reused")
    assert db.ids() == [1]


def test_an_attempt_that_does_not_commit_leaves_its_key_free(db, guard, connect, ledger, deferred):
    client = connect(guard())
    for ending in ["ROLLBACK"], [DUPLICATE, "COMMIT"], [ORPHAN, "COMMIT"]:
        attempt(client, keyed("BEGIN"), DEBIT, *ending)
        assert outcome(db) == "not_found"
    failed(client.sql(keyed(ORPHAN)), "23503", "I")
    client.each(keyed("BEGIN"), CREDIT, DEBIT, "COMMIT")
    assert (db.balances(), outcome(db)) == (MOVED, "committed")


def test_a_key_ends_with_its_transaction(db, guard, connect, ledger):
    client = connect(guard())
    client.each(keyed("BEGIN"), insert(1), "COMMIT AND CHAIN", insert(2), "COMMIT")
    client.each(keyed("BEGIN", "unused"), "ROLLBACK", "BEGIN", insert(3), "COMMIT")
    assert (db.ids(), outcome(db, "unused")) == ([1, 2, 3], "not_found")


def test_keys_belong_to_the_login_role(db, guard, ledger):
    other = db.create_role("IN ROLE agent")
    proxy = guard()
    dial(proxy).sql(keyed(DEBIT)).ok()
    client = dial(proxy, other)
    client.sql(keyed(DEBIT)).ok()
    client.each("SET ROLE agent")
    refused(client.sql(keyed(DEBIT)), "key_reused")
    assert db.balances() == [300, 0]


def test_a_claim_erased_by_rollback_to_is_made_again(db, guard, connect, ledger):
    client = connect(guard())
    for _ in range(2):
        attempt(client, keyed("BEGIN"), "SAVEPOINT s", DUPLICATE, "ROLLBACK TO s", DEBIT, "COMMIT")
        assert (db.balances(), outcome(db)) == (DEBITED, "committed")


def test_work_undone_whole_by_rollback_to_leaves_no_marker_that_claims_it(db, guard, ledger):
    client = dial(guard())
    attempt(client, keyed("BEGIN"), "SAVEPOINT s", DEBIT, "ROLLBACK TO s", "COMMIT")
    stored = dial(db).sql("SELECT receipt FROM pgguard.outcome('k')").value
    assert stored is None or json.loads(stored)["writes"] == []
    assert db.balances() == UNTOUCHED


def test_a_key_in_the_dsn_does_not_excuse_a_lone_write(db, guard, connect, ledger):
    replies = attempt(connect(guard(), **DSN_KEY), DEBIT, DUPLICATE, CREDIT)
    assert [reply.rule for reply in replies] == ["write_outside_transaction"] * 3
    assert db.balances() == UNTOUCHED


@pytest.mark.parametrize("mode", ["single", "allow"])
def test_a_key_in_the_dsn_is_not_spent_on_half_a_script(db, guard, ledger, mode):
    attempt(dial(guard(autocommit_writes=mode), **DSN_KEY), DEBIT, DUPLICATE, CREDIT)
    assert db.balances() == UNTOUCHED


def test_a_key_in_the_dsn_covers_one_writing_transaction(db, guard, ledger):
    client = dial(guard(), **DSN_KEY)
    transact(client, READ).ok()
    transact(client, insert(1)).ok()
    refused(transact(client, insert(2)), "key_reused")
    assert db.ids() == [1]


def test_a_bad_key_is_refused_and_never_ignored(db, guard, connect, ledger):
    client = connect(guard(autocommit_writes="allow"))
    for unit in (
        [keyed(insert(1), "")],
        [keyed(insert(1), "k" * 5000)],
        [f"/* pgguard key=k */ {insert(1)}"],
        [f"/* pgguard key='k */ {insert(1)}"],
        [f"/* pgguard kye='k' */ {insert(1)}"],
        ["SET LOCAL pgguard.key = ''", insert(1)],
        ["SET pgguard.key = 'k'", insert(1)],
        [insert(1), keyed(insert(2))],
        [insert(1), "SET LOCAL pgguard.key = 'k'"],
        [keyed(READ, "a"), keyed(insert(1), "b")],
        ["SELECT set_config('pgguard.key', 'k', true)", insert(1)],
    ):
        assert transact(client, *unit).rule == "key_required", unit
    client.each("BEGIN", insert(1))
    refused(client.sql(keyed("COMMIT")), "key_required", "I")
    assert db.ids() == []


def test_a_key_is_text_whatever_it_holds(db, guard, connect, ledger):
    client = connect(guard())
    unit = ["""SET LOCAL pgguard.key = 'é''); DROP TABLE t; --\\"'""", DEBIT]
    transact(client, *unit).ok()
    assert client.show("receipt")["key"] == "é'); DROP TABLE t; --\\\""
    refused(transact(client, *unit), "already_applied")
    assert (db.balances(), db.ids()) == (DEBITED, [])


def test_a_key_inside_a_literal_is_no_key(guard, connect, ledger):
    sql = "INSERT INTO orders VALUES (4, $$/* pgguard key='k' */$$, 0)"
    refused(connect(guard()).sql(sql), "write_outside_transaction")


def test_a_key_on_maintenance_is_refused(db, guard, connect, ledger):
    refused(connect(guard()).sql(keyed("CREATE INDEX CONCURRENTLY i ON t (id)")), "key_required")
    assert db.value("SELECT to_regclass('i')") is None


def test_require_key_stops_every_write_without_one(db, guard, connect, ledger, routines):
    client = connect(guard(require_key=True, autocommit_writes="allow"))
    refused(client.sql(DEBIT), "key_required", "I")
    assert client.sql("SELECT debit(1, 100)").errors
    for write in DEBIT, "SELECT debit(1, 100)", "CALL transfer(1)", "TRUNCATE accounts":
        refused(transact(client, write), "key_required")
    transact(client, READ, "SELECT total()").ok()
    assert db.balances() == UNTOUCHED
    transact(client, keyed(DEBIT), CREDIT).ok()
    assert db.balances() == MOVED


def test_a_key_without_a_ledger_names_the_command(db, guard, connect):
    client = connect(guard())
    for reply in client.sql(keyed(insert(1))), transact(client, keyed(insert(1))):
        assert "pgguard ledger install" in refused(reply, "ledger_missing").message
    assert db.ids() == []
    db.install_ledger()
    client.sql(keyed(insert(1))).ok()
    assert db.ids() == [1]


def test_a_key_leaves_room_to_set_the_isolation_level(db, guard, connect, ledger):
    client = connect(guard())
    client.each(keyed("BEGIN"), "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", DEBIT, "COMMIT")
    assert (db.balances(), outcome(db)) == (DEBITED, "committed")


def test_a_keyed_transaction_cannot_be_prepared(db, guard, ledger):
    client = dial(guard())
    client.each(keyed("BEGIN"), DEBIT)
    refused(client.sql("PREPARE TRANSACTION 'x'"), "not_allowed")


def test_the_outcome_can_be_looked_up_through_the_proxy(db, guard, connect, ledger):
    proxy = guard()
    writer, asker = connect(proxy), connect(proxy)
    lookup = "SELECT status FROM pgguard.outcome('k')"
    assert asker.sql(lookup).value == "not_found"
    writer.each(keyed("BEGIN"), DEBIT)
    assert asker.sql(lookup).value == "in_progress"
    writer.each("COMMIT")
    assert asker.sql(lookup).value == "committed"
    attempt(asker, "BEGIN", BAD_READ)
    assert asker.sql(lookup).value == "committed"
    asker.each("ROLLBACK", "BEGIN ISOLATION LEVEL REPEATABLE READ")
    assert asker.sql(lookup).errors


@pytest.mark.parametrize("opening", ["BEGIN", keyed("BEGIN")])
@pytest.mark.parametrize("first", [READ, insert(1)])
def test_a_key_that_never_ran_does_not_name_a_revived_transaction(
    db, guard, connect, ledger, opening, first
):
    client = connect(guard())
    client.each(opening, first, "SAVEPOINT s")
    failed(client.sql(BAD_READ, "ROLLBACK", keyed("BEGIN", "next")), "42703", "E")
    failed(client.sql("SET LOCAL pgguard.key = 'late'"), "25P02", "E")
    client.each("ROLLBACK TO s", DEBIT, "COMMIT")
    assert db.balances() == DEBITED
    assert outcome(db, "next") == outcome(db, "late") == "not_found"
    assert outcome(db) == ("not_found" if opening == "BEGIN" else "committed")


def test_a_keyed_write_under_read_only_fails_as_it_would_directly(db, guard, connect, ledger):
    unit = ["BEGIN READ ONLY", keyed(insert(1)), "COMMIT"]
    ours, theirs = [connect(each).sql(*unit) for each in (guard(recovery="off"), db)]
    assert (ours.sqlstate, ours.error.get("W"), ours.status) == ("25006", None, theirs.status)


def test_a_transaction_that_lifts_its_read_only_is_still_applied_once(db, guard, connect, ledger):
    client = connect(guard())
    unit = [keyed("BEGIN READ ONLY"), "SET TRANSACTION READ WRITE", DEBIT, "COMMIT"]
    client.sql(*unit).ok()
    refused(client.sql(*unit), "already_applied")
    assert db.balances() == DEBITED
