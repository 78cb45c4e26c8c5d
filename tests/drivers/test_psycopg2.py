"""psycopg2: large objects by fast-path call, batches in one Query, and held cursors."""

from contextlib import closing

import psycopg2
import pytest
from drivers.rules import REGIONS, RIGHT_READ, refused
from psycopg2.extras import execute_batch


def test_a_large_object_commits_and_rolls_back_with_its_transaction(db, guard):
    with closing(psycopg2.connect(guard().dsn)) as connection:
        connection.lobject(mode="wb").write(b"dropped")
        connection.rollback()
        kept = connection.lobject(mode="wb")
        kept.write(b"kept" * 50_000)
        connection.commit()
        assert connection.lobject(kept.oid, "rb").read() == b"kept" * 50_000
    assert db.column("SELECT lo_get(oid) FROM pg_largeobject_metadata") == [b"kept" * 50_000]


def test_a_read_only_profile_refuses_a_large_object(db, guard):
    with closing(psycopg2.connect(guard(allow=["read"]).dsn)) as connection, refused("not_allowed"):
        connection.lobject(mode="wb")
    assert db.value("SELECT count(*) FROM pg_largeobject_metadata") == 0


@pytest.mark.parametrize("mode", ["refuse", "single"])
def test_a_page_of_writes_needs_a_transaction(db, guard, mode):
    rows = [(number,) for number in range(250)]
    with closing(psycopg2.connect(guard(autocommit_writes=mode).dsn)) as connection:
        connection.autocommit = True
        with refused("multi_statement_write"):
            execute_batch(connection.cursor(), "INSERT INTO t VALUES (%s)", rows)
        assert db.ids() == []
        with connection:
            execute_batch(connection.cursor(), "INSERT INTO t VALUES (%s)", rows)
    assert db.ids() == list(range(250))


def test_a_held_cursor_works_in_autocommit_and_reset_drops_it(guard):
    with closing(psycopg2.connect(guard().dsn)) as connection:
        connection.autocommit = True
        held = connection.cursor("held", withhold=True)
        held.execute(RIGHT_READ)
        assert [region for (region,) in held] == REGIONS
        connection.reset()
        cursor = connection.cursor()
        cursor.execute("SELECT name FROM pg_cursors")
        assert cursor.fetchall() == []
