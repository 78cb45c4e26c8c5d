"""pgguard reads SQL as the server will, or does not let it run."""

import pytest
from session.common import (
    CONSERVED,
    CREDIT,
    DEBIT,
    READ,
    UNTOUCHED,
    attempt,
    failed,
    keyed,
    refused,
    transact,
)

from support.wire import Q, Sync, X, dial

# One literal with standard strings; without them, a literal and then a write.
BACKSLASH = rf"SELECT 'a\''; {DEBIT}; --'"
# In Shift JIS the second byte of this character is a backslash.
TRAILING_5C = f"SELECT E'表'; {DEBIT}; --'"


@pytest.mark.parametrize(
    ("name", "codec", "word"),
    [("LATIN1", "latin-1", "café"), ("SJIS", "shift_jis", "表示"), ("'utf-8'", "utf-8", "żółw")],
)
def test_text_travels_in_the_clients_encoding(db, guard, connect, ledger, name, codec, word):
    db.execute(f"CREATE TABLE {word} (word text PRIMARY KEY)")
    client = connect(guard(), client_encoding=name)
    client.encoding = codec
    write = f"INSERT INTO {word} VALUES ('{word}')"
    client.sql(keyed(write, word)).ok()
    receipt = client.show("receipt")
    assert (receipt["key"], receipt["writes"][0]["tables"]) == (word, [word])
    assert f"INSERT {word}" in failed(transact(client, write), "23505").message
    assert word in refused(client.sql(keyed(write, word)), "already_applied").message
    refused(connect(guard()).sql(keyed(write, word)), "already_applied")
    assert db.column(f"TABLE {word}") == [word]


def test_a_multibyte_character_hides_no_write(db, guard):
    client = dial(guard())
    client.each("SET client_encoding = 'SJIS'")
    refused(client.run(Q(TRAILING_5C.encode("shift_jis"))), "write_outside_transaction")
    assert db.balances() == UNTOUCHED


def test_bytes_that_are_not_text_never_run(guard):
    client = dial(guard())
    assert client.run(Q(b"SELECT '\xff\xfe'")).sqlstate in ("42601", "22021")
    assert client.sql(READ).value == "3"


def test_a_backslash_means_what_the_session_says(db, guard):
    client = dial(guard())
    assert client.run(Q(BACKSLASH)).tags == ["SELECT 1"]
    client.each("SET standard_conforming_strings = off")
    assert client.run(Q(BACKSLASH)).rule in ("write_outside_transaction", "unparsable")
    assert client.sql("SELECT 'no backslash'").value == "no backslash"
    assert db.balances() == UNTOUCHED


@pytest.mark.parametrize(
    ("change", "sql"),
    [
        ("SET standard_conforming_strings = off", BACKSLASH.encode()),
        ("SELECT set_config('standard_conforming_strings', 'off', false)", BACKSLASH.encode()),
        ("SET client_encoding = 'SJIS'", TRAILING_5C.encode("shift_jis")),
    ],
    ids=["set", "set_config", "encoding"],
)
def test_a_change_of_dialect_holds_for_text_already_in_the_pipeline(db, guard, change, sql):
    proxy = guard()
    dial(proxy).run(Q(change), Q(sql))
    dial(proxy, client_encoding="LATIN1").run(X(change), Q(sql), Sync, ready=1)
    assert db.balances() == UNTOUCHED


def test_a_split_query_is_read_in_the_dialect_in_which_it_arrived(db, guard):
    client = dial(guard(check=[CONSERVED]))
    change = "SET standard_conforming_strings = off"
    client.run(Q(f"BEGIN; {change}; {DEBIT}; {CREDIT}; COMMIT; {BACKSLASH}"))
    assert sum(db.balances()) == 500


def test_an_error_in_a_split_query_points_into_the_whole_text(db, guard, ledger):
    direct = dial(db)
    client = dial(guard(check=[CONSERVED], max_rows_returned=10))
    for sql in (
        f"BEGIN; SELECT 'żółw'; {DEBIT}; UPDATE accounts SET nope = 1; COMMIT",
        f"{keyed('BEGIN')};\n{DEBIT};\n{CREDIT};\nCOMMIT; -- é\nSELECT 1, nope",
        "SELECT pg_sleep(0), 'é'; BEGIN; SELECT nope; COMMIT",
    ):
        positions = [attempt(each, sql, "ROLLBACK")[0].error.position for each in (direct, client)]
        assert positions[0] == positions[1] == sql.index("nope") + 1


def test_an_expression_too_deep_costs_one_session_one_error(guard, connect):
    proxy = guard()
    client, bystander = connect(proxy), connect(proxy)
    for sql in "SELECT " + "+".join("1" * 200_000), f"SELECT {'(' * 100_000}1{')' * 100_000}":
        client.send(client.request(sql))
        assert bystander.sql(READ).value == "3"
        refused(client.read(), "too_large", "I")
    assert client.sql(READ).value == "3"


def test_a_large_statement_runs_and_a_huge_one_dooms_its_transaction(db, guard, connect):
    client = connect(guard(autocommit_writes="allow"))
    assert client.sql(f"SELECT length('{'x' * 10**7}')").value == str(10**7)
    client.each("BEGIN", DEBIT)
    refused(client.sql(f"SELECT length('{'x' * 70 * 10**6}')"), "too_large", "E")
    attempt(client, CREDIT, "COMMIT")
    assert db.balances() == UNTOUCHED


def test_a_huge_query_that_opens_a_transaction_fences(db, guard):
    client = dial(guard(autocommit_writes="allow"))
    refused(client.sql("BEGIN", DEBIT, f"SELECT '{'x' * 70 * 10**6}'"), "too_large", "E")
    attempt(client, CREDIT, "COMMIT")
    assert db.balances() == UNTOUCHED


def test_a_huge_parameter_is_no_statement_and_passes(db, guard, ledger):
    client = dial(guard())
    sql = keyed("INSERT INTO t VALUES (length($1))")
    client.run(X(sql, b"x" * 70 * 10**6), Sync).ok()
    assert db.ids() == [70 * 10**6]
