"""asyncpg: nested transactions, its pool, type introspection and its statement cache."""

import asyncio

import asyncpg
import pytest
from drivers.rules import CONSERVED, INSERT, refused


@pytest.fixture
async def open_pool(guard):
    pools = []

    async def create(**policy):
        pools.append(await asyncpg.create_pool(guard(**policy).dsn, min_size=1, max_size=1))
        return pools[-1]

    yield create
    for pool in pools:
        await pool.close()


@pytest.mark.parametrize("recovery", ["rollback", "savepoint"])
async def test_a_failed_nested_transaction_undoes_only_itself(db, open_pool, recovery):
    pool = await open_pool(recovery=recovery)
    async with pool.acquire() as connection, connection.transaction():
        await connection.execute(INSERT, 1)
        with pytest.raises(asyncpg.UniqueViolationError):
            async with connection.transaction():
                await connection.executemany(INSERT, [(2,), (1,)])
        async with connection.transaction():
            await connection.execute(INSERT, 3)
    assert db.ids() == [1, 3]


@pytest.mark.parametrize(
    "policy",
    [{}, {"allow": ["read"]}, {"check": [CONSERVED]}, {"require_key": True}],
    ids=["default", "read-only", "checked", "keyed"],
)
async def test_the_pools_reset_query_runs(db, open_pool, policy):
    db.install_ledger()
    pool = await open_pool(**policy)
    async with pool.acquire() as connection:
        await connection.execute("SET work_mem = '77MB'")
        backend = connection.get_server_pid()
    assert await pool.fetchval("SHOW work_mem") != "77MB"
    assert await pool.fetchval("SELECT pg_backend_pid()") == backend


async def test_a_custom_type_is_introspected_between_prepare_and_execute(db, open_pool):
    db.execute("CREATE TYPE mood AS ENUM ('calm', 'cross'); CREATE TABLE moods (m mood[])")
    pool = await open_pool(autocommit_writes="single", max_rows_changed=10)
    await pool.execute("INSERT INTO moods VALUES ($1)", ["calm", "cross"])
    assert db.value("SELECT m::text FROM moods") == "{calm,cross}"


async def test_a_stale_cached_statement_is_prepared_again(db, open_pool):
    pool = await open_pool()
    db.execute("INSERT INTO t VALUES (1)")
    async with pool.acquire() as connection:
        assert tuple(await connection.fetchrow("SELECT * FROM t")) == (1,)
        db.execute("ALTER TABLE t ADD note text DEFAULT 'new'")
        assert tuple(await connection.fetchrow("SELECT * FROM t")) == (1, "new")


async def test_fetchval_of_a_checked_write_commits_all_its_rows(db, open_pool):
    """fetchval asks for one row, so the portal is suspended and no command tag arrives."""
    pool = await open_pool(autocommit_writes="single", max_rows_changed=3)
    insert = "INSERT INTO t SELECT generate_series(1, $1::int) RETURNING id"
    with refused("too_many_rows"):
        await pool.fetchval(insert, 4)
    assert db.ids() == []
    assert await pool.fetchval(insert, 3) == 1
    assert db.ids() == [1, 2, 3]
    assert '"committed"' in await pool.fetchval("SHOW pgguard.receipt")


async def test_executemany_in_autocommit_is_more_than_one_write(db, open_pool):
    pool = await open_pool(autocommit_writes="single")
    with refused("multi_statement_write"):
        await pool.executemany(INSERT, [(number,) for number in range(5000)])
    assert db.ids() == []


async def test_a_client_side_timeout_cancels_the_statement(db, open_pool):
    pool = await open_pool()
    async with pool.acquire() as connection:
        with pytest.raises(TimeoutError):
            await connection.execute("SELECT pg_sleep(600)", timeout=0.3)
        assert await connection.fetchval("SELECT 1") == 1


async def test_a_listener_hears_a_notification(db, open_pool):
    pool = await open_pool()
    heard = asyncio.Queue()
    async with pool.acquire() as connection:

        def listener(_connection, _pid, _channel, payload):
            heard.put_nowait(payload)

        await connection.add_listener("jobs", listener)
        db.execute("NOTIFY jobs, 'ready'")
        assert await heard.get() == "ready"
        await connection.remove_listener("jobs", listener)
