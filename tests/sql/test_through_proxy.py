"""Text is judged as the server behind the proxy reads it."""

import pytest
from session.common import keyed, refused, transact

from support.wire import Q, dial


def create_writer(db, signature):
    body = "INSERT INTO t SELECT count(*) FROM t RETURNING id"
    db.execute(f"CREATE FUNCTION public.{signature} RETURNS int LANGUAGE sql AS '{body}'")


@pytest.mark.parametrize("extended", [False, True])
@pytest.mark.parametrize(
    ("signature", "call"),
    [
        ("charge(int, int)", "charge(1, 500)"),
        ("cash_out(int)", "cash_out(500)"),
        ("log(text)", "log('paid')"),
        ("scale(int, int)", "scale(1, 2)"),
        ("set_config(text, text)", "set_config('colour', 'red')"),
    ],
)
def test_a_users_function_is_not_taken_for_a_built_in(db, guard, signature, call, extended):
    create_writer(db, signature)
    db.install_ledger()
    client = dial(guard(), extended=extended)
    refused(client.sql(f"SELECT {call}"), "write_outside_transaction")
    assert db.ids() == []
    client.sql(keyed(f"SELECT {call}")).ok()
    refused(client.sql(keyed(f"SELECT {call}")), "already_applied")
    assert db.ids() == [0]


@pytest.mark.parametrize(
    ("encoding", "one", "other"),
    [("EUC_JP", b"\xad\xa1", b"\xad\xa2"), ("UHC", b"\xa2\xe8", b"\xc9\xa1")],
)
def test_characters_that_python_lacks_are_read_and_told_apart(db, guard, encoding, one, other):
    db.execute("CREATE TABLE words (word text)")
    db.install_ledger()
    client = dial(guard(duplicate_window="1m"), client_encoding=encoding)
    client.encoding = "latin-1"  # any bytes
    for word in (one, other):
        client.run(Q(b"BEGIN; INSERT INTO words VALUES ('%b'); COMMIT" % word)).ok()
        client.run(
            Q(b"/* pgguard key='%b' */ INSERT INTO words VALUES ('%b.')" % (word, word))
        ).ok()
    stored = db.column("SELECT convert_to(word, %s) FROM words", [encoding])
    assert stored == [one, one + b".", other, other + b"."]


def test_a_character_that_postgres_does_not_read_runs_nothing(db, guard):
    # Postgres takes GBK's one-byte euro sign for the first half of a character.
    text = b"BEGIN; INSERT INTO t VALUES (length('\x80')); COMMIT"
    for endpoint in (db, guard()):
        client = dial(endpoint, client_encoding="GBK")
        client.encoding = "latin-1"
        assert client.run(Q(text)).errors
    assert db.ids() == []


@pytest.mark.parametrize(
    ("signature", "call", "since"),
    [
        ("uuidv7()", "uuidv7()", 18),
        ("random(int, int)", "random(1, 6)", 17),
        ("json_scalar(int)", "json_scalar(1)", 17),
        ("regexp_count(text, text)", "regexp_count('a', 'b')", 15),
    ],
)
def test_a_later_versions_built_in_is_the_users_own_function(db, guard, signature, call, since):
    create_writer(db, signature)
    reply = dial(guard()).sql(f"SELECT {call}")
    if db.server.version < since:
        refused(reply, "write_outside_transaction")
    else:
        reply.ok()
    assert db.ids() == []


def test_system_user_is_a_column_until_it_is_a_keyword(db, guard):
    db.execute("""CREATE TABLE logins AS SELECT unnest('{x,y}'::text[]) AS "system_user" """)
    client = dial(guard(require_where=True))
    reply = transact(client, "DELETE FROM logins WHERE system_user = 'x'")
    if db.server.version >= 16:
        refused(reply, "missing_where")
        assert db.column("TABLE logins") == ["x", "y"]
    else:
        reply.ok()
        transact(client, "INSERT INTO logins (system_user) VALUES ('z')").ok()
        assert db.column("TABLE logins") == ["y", "z"]


def test_a_syntax_error_keeps_the_servers_hint(db, guard):
    sql = "SELECT * FROM t LIMIT 10, 5"
    hint = dial(db).sql(sql).error["H"]
    assert hint in refused(dial(guard()).sql(sql), "unparsable").message
