"""A check's first value is the data before the first write, and values compare as values."""

import pytest
from session.common import CREDIT, DEBIT, MOVED, UNTOUCHED, insert, refused, transact

from support.wire import dial

SAME = {"name": "same", "tables": ["public.cell"], "unchanged": "SELECT v FROM public.cell"}
EQUAL = [
    ("numeric", "500", "500.00"),
    ("interval", "1 day", "24 hours"),
    ("numeric[]", "{1.0,2}", "{1,2.00}"),
    ("jsonb", '{"a": 1.0}', '{"a": 1.00}'),
    ("float8", "0", "-0"),
    ("float8", "NaN", "NaN"),
    ("text", None, None),
    ("text", "it's \\ ü", "it's \\ ü"),
    ("json", '{"a": 1}', '{"a": 1}'),
]
UNEQUAL = [
    ("text", "1.1", "1.10"),
    ("varchar(9)", "5", "5.0"),
    ("text", "a", "a "),
    ("text", None, ""),
    ("text", "NULL", None),
    ("numeric", "500", "500.000000000000000000001"),
    ("jsonb", '"1.1"', '"1.10"'),
    ("jsonb", "null", None),
    ("json", '{"a": 1}', '{"a": 2}'),
    ("int[]", "{1,2}", "{2,1}"),
]
EMPTY = "SELECT count(*) = 0 FROM public.t"


def change(db, client, kind, first, last, *settings):
    """The rule met by a transaction that changes the checked value."""
    db.execute(f"DROP TABLE IF EXISTS cell; CREATE TABLE cell (v {kind})")
    db.execute(f"INSERT INTO cell VALUES (%s::{kind})", [first])
    literal = db.value("SELECT quote_nullable(%s::text)", [last])
    reply = transact(client, f"UPDATE cell SET v = {literal}", *settings)
    return reply.rule or reply.message or None


def test_unchanged_passes_an_equal_value_that_is_written_differently(db, guard):
    client = dial(guard(check=[SAME]))
    assert [case for case in EQUAL if change(db, client, *case)] == []


def test_unchanged_stops_a_different_value_that_is_written_alike(db, guard):
    client = dial(guard(check=[SAME]))
    assert [case for case in UNEQUAL if change(db, client, *case) != "check_failed"] == []


def test_output_settings_neither_fake_nor_hide_a_change(db, guard):
    client = dial(guard(check=[SAME]))
    for kind, value, setting in (
        ("timestamptz", "2026-01-02 03:04+00", "timezone = 'Asia/Tokyo'"),
        ("date", "2026-01-02", "datestyle = 'SQL, DMY'"),
        ("interval", "-1 day 2 hours", "intervalstyle = sql_standard"),
        ("bytea", "abc", "bytea_output = escape"),
        ("float8", "0.1234567890123456", "extra_float_digits = -10"),
        ("text", "ü", "client_encoding = latin1"),
    ):
        assert change(db, client, kind, value, value, f"SET LOCAL {setting}") is None, setting
    client.each("SET extra_float_digits = -10")
    assert change(db, client, "float8", "1.00000001", "1.00000002") == "check_failed"


def test_unchanged_compares_every_row(db, guard):
    query = "SELECT balance FROM public.accounts ORDER BY 1"
    client = dial(guard(check=[{**SAME, "tables": ["public.accounts"], "unchanged": query}]))
    for sql in CREDIT, DEBIT, "DELETE FROM accounts", "INSERT INTO accounts VALUES (3, 500)":
        refused(transact(client, sql), "check_failed")
    transact(client, "UPDATE accounts SET balance = 500 - balance").ok()
    assert db.balances() == [0, 500]


@pytest.mark.parametrize(
    "source",
    [
        EMPTY,
        "SELECT yes FROM public.emptiness",
        "SELECT public.is_empty_stable()",
        "SELECT public.is_empty_volatile()",
        "SELECT yes FROM public.volatile_emptiness",
        "SELECT public.is_empty_by_proxy()",
    ],
    ids=["table", "view", "stable", "volatile", "volatile in a view", "volatile in a stable"],
)
def test_a_first_value_is_the_data_before_any_write(db, guard, source):
    db.execute(f"""
        CREATE FUNCTION is_empty_stable() RETURNS bool STABLE LANGUAGE plpgsql
            AS 'BEGIN RETURN ({EMPTY}); END';
        CREATE FUNCTION is_empty_volatile() RETURNS bool LANGUAGE plpgsql
            AS 'BEGIN RETURN ({EMPTY}); END';
        CREATE FUNCTION is_empty_by_proxy() RETURNS bool STABLE LANGUAGE plpgsql
            AS 'BEGIN RETURN public.is_empty_volatile(); END';
        CREATE VIEW emptiness (yes) AS {EMPTY};
        CREATE VIEW volatile_emptiness (yes) AS SELECT is_empty_volatile();
        CREATE FUNCTION clear() RETURNS void LANGUAGE sql AS 'DELETE FROM t'
    """)
    checks = [
        {"name": "was empty", "tables": ["public.accounts"], "before": source},
        {"name": "stays so", "tables": ["public.orders"], "unchanged": source},
    ]
    client = dial(guard(check=checks))
    refused(transact(client, insert(1), "DELETE FROM orders"), "check_failed")
    transact(client, insert(1), DEBIT, CREDIT).ok()
    for clearing in "DELETE FROM t", "SELECT clear()", "TRUNCATE t":
        reply = transact(client, clearing, DEBIT)
        assert (reply.rule, db.balances(), db.ids()) == ("check_failed", MOVED, [1]), clearing


def test_a_later_commit_by_another_session_does_not_change_a_first_value(db, guard, connect):
    client = connect(guard(check=[{"name": "n", "tables": ["public.accounts"], "before": EMPTY}]))
    client.each("BEGIN", DEBIT)
    db.execute(insert(1))
    client.each(CREDIT, "COMMIT", "BEGIN", DEBIT)
    db.execute("DELETE FROM t")
    refused(client.sql("COMMIT"), "check_failed", "I")
    assert db.balances() == MOVED


def test_a_role_taken_after_the_first_write_does_not_fake_a_first_value(db, guard, tenant):
    """The tenant sees two of the three orders, so a delete of the third must not pass for it."""
    db.execute("ALTER TABLE orders OWNER TO agent")
    count = "SELECT count(*) FROM public.orders"
    client = dial(guard(check=[{"name": "n", "tables": ["public.orders"], "unchanged": count}]))
    reply = transact(client, "DELETE FROM orders WHERE id = 3", f"SET LOCAL ROLE {tenant}")
    refused(reply, "check_failed")
    assert (db.value(count), db.balances()) == (3, UNTOUCHED)
