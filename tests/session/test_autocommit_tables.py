"""A framework keeps its own state outside transactions, and the guard stays on for the rest."""

import pytest
from session.common import DEBIT, UNTOUCHED, failed, insert, refused, transact

from support import wait_until
from support.wire import dial

OWN = {"autocommit_tables": ["*.checkpoint*"]}
SAVE = "INSERT INTO checkpoints VALUES (1)"
SAVED = "SELECT count(*) FROM checkpoints"


@pytest.fixture(autouse=True)
def checkpoints(db, ledger, routines):
    db.execute("CREATE TABLE checkpoints (step int)")


@pytest.mark.parametrize(
    "keys",
    [{}, {"require_key": True}, {"duplicate_window": "1h"}, {"max_rows_changed": 9}],
    ids=str,
)
def test_its_writes_need_no_transaction_or_key_and_may_repeat(db, guard, connect, keys):
    client = connect(guard(**OWN, **keys))
    client.each(SAVE, SAVE, "CREATE TABLE checkpoint_blobs (at timestamptz DEFAULT now())")
    for _ in range(2):
        client.sql(SAVE, SAVED, SAVE).ok()
        transact(client, SAVE).ok()
    failed(client.sql(SAVE, SAVED, SAVE, "INSERT INTO checkpoints VALUES (1 / 0)"), "22012")
    assert db.value(SAVED) == 8


@pytest.mark.parametrize(
    "statements",
    [
        [DEBIT],
        [SAVE, DEBIT],
        [SAVE, "SELECT debit(1, 1)"],
        ["INSERT INTO checkpoints VALUES (debit(1, 1))"],
        ["INSERT INTO checkpoints SELECT id FROM accounts"],
        [f"WITH d AS ({DEBIT}) {SAVE}"],
        ["DROP TABLE checkpoints CASCADE"],
    ],
    ids=str,
)
def test_anything_else_is_still_a_lone_write(db, guard, connect, statements):
    reply = connect(guard(**OWN)).sql(*statements)
    assert reply.rule in ("write_outside_transaction", "multi_statement_write")
    assert (db.value(SAVED), db.balances()) == (0, UNTOUCHED)


def test_a_bare_name_is_exempt_only_where_its_schema_is_sure(guard):
    own = {"autocommit_tables": ["public.checkpoints"]}
    refused(dial(guard(**own)).sql(SAVE), "write_outside_transaction")
    dial(guard(**own, search_path=["public"])).sql(SAVE).ok()


def test_permissions_and_caps_still_apply(db, guard):
    client = dial(guard(**OWN, require_where=True, max_rows_changed=2, allow=["read", "write"]))
    refused(client.sql("DELETE FROM checkpoints"), "missing_where")
    refused(client.sql("DROP TABLE checkpoints"), "not_allowed")
    refused(client.sql("INSERT INTO checkpoints VALUES (1), (2), (3)"), "too_many_rows")
    assert db.value(SAVED) == 0


def test_a_checkpoint_does_not_disguise_other_work(db, guard):
    client = dial(guard(**OWN, duplicate_window="1h"))
    transact(client, SAVE, DEBIT).ok()
    refused(transact(client, "INSERT INTO checkpoints VALUES (2)", DEBIT), "already_applied")
    for step in 3, 4:
        transact(client, "SELECT total()", f"INSERT INTO checkpoints VALUES ({step})").ok()
    keyed = dial(guard(**OWN, require_key=True))
    refused(transact(keyed, SAVE, "SELECT debit(1, 1)"), "key_required")
    assert db.balances() == [400, 0]


def test_it_neither_spends_nor_resets_nor_obeys_the_budget(db, guard, connect):
    client = connect(guard(**OWN, retry_attempts=2))
    for _ in range(3):
        failed(client.sql("INSERT INTO checkpoints VALUES (1 / 0)"), "22012")
    for _ in range(2):
        refused(client.sql(DEBIT), "write_outside_transaction")
        client.each(SAVE)
    client.each(SAVED, "BEGIN", SAVE, "COMMIT")
    refused(transact(client, SAVE, insert(1)), "budget_exhausted")
    client.sql(SAVED, "SELECT * FROM t").ok()
    for _ in range(2):
        failed(client.sql("SELECT nope FROM t"), "42703")
        client.each(SAVED)
    refused(client.sql(SAVED, "SELECT * FROM t"), "budget_exhausted")
    assert (db.value(SAVED), db.ids()) == (3, [])


def test_errors_recall_the_agents_commits_and_not_the_frameworks(guard):
    client = dial(guard(**OWN))
    transact(client, DEBIT).ok()
    client.each(*[SAVE] * 5)
    message = refused(client.sql(insert(1)), "write_outside_transaction").message
    assert "UPDATE accounts" in message
    assert "checkpoints" not in message


def test_the_log_names_the_key_that_admits_a_known_framework(guard):
    proxy = guard(
        tables=["*.checkpoints", "*.t", "public.knex_migrations"], allow=["read", "write"]
    )
    client = dial(proxy, application_name="app")
    for sql in (
        SAVE,
        "SELECT FROM knex_migrations",
        "SELECT FROM public.alembic_version",
        "CREATE FUNCTION pg_temp.testfunc() RETURNS int LANGUAGE sql AS 'SELECT 1'",
        insert(1),
    ):
        assert client.sql(sql).rule
    dbt = dial(proxy, application_name="dbt")
    dbt.each("BEGIN", "BEGIN")
    refused(dbt.sql("COMMIT"), "phantom_transaction")
    wait_until(lambda: len(proxy.events("refusal")) == 6)
    assert [(e.get("framework"), e.get("admitted_by")) for e in proxy.events("refusal")] == [
        ("LangGraph", "autocommit_tables"),
        ("Knex", "search_path"),
        ("Alembic", "tables"),
        ("Sequelize", "temporary_objects"),
        (None, None),
        ("dbt", "phantom_transactions"),
    ]
