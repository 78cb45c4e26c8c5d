"""client -> pgguard -> PgBouncer -> Postgres, in session and in transaction mode."""

import json
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import psycopg
import pytest
from drivers.pgbouncer import start_pgbouncer
from drivers.rules import CONSERVED, CREDIT, DEBIT, RECORD_TAKEN, RIGHT_READ, keyed, refused

from pgguard.demo.bank import statements
from support import wait_until
from support.approvals import Desk, request_in
from support.journal import Proxied, undo, watch
from support.postgres import Endpoint
from support.proxy import Pool
from support.wire import Sync, X, dial

SERVER_CONNECTIONS = 3


@pytest.fixture(scope="module", params=["session", "transaction"])
def pool_mode(request):
    return request.param


@pytest.fixture(scope="module")
def pgbouncer_port(postgres, pool_mode):
    with start_pgbouncer(postgres, pool_mode) as port:
        yield port


@pytest.fixture(scope="module")
def proxies(postgres, pgbouncer_port, tmp_path_factory):
    upstream = f"postgresql://{Endpoint.host}:{pgbouncer_port}"
    pool = Pool(upstream, lambda: tmp_path_factory.mktemp("proxy"))
    yield lambda db, **policy: pool.lend(db, upstream=upstream, **policy), pool.take_back
    assert not pool.close()


@pytest.fixture
def pooled(db, proxies, pgbouncer_port, pool_mode):
    """Like `guard`. In transaction mode, PgBouncer is given server connections to switch among."""
    count = SERVER_CONNECTIONS if pool_mode == "transaction" else 0
    holders = [Endpoint(db, pgbouncer_port).connect() for _ in range(count)]
    for holder in holders:
        holder.execute("BEGIN")
    for holder in holders:
        holder.execute("COMMIT")
        holder.close()
    lend, take_back = proxies
    lent = []

    def guard(**policy):
        lent.append(lend(db, **policy))
        return lent[-1]

    yield guard
    db.cleanup.close()
    assert not "".join(map(take_back, lent))


@pytest.fixture(params=["simple", "extended"])
def session(request):
    """Opens a connection, and gives a function that runs SQL on it in one protocol."""

    def connect(proxy, **parameters):
        connection = proxy.connect(**parameters)

        def send(sql):
            # Only the extended protocol can ask for binary results.
            cursor = connection.execute(sql, prepare=False, binary=request.param == "extended")
            return cursor.fetchall() if cursor.description else None

        return send

    return connect


def in_transaction(send, *unit):
    for sql in "BEGIN", *unit, "COMMIT":
        send(sql)


def test_the_pool_really_switches_server_connections(pooled, session, pool_mode):
    send = session(pooled())
    backends = {send("SELECT pg_backend_pid()")[0] for _ in range(SERVER_CONNECTIONS)}
    assert (len(backends) > 1) == (pool_mode == "transaction")


def test_half_a_transfer_moves_no_money(db, pooled, session):
    debit, record, credit = statements(1)
    send = session(pooled(check=[CONSERVED]))
    with refused("write_outside_transaction"):
        send(debit)
    with refused("check_failed"):
        in_transaction(send, debit)
    with pytest.raises(psycopg.errors.UniqueViolation):
        in_transaction(send, debit, record)
    with refused("transaction_failed"):
        send(credit)
    with refused("nothing_committed"):
        send("COMMIT")
    assert db.balances() == [500, 0]

    in_transaction(send, debit, credit)
    assert db.balances() == [400, 100]
    assert json.loads(*send("SHOW pgguard.receipt")[0])["outcome"] == "committed"


def test_the_second_attempt_runs(db, pooled, session):
    begin, wrong, right = statements(2)
    send = session(pooled())
    send(begin)
    with pytest.raises(psycopg.errors.UndefinedColumn):
        send(wrong)
    wait_until(lambda: set(db.sessions()) == {"idle"}, "pgguard's rollback")
    for _ in range(SERVER_CONNECTIONS):
        assert send(right) == [("north", 42), ("south", 7)]
    send("COMMIT")
    assert set(db.sessions()) == {"idle"}


