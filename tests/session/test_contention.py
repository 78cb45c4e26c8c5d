"""Waiting for other sessions, and losing the server, are not an agent's mistakes."""

import socket
from concurrent.futures import ThreadPoolExecutor

from session.common import DEBIT, DUPLICATE, READ, failed, insert, refused, transact

from support import ROOT, wait_until
from support.journal import watch
from support.link import TO_SERVER, Link
from support.wire import dial

WORKERS, ROUNDS = 8, 40


def test_workers_on_one_counter_all_succeed_under_the_shipped_policy(db, guard):
    watch(db)
    proxy = guard((ROOT / "config" / "writer.toml").read_text())
    clients = [dial(proxy, extended=bool(number % 2)) for number in range(WORKERS)]
    add = "UPDATE public.orders SET total = total + {} WHERE id = 1"
    amounts = range(1, WORKERS * ROUNDS + 1)

    def work(number):
        return [transact(clients[number], add.format(each)) for each in amounts[number::WORKERS]]

    with ThreadPoolExecutor(WORKERS) as pool:
        replies = [reply for share in pool.map(work, range(WORKERS)) for reply in share]
    assert {reply.sqlstate for reply in replies} == {None}
    assert db.value("SELECT total FROM orders WHERE id = 1") == 30 + sum(amounts)


def test_contention_spends_no_budget(db, guard, connect):
    client = connect(guard(retry_attempts=2))
    holder = db.connect(autocommit=False)
    holder.execute("LOCK t")
    for _ in range(3):
        failed(transact(client, "LOCK t NOWAIT"), "55P03")
        failed(transact(client, "SET LOCAL lock_timeout = 1", insert(1)), "55P03")
        failed(transact(client, "DO $$ BEGIN RAISE deadlock_detected; END $$"), "40P01")
        client.each("BEGIN ISOLATION LEVEL REPEATABLE READ", READ)
        db.execute(DEBIT)
        failed(client.sql(DEBIT), "40001")
        refused(client.sql("COMMIT"), "nothing_committed")
    holder.rollback()
    transact(client, insert(1)).ok()
    assert db.ids() == [1]


def test_contention_does_not_refill_the_budget_either(guard, connect):
    client = connect(guard(retry_attempts=2))
    failed(transact(client, DUPLICATE), "23505")
    failed(transact(client, "DO $$ BEGIN RAISE serialization_failure; END $$"), "40001")
    failed(transact(client, DUPLICATE), "23505")
    refused(transact(client, insert(1)), "budget_exhausted")


def test_a_lost_connection_spends_no_budget(db, guard):
    with Link(db.port) as link:
        proxy = guard(upstream=f"postgresql://127.0.0.1:{link.port}", retry_attempts=1)
        for lose in (
            lambda client: link.cut(),
            lambda client: db.execute("SELECT pg_terminate_backend(%s)", [client.pid]),
            lambda client: (
                link.cut_at(b"COMMIT", TO_SERVER),
                client.send(client.request("COMMIT")),
            ),
            lambda client: client.socket.shutdown(socket.SHUT_WR),
        ):
            client = dial(proxy)
            client.each("BEGIN", insert(1))
            lose(client)
            client.read_to_end()
            wait_until(lambda: not db.sessions(), "the backend to end")
        transact(dial(proxy), insert(1)).ok()
    assert db.ids() == [1]


def test_a_read_that_cannot_be_serialized_gives_up_its_transactions_locks(db, guard, connect):
    client = connect(guard(recovery="savepoint"))
    client.each("BEGIN ISOLATION LEVEL REPEATABLE READ", DEBIT)
    db.execute("UPDATE orders SET total = total + 1 WHERE id = 1")
    error = failed(client.sql("SELECT FROM orders WHERE id = 1 FOR UPDATE"), "40001", "E")
    assert "next=retry; nothing in this transaction was kept" in error.message
    assert db.rows("SELECT balance FROM accounts WHERE id = 1 FOR UPDATE NOWAIT") == [(500,)]
    refused(client.sql("COMMIT"), "nothing_committed", "I")
