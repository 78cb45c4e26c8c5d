"""lock_timeout ends a wait that an application would queue behind."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from session.common import failed, transact

from support import wait_until

BRIEF = {"lock_timeout": "50ms", "autocommit_writes": "allow"}
ALTER = "ALTER TABLE t ADD note text"


@pytest.fixture
def reader(db):
    connection = db.connect(autocommit=False)
    connection.execute("SELECT FROM t")
    return connection


def test_a_wait_ends_by_whatever_route(db, guard, connect, reader):
    client = connect(guard(**BRIEF))
    for sql in ALTER, "TRUNCATE t", "VACUUM FULL t", f"DO $$ BEGIN COMMIT; {ALTER}; END $$":
        failed(client.sql(sql), "55P03", "I")
    for lift in "SET lock_timeout = 0", "SET LOCAL lock_timeout = '1h'", "RESET ALL":
        for sql in ALTER, "LOCK t":
            assert "next=retry" in failed(transact(client, "SELECT 1", lift, sql), "55P03").message
    failed(client.sql("SELECT set_config('lock_timeout', '0', false)", ALTER), "55P03")
    reader.rollback()
    client.each(ALTER)
    assert db.rows("SELECT note FROM t") == []


def test_a_shorter_one_holds_however_late_it_is_set(guard, connect):
    client = connect(guard(lock_timeout="1h"))
    now = "SELECT current_setting('lock_timeout')"

    def seen(*first):
        client.each("BEGIN", *first)
        value = client.sql(now).value
        client.each("COMMIT")
        return value

    assert [seen(), seen(), seen("SET LOCAL lock_timeout = '5s'"), seen()] == [
        "1h",
        "1h",
        "5s",
        "1h",
    ]
    client.each("SET lock_timeout = '7s'")
    assert [seen("SET LOCAL lock_timeout = 0"), seen(), seen()] == ["1h", "7s", "7s"]


def test_a_client_may_shorten_it(guard, connect, reader):
    client = connect(guard(lock_timeout="1h"))
    assert client.sql("SHOW lock_timeout").value == "1h"
    client.each("SET lock_timeout = '20ms'")
    failed(client.sql("VACUUM FULL t"), "55P03")
    for sql in ALTER, "LOCK t":
        failed(transact(client, sql), "55P03")


@pytest.mark.parametrize(
    "sql", ["CREATE INDEX CONCURRENTLY ON t (id)", "SELECT pg_advisory_lock(1)"]
)
def test_a_wait_that_holds_nobody_up_goes_on(db, guard, connect, reader, sql):
    reader.execute("INSERT INTO t VALUES (1); SELECT pg_advisory_xact_lock(1)")
    client = connect(guard(**BRIEF))
    overdue = "SELECT pid FROM pg_locks WHERE waitstart < clock_timestamp() - interval '200ms'"
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(client.sql, sql)
        wait_until(lambda: reply.done() or db.rows(overdue), "the wait to outlast the limit")
        reader.commit()
        reply.result().ok()
