"""A tool's COMMIT must not keep work that the agent's own BEGIN left open."""

import pytest
from session.common import CONSERVED, MODES, READ, insert, keyed, refused

DELETE = "DELETE FROM t WHERE id < 9"


@pytest.fixture(autouse=True)
def _rows(db):
    db.execute("INSERT INTO t VALUES (1), (2)")


def call(client, *statements, closing="COMMIT"):
    """One call of a tool that wraps each in a transaction. Returns the reply to its COMMIT."""
    client.each("BEGIN")
    client.sql(*statements).ok()
    return client.sql(closing)


@pytest.mark.parametrize("mode", MODES)
def test_a_call_that_leaves_its_begin_open_keeps_nothing(db, guard, connect, mode):
    client = connect(guard(autocommit_writes=mode))
    for statements in (
        ["BEGIN", DELETE],
        ["start transaction", DELETE, READ],
        ["/* first */ BEGIN WORK", DELETE, "SAVEPOINT s"],
        ["BEGIN ISOLATION LEVEL SERIALIZABLE", DELETE],
        ["BEGIN", "SAVEPOINT s", insert(3), "ROLLBACK TO s", DELETE],
        ["BEGIN", f"DO $$ BEGIN {DELETE}; END $$"],
        [DELETE, "BEGIN", insert(3)],
        ["BEGIN", READ],
    ):
        for closing in "COMMIT", "END":
            refused(call(client, *statements, closing=closing), "phantom_transaction", "I")
            assert db.ids() == [1, 2], statements


def test_a_tool_may_send_its_begin_along_with_the_call(db, guard, connect):
    client = connect(guard())
    client.sql("BEGIN", "BEGIN", DELETE).ok()
    refused(client.sql("COMMIT"), "phantom_transaction", "I")
    assert db.ids() == [1, 2]


def test_a_tools_commit_is_known_when_it_is_pipelined(db, guard, connect):
    client = connect(guard(check=[CONSERVED], statement_timeout="1m"))
    requests = [["BEGIN"], ["BEGIN", DELETE], ["COMMIT"]]
    reply = client.run(*(client.request(*request) for request in requests)).split()[-1]
    refused(reply, "phantom_transaction", "I")
    assert db.ids() == [1, 2]


def test_a_phantom_leaves_its_key_free(db, guard, connect, ledger):
    client = connect(guard())
    refused(call(client, keyed("BEGIN"), DELETE), "phantom_transaction", "I")
    assert client.show("receipt")["outcome"] == "rolled_back"
    call(client, keyed("BEGIN"), DELETE, "COMMIT").ok()
    assert db.ids() == []


def test_a_call_that_closes_its_own_begin_works(db, guard, connect):
    client = connect(guard())
    call(client, "BEGIN", DELETE, "ROLLBACK").ok()
    call(client, "BEGIN", insert(3), "COMMIT").ok()
    call(client, "BEGIN", insert(4), "END", "BEGIN", insert(5), "END").ok()
    call(client, insert(6)).ok()
    assert db.ids() == [1, 2, 3, 4, 5, 6]


def test_a_repeated_begin_is_no_phantom_when_the_transaction_goes_on(db, guard, connect):
    client = connect(guard())
    client.each("BEGIN", "BEGIN", insert(3), "COMMIT")
    for requests in (
        [["BEGIN"], ["BEGIN", insert(4)], [insert(5)], ["COMMIT"]],
        [["BEGIN", insert(6)], ["COMMIT"]],
    ):
        for request in requests:
            client.sql(*request).ok()
    assert db.ids() == [1, 2, 3, 4, 5, 6]