@pytest.mark.parametrize("by", ["comment", "set local", "dsn", "window"])
def test_a_migration_run_twice_is_applied_once(db, pooled, session, by):
    db.install_ledger()
    proxy = pooled(duplicate_window="10m") if by == "window" else pooled()
    parameters = {"options": "-c pgguard.key=credits"} if by == "dsn" else {}
    migration = list(statements(3))
    if by == "comment":
        migration[0] = keyed(migration[0])
    elif by == "set local":
        migration.insert(0, "SET LOCAL pgguard.key = 'credits'")

    in_transaction(session(proxy, **parameters), *migration)
    with refused("already_applied"):
        in_transaction(session(proxy, **parameters), *migration)
    assert db.value("SELECT count(*) FROM credits") == 2
    assert db.balances() == [525, 25]


def test_lone_statements_are_wrapped_on_one_server_connection(db, pooled, session):
    db.install_ledger()
    db.execute(f"CREATE FUNCTION debit() RETURNS void LANGUAGE sql AS '{DEBIT}'")
    send = session(pooled())
    with refused("write_outside_transaction"):
        send("SELECT debit()")
    send(keyed(CREDIT))
    with refused("already_applied"):
        send(keyed(CREDIT))
    assert db.balances() == [500, 100]


def test_pgguard_leaves_nothing_on_a_server_connection(db, pooled, session, pgbouncer_port):
    db.install_ledger()
    send = session(pooled(check=[CONSERVED]))
    in_transaction(send, keyed(DEBIT), CREDIT)
    for number, rest in enumerate([[], [RECORD_TAKEN]]):
        with pytest.raises(psycopg.IntegrityError):
            in_transaction(send, keyed(DEBIT, number), *rest)
    send(RIGHT_READ)
    send("ROLLBACK")

    neighbour = session(Endpoint(db, pgbouncer_port))
    leftovers = """
        SELECT name FROM pg_prepared_statements WHERE name !~ '^PGBOUNCER_'
        UNION ALL SELECT name FROM pg_cursors WHERE name <> ''
        UNION ALL SELECT name FROM pg_settings WHERE source = 'session' AND setting <> reset_val
        UNION ALL SELECT mode FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
    """
    for _ in range(SERVER_CONNECTIONS):
        assert neighbour(leftovers) == []


def test_clients_that_race_for_keys_apply_each_once(db, pooled, session):
    db.install_ledger()
    proxy = pooled()

    def client(send):
        won = 0
        for key in range(5):
            try:
                send(keyed(CREDIT, key))
                won += 1
            except psycopg.Error as error:
                if error.diag.constraint_name != "already_applied":
                    raise
        return won

    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(client, [session(proxy) for _ in range(4)])) == 5
    assert db.balances() == [500, 500]


def test_a_read_only_profile_and_a_row_cap_hold_on_any_server_connection(db, pooled, session):
    db.execute(f"CREATE FUNCTION debit() RETURNS void LANGUAGE sql AS '{DEBIT}'")
    reader, writer = session(pooled(allow=["read"])), session(pooled(max_rows_changed=1))
    for _ in range(SERVER_CONNECTIONS):
        with pytest.raises(psycopg.Error, match="read-only"):
            reader("SELECT debit()")
        in_transaction(writer, CREDIT)
    with refused("too_many_rows"):
        in_transaction(writer, DEBIT, CREDIT)
    assert db.balances() == [500, 100 * SERVER_CONNECTIONS]


def test_pgbouncers_refusal_of_a_startup_option_reaches_the_client(pooled):
    with pytest.raises(psycopg.OperationalError, match="unsupported startup parameter"):
        pooled().connect(options="-c pgguard.key=credits -c work_mem=8MB")


async def test_an_encoding_that_pgbouncer_reports_in_the_clients_spelling_is_understood(pooled):
    """asyncpg asks for 'utf-8', quotes included."""
    connection = await asyncpg.connect(pooled().dsn, statement_cache_size=0)
    try:
        async with connection.transaction():
            assert await connection.fetchval("SELECT 'žluťoučký 象'") == "žluťoučký 象"
    finally:
        await connection.close()


