"""COPY in both directions."""

import pytest
from session.common import CONSERVED, READ, failed, insert, refused

from support.wire import CopyData, CopyDone, CopyFail, Flush, Q, Sync, X, dial

COPY = "COPY t FROM STDIN"
POLICIES = pytest.mark.parametrize(
    "policy",
    [{}, {"check": [CONSERVED]}, {"max_rows_returned": 9, "statement_timeout": "1h"}],
    ids=["plain", "wrapped", "limited"],
)


@POLICIES
@pytest.mark.parametrize("waits", [True, False], ids=["in steps", "at once"])
def test_copy_in_ignores_the_sync_that_came_with_it(db, guard, policy, waits):
    client = dial(guard(autocommit_writes="single", **policy))
    for data, sqlstate in ("1\n2\n", None), ("3\nx\n", "22P02"):
        client.send(X(COPY), Sync)
        if waits:
            assert client.read_until("G").kinds == "12G"
        reply = client.run(CopyData(data), CopyDone, Sync)
        assert (reply.sqlstate, reply.statuses) == (sqlstate, "I")
        assert client.sql(READ).kinds == "TDCZ"
    assert db.ids() == [1, 2]


@POLICIES
def test_copy_in_ignores_flush_and_sync_among_its_data(db, guard, connect, policy):
    client = connect(guard(autocommit_writes="single", **policy))
    data = [CopyData("1\n"), Sync, Flush, CopyData("2\n"), CopyDone]
    client.run(client.request(COPY), *data, Sync * client.extended, ready=1).ok()
    assert (client.sql(READ).value, db.ids()) == ("3", [1, 2])
    assert client.show("receipt")["writes"][0]["rows"] == 2


@POLICIES
def test_a_copy_that_fails_to_start_answers_its_sync(guard, policy):
    client = dial(guard(autocommit_writes="single", **policy))
    failed(client.run(X("COPY nowhere FROM STDIN"), Sync), "42P01", "I")
    assert client.sql(READ).value == "3"


@POLICIES
def test_a_bad_row_is_reported_while_the_client_is_still_sending(db, guard, connect, policy):
    client = connect(guard(**policy))
    client.each("BEGIN", insert(1))
    client.send(client.request(COPY), CopyData("x\n"))
    failed(client.read_until("E"), "22P02")
    reply = client.run(CopyData("2\n"), CopyDone, Sync * client.extended, ready=1)
    assert (reply.kinds, reply.status) == ("Z", "E")
    refused(client.sql("COMMIT"), "nothing_committed", "I")
    assert db.ids() == []


def test_a_refused_copy_drops_the_data_sent_behind_it(db, guard):
    client = dial(guard())
    refused(client.run(Q(COPY), CopyData("1\n"), CopyDone), "write_outside_transaction", "I")
    reply = client.run(X(COPY), CopyData("1\n"), CopyDone, Sync)
    refused(reply, "write_outside_transaction", "I")
    assert (client.sql(READ).value, db.ids()) == ("3", [])


def test_copy_fail_keeps_nothing(db, guard):
    client = dial(guard(autocommit_writes="single"))
    failed(client.run(Q(COPY), CopyData("1\n"), CopyFail()), "57014", "I")
    assert (db.ids(), client.show("receipt")["outcome"]) == ([], "rolled_back")


@POLICIES
def test_two_copies_fit_in_one_query(db, guard, policy):
    client = dial(guard(**policy))
    data = [CopyData("1\n"), CopyDone, CopyData("2\n"), CopyDone]
    reply = client.run(Q(f"BEGIN; {COPY}; {COPY}; COMMIT; COPY t TO STDOUT"), *data).ok()
    assert (reply.copied, db.ids()) == (b"1\n2\n", [1, 2])


@POLICIES
def test_a_query_in_the_middle_of_a_copy_keeps_nothing(db, guard, policy):
    client = dial(guard(**policy))
    client.send(Q("BEGIN"), Q(COPY), CopyData("1\n"), Q("COMMIT"))
    assert client.read_until("E").sqlstate == "08P01"
    client.close()
    assert db.ids() == []


def test_copy_out_is_a_read(db, guard, connect):
    reply = connect(guard(allow=["read"])).sql("COPY accounts TO STDOUT").ok()
    assert (reply.copied, reply.tags) == (b"1\t500\n2\t0\n", ["COPY 2"])
