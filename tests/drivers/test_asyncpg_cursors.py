"""asyncpg's cursors are suspended portals, and its nested transactions are savepoints."""

import asyncpg
import pytest


async def bill_everyone(connection):
    async with connection.transaction():
        cursor = await connection.cursor("SELECT bill(g) FROM generate_series(1, 5000) g")
        await cursor.fetchrow()
        with pytest.raises(asyncpg.DivisionByZeroError):
            async with connection.transaction():
                await connection.execute("SELECT 1/0")
        await cursor.fetch(5000)


async def test_a_cursor_fetched_after_a_handled_error_stays_under_the_cap(db, guard):
    db.execute("CREATE FUNCTION bill(int) RETURNS void LANGUAGE sql AS 'INSERT INTO t VALUES ($1)'")
    connection = await asyncpg.connect(guard(max_rows_changed=100).dsn)
    try:
        with pytest.raises(asyncpg.ProgramLimitExceededError, match="too_many_rows"):
            await bill_everyone(connection)
    finally:
        await connection.close()
    assert db.ids() == []