def test_a_timeout_cancels_through_the_pool(db, pooled, session):
    send = session(pooled(statement_timeout="200ms", autocommit_writes="single"))
    with refused("timeout"):
        send("INSERT INTO t SELECT 1 FROM pg_sleep(60)")
    wait_until(lambda: set(db.sessions()) <= {"idle"}, "the statement to end")
    assert db.ids() == []


def test_pinned_settings_follow_the_client_and_stay_on_no_server(
    db, pooled, session, pgbouncer_port
):
    db.execute("CREATE SCHEMA shop AUTHORIZATION agent CREATE TABLE t (id int)")
    path = ["shop", "public"]
    send = session(pooled(search_path=path, lock_timeout="7s", autocommit_writes="allow"))
    for number in range(SERVER_CONNECTIONS):
        send(f"INSERT INTO t VALUES ({number})")
        in_transaction(send, "RESET ALL", f"INSERT INTO t VALUES ({number})")
        send(f"DO $$ BEGIN COMMIT; INSERT INTO t VALUES ({number}); END $$")
        send("CREATE INDEX CONCURRENTLY ON t (id)")
        with pytest.raises(psycopg.errors.UndefinedTable):
            send("VACUUM missing")
        assert send("SHOW lock_timeout") == [("7s",)]
    assert (db.value("SELECT count(*) FROM shop.t"), db.ids()) == (3 * SERVER_CONNECTIONS, [])
    assert (
        db.value("SELECT count(*) FROM pg_indexes WHERE schemaname = 'shop'") == SERVER_CONNECTIONS
    )
    other = Endpoint(db, pgbouncer_port).connect()
    left = "SELECT current_setting('search_path'), current_setting('lock_timeout')"
    for _ in range(SERVER_CONNECTIONS):
        assert other.execute(left, prepare=False).fetchone() == ('"$user", public', "0")


def test_a_refusal_behind_a_vacuum_leaves_no_pinned_setting_on_a_server(db, pooled, pgbouncer_port):
    other = Endpoint(db, pgbouncer_port).connect()
    client = dial(pooled(search_path=["public"], lock_timeout="7s"))
    reply = client.run(X("VACUUM t"), X("INSERT INTO t VALUES (1)"), Sync)
    assert (reply.tags, reply.rule, db.ids()) == (["VACUUM"], "write_outside_transaction", [])
    for _ in range(SERVER_CONNECTIONS):
        assert other.execute("SHOW lock_timeout", prepare=False).fetchone() == ("0",)


def test_the_journal_and_previews_follow_a_client_across_server_connections(db, pooled):
    watch(db)
    check = {"name": "money", "tables": ["public.accounts"], "conserves": "balance"}
    agent = Proxied(pooled(journal=True, check=[check]).connect())
    bystander = Proxied(pooled().connect())
    receipts = []
    for number in range(SERVER_CONNECTIONS + 1):
        with pytest.raises(psycopg.Error, match=r"update 2 rows in public.accounts \(balance\)"):
            agent.begin(DEBIT, CREDIT, "SHOW pgguard.preview")
        agent.rollback()
        with refused("check_failed"):
            agent.commit(DEBIT)
        receipts.append(agent.commit(DEBIT, CREDIT)["id"])
        bystander.commit(f"INSERT INTO t VALUES ({number})")
    assert db.column("SELECT count(*) FROM pgguard.journal_rows") == [2 * len(receipts)]
    undo(db, *receipts)
    assert (db.balances(), db.ids()) == ([500, 0], [0, 1, 2, 3])


def test_approved_work_commits_once_and_serializable_slices_add_up(db, pooled):
    desk = Desk(db, 20)
    proxy = pooled(approve_above_rows_per_hour=10, isolation="serializable")

    def send():
        with proxy.connect() as agent, agent.transaction():
            agent.execute("UPDATE items SET n = n + 1 WHERE id <= %s", [6])

    send()
    with pytest.raises(psycopg.Error) as caught:
        send()
    desk.approve(request_in(str(caught.value)))
    send()
    with pytest.raises(psycopg.Error, match="already_applied"):
        send()
    assert desk.total() == 12
