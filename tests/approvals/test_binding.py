"""An approval covers the rows and values that its request showed, and what may differ from them."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from threading import Barrier

import psycopg
import pytest
from session.common import refused, transact

from support import journal, pgguard, release
from support.approvals import Desk, request_in
from support.wire import dial

BULK = "UPDATE items SET n = n + 1 WHERE id <= 15"
FIRST = "DELETE FROM items WHERE id IN (SELECT id FROM items ORDER BY id LIMIT 8)"


@pytest.fixture
def watch(db, desk):
    def create(sql="SELECT"):
        db.connect().execute(sql)
        journal.watch(db)

    create()
    return create


@pytest.fixture
def proxy(guard, watch):
    return guard(approve_above_rows=5, journal=True)


@pytest.fixture
def client(proxy):
    return dial(proxy)


def refusal(client, *statements):
    return refused(transact(client, *statements), "approval_required")


def held(client, *statements):
    return request_in(refusal(client, *statements).message)


def asks(connection, job):
    with pytest.raises(psycopg.Error) as caught, connection.transaction():
        job(connection)
    return str(caught.value)


def commits(connection, job):
    with connection.transaction():
        job(connection)


def age(db, hours):
    """As if the trials had run so long ago. The times in their rows stay as they are."""
    db.execute(f"""
        UPDATE pgguard.approval_requests SET binding = binding || jsonb_build_object(
            'began', (binding ->> 'began')::timestamptz - interval '{hours} hours',
            'ended', (binding ->> 'ended')::timestamptz - interval '{hours} hours')
    """)


def test_other_rows_than_were_shown_get_a_new_request_that_says_so(db, desk, proxy, connect):
    client = connect(proxy)
    first = held(client, FIRST)
    assert desk.find(first).unbound == []
    desk.approve(first)
    db.execute("DELETE FROM items WHERE id <= 8")
    error = refusal(client, FIRST)
    words = "deletes 8 rows in public.items that the request did not show"
    assert f"approved as {first}: it {words}" in error.message
    assert "Its rows: delete 8 in public.items." in error.message
    assert json.loads(error.detail)["differences"][0]["example"] == "id = 10"
    second = desk.find(request_in(error.message))
    assert (second.follows, second.differences) == (first, [f"It {words}, such as id = 10."])
    assert (db.value("SELECT count(*) FROM items"), desk.find(first).status) == (12, "expired")
    desk.approve(second.id)
    transact(client, FIRST).ok()
    assert db.value("SELECT min(id) FROM items") == 17


@pytest.mark.parametrize(
    ("work", "meanwhile", "words"),
    [
        (
            "INSERT INTO items SELECT generate_series(21, 30), 1"
            " ON CONFLICT (id) DO UPDATE SET n = 1",
            "INSERT INTO items SELECT generate_series(21, 30), 7",
            "it updates 10 rows in public.items that the request did not show",
        ),
        (
            "UPDATE items SET n = 5 * (SELECT min(id) FROM t) WHERE id <= 9",
            "DELETE FROM t",
            "it gives n another value in 9 rows of public.items",
        ),
        (
            "UPDATE items SET n = 1, note = NULL WHERE id <= 9",
            "UPDATE items SET note = 'keep' WHERE id = 2",
            "it changes note in 1 row of public.items, where the request did not",
        ),
        (
            "DELETE FROM items WHERE id <= 9",
            "UPDATE items SET note = 'now a customer' WHERE id = 2",
            "it deletes 1 row in public.items whose values have changed (note)",
        ),
        (
            "INSERT INTO items SELECT generate_series(21, 30), (SELECT min(id) FROM t)",
            "UPDATE t SET id = 3",
            "it inserts 10 rows into public.items with other values (n)",
        ),
        (
            "UPDATE items SET id = id + 100 * (SELECT min(id) FROM t) WHERE id <= 9",
            "UPDATE t SET id = 3",
            "it gives id another value in 9 rows of public.items",
        ),
    ],
)
def test_another_effect_of_the_same_text_is_named(db, desk, client, work, meanwhile, words):
    db.execute("INSERT INTO t VALUES (2)")
    desk.approve(held(client, work))
    db.execute(meanwhile)
    before = db.rows("TABLE items ORDER BY id")
    assert words in refusal(client, work).message
    assert db.rows("TABLE items ORDER BY id") == before


def test_a_setting_may_differ_only_if_it_does_not_alter_the_effect(db, desk, client):
    work = "UPDATE items SET at = '01/02/2024' WHERE id <= 9"
    desk.approve(held(client, work))
    error = refusal(client, "SET LOCAL DateStyle = 'ISO, DMY'", work)
    assert "it gives at another value in 9 rows" in error.message
    desk.approve(held(client, "SET LOCAL app.request = 'a'", BULK))
    transact(client, "SET LOCAL app.request = 'b'", "SET LOCAL DateStyle = German", BULK).ok()
    assert (desk.total(), db.value("SELECT count(at) FROM items")) == (15, 0)


@pytest.mark.parametrize("level", ["READ COMMITTED", "SERIALIZABLE"])
def test_fewer_rows_equal_gains_and_other_columns_are_fine(db, desk, client, level):
    mode = f"SET TRANSACTION ISOLATION LEVEL {level}"
    desk.approve(held(client, mode, BULK))
    db.execute("UPDATE items SET n = 100, note = 'busy'; DELETE FROM items WHERE id = 1")
    transact(client, mode, BULK).ok()
    assert desk.total() == 1914


def test_a_time_may_move_only_with_the_clock(db, desk, proxy):
    connection, now = proxy.connect(), datetime.now(UTC)

    def stamp(hours):
        at = now + timedelta(hours=hours)
        sql = "UPDATE items SET at = %s, note = %s WHERE id <= 9"
        return lambda c: c.execute(sql, [at, at.isoformat()])

    first = request_in(asks(connection, stamp(-3)))
    assert request_in(asks(connection, stamp(-2.999))) == first
    desk.approve(first)
    age(db, 3)
    assert "it gives at another value" in asks(connection, stamp(-1))
    commits(connection, stamp(0))
    assert db.value("SELECT max(at) FROM items") == now
    assert desk.find(first).status == "applied"


def test_a_program_that_reads_and_writes_back_may_add_the_same_amount(db, desk, proxy):
    def add(amount):
        def job(c):
            for key, n in c.execute("SELECT id, n FROM items WHERE id <= 9 ORDER BY 1").fetchall():
                c.execute("UPDATE items SET n = %s WHERE id = %s", [n + amount, key])

        return job

    connection = proxy.connect()
    desk.approve(request_in(asks(connection, add(25))))
    db.execute("UPDATE items SET n = -1000 WHERE id = 3")
    assert "it gives n another value in 9 rows" in asks(connection, add(26))
    commits(connection, add(25))
    assert desk.total() == -775


def test_other_work_of_the_same_shape_leaves_the_approval_alone(desk, client):
    first = held(client, BULK)
    desk.approve(first)
    transact(client, BULK.replace("15", "2")).ok()
    other = desk.find(held(client, BULK.replace("15", "14")))
    assert other.differences == ["Its statements differ in 1 of their values."]
    transact(client, BULK).ok()
    assert (desk.total(), desk.find(first).status) == (17, "applied")


ORDERS = """
    DROP TABLE orders CASCADE;
    CREATE TABLE orders (id serial PRIMARY KEY, made timestamptz DEFAULT now(), name text);
    CREATE TABLE lines (id serial PRIMARY KEY, {} int {}, quantity int)
"""


@pytest.mark.parametrize(
    ("column", "reading"), [("order_id", "RETURNING id"), ("owner", ""), ("owner", "RETURNING id")]
)
def test_work_that_used_a_generated_key_is_run_again_and_never_replayed(
    db, desk, watch, proxy, column, reading
):
    watch(ORDERS.format(column, ""))

    def job(c, stale=None):
        made = c.execute(f"INSERT INTO orders (name) VALUES ('a') {reading}")
        [(key,)] = made if reading else c.execute("SELECT max(id) FROM orders")
        lines = f"SELECT {stale or key}, generate_series(1, 9)"
        c.execute(f"INSERT INTO lines ({column}, quantity) {lines}")

    connection = proxy.connect()
    for message in [asks(connection, job), asks(connection, job)]:
        assert "run the job again" in message
    [request] = desk.all()
    assert not request.replayable
    assert f"public.lines.{column}" in request.may_differ
    desk.approve(request.id)
    assert "The approval is still unused" in asks(connection, lambda c: job(c, stale=1))
    assert (db.rows("TABLE lines"), len(desk.all())) == ([], 1)
    commits(connection, job)
    asks(connection, job)
    assert db.value(f"SELECT count(*) FROM lines JOIN orders ON orders.id = {column}") == 9


@pytest.mark.parametrize("constraint", ["", "REFERENCES orders"])
def test_a_reference_must_follow_its_own_new_row(db, desk, watch, client, constraint):
    watch(ORDERS.format("order_id", constraint) + "; INSERT INTO t VALUES (1)")
    work = (
        "INSERT INTO orders (name) VALUES ('1'), ('2')",
        "INSERT INTO lines (order_id, quantity) SELECT orders.id, 1"
        " FROM orders, t, generate_series(1, 9) WHERE name = t.id::text",
    )
    request = held(client, *work)
    assert desk.find(request).replayable
    desk.approve(request)
    db.execute("UPDATE t SET id = 2")
    error = refusal(client, *work)
    assert "order_id refers to another row in 9 rows of public.lines" in error.message
    desk.approve(request_in(error.message))
    transact(client, *work).ok()
    assert db.value("SELECT count(*) FROM lines") == 9


@pytest.mark.parametrize("kind", ["uuid", "text"])
def test_keys_that_the_client_makes_may_differ_but_not_those_it_copies(
    db, desk, watch, proxy, kind
):
    watch(f"CREATE TABLE people (id {kind} PRIMARY KEY, n int); CREATE TABLE banned (LIKE people)")
    db.execute("ALTER TABLE banned ADD PRIMARY KEY (id)")
    watch()

    def job(c):
        keys = [uuid.uuid4() for _ in range(9)]
        c.execute("INSERT INTO people SELECT unnest(%b), 1", [keys])
        c.execute("INSERT INTO people VALUES (%s, 2)", [uuid.uuid4()])

    connection = proxy.connect()
    desk.approve(request_in(asks(connection, job)))
    commits(connection, job)
    assert db.value("SELECT count(*) FROM people") == 10

    ban = "INSERT INTO banned SELECT * FROM people"
    desk.approve(held(dial(proxy), ban))
    db.execute("UPDATE people SET id = gen_random_uuid()")
    assert "with other values (id)" in refusal(dial(proxy), ban).message


def test_copy_data_that_was_not_kept_is_sent_again(db, desk, proxy):
    def job(c):
        with c.cursor().copy("COPY items (id, note) FROM STDIN") as copy:
            for key in range(21, 30):
                copy.write_row([key, "x" * 10_000])

    connection = proxy.connect()
    message = asks(connection, job)
    assert "run the job again, with the same data" in message
    assert not desk.find(request_in(message)).replayable
    desk.approve(request_in(message))
    commits(connection, job)
    assert db.value("SELECT count(note) FROM items") == 9


def test_rows_with_no_key_are_known_by_their_values(db, desk, watch, client):
    watch("CREATE TABLE bag (n int, m int); INSERT INTO bag SELECT g % 2, 0 FROM items, abs(id) g")
    work = "UPDATE bag SET m = m + 1 WHERE n = (SELECT count(*) FROM t)"
    desk.approve(held(client, work))
    db.execute("INSERT INTO t VALUES (1)")
    desk.approve(held(client, work))
    db.execute("DELETE FROM bag WHERE ctid = '(0,1)'")
    transact(client, work).ok()
    assert db.rows("SELECT n, sum(m) FROM bag GROUP BY 1 ORDER BY 1") == [(0, 0), (1, 9)]


def test_a_row_that_is_moved_and_then_deleted_is_not_taken_for_one_that_was_moved(db, desk, client):
    db.execute("INSERT INTO t VALUES (20)")
    work = ("UPDATE items SET id = -id WHERE id <= 9", "DELETE FROM items WHERE id IN (TABLE t)")
    desk.approve(held(client, *work))
    db.execute("UPDATE t SET id = -1")
    assert "that the request did not show" in refusal(client, *work).message


def test_ignored_columns_may_hold_anything(db, desk, guard, watch):
    client = dial(guard(approve_above_rows=5, journal=True, approval_ignores=["*.no?e"]))
    work = ("UPDATE items SET n = 1, note = random() WHERE id > 10", FIRST)
    request = held(client, *work)
    assert desk.find(request).may_differ == ["public.items.note"]
    desk.approve(request)
    db.execute("UPDATE items SET note = 'seen'")
    transact(client, *work).ok()
    assert desk.total() == 10


def test_an_unwatched_table_is_bound_by_its_counts_and_the_request_says_so(db, desk, client):
    db.connect().execute("CREATE TABLE plain AS SELECT generate_series(1, 9) AS n")
    work = "DELETE FROM plain WHERE n > 0"
    request = held(client, work, BULK)
    assert desk.find(request).unbound == ["public.plain"]
    desk.approve(request)
    db.execute("UPDATE plain SET n = n + 10")
    transact(client, work, BULK).ok()
    assert db.rows("TABLE plain") == []


def test_a_table_that_has_left_the_journal_is_not_waved_through(db, desk, client):
    desk.approve(held(client, BULK))
    db.execute("ALTER TABLE items DISABLE TRIGGER USER")
    assert "can no longer be compared" in refusal(client, BULK).message


def test_a_hidden_value_leaves_no_trace_in_a_difference(db, desk, proxy, new_approver):
    role = db.create_role()
    db.execute(f"""
        GRANT SELECT (id, n), UPDATE ON items TO {role};
        UPDATE items SET note = 'secret' WHERE id <= 5
    """)
    client = dial(proxy, role)
    work = "UPDATE items SET note = 'secret' WHERE id <= 9 AND n = 0"
    first = held(client, work)
    assert desk.find(first).unbound == ["public.items.at", "public.items.note"]
    desk.approve(first)
    db.execute("UPDATE items SET note = 'other' WHERE id <= 3")
    transact(client, work).ok()

    # A row that already holds the guess is still a row that nobody was shown.
    work = "UPDATE items SET note = 'secret' WHERE n = 0"
    db.execute("UPDATE items SET n = (id <= 10)::int")
    desk.approve(held(client, work))
    db.execute("UPDATE items SET n = (id > 10)::int")
    error = refusal(client, work)
    assert "it updates 10 rows in public.items that the request did not show" in error.message
    assert "example" not in error.detail


def test_an_approver_gets_no_example_from_a_table_that_they_cannot_read(db, desk, client, approver):
    desk.approve(held(client, FIRST))
    db.execute("DELETE FROM items WHERE id <= 8")
    second = held(client, FIRST)
    desk.connection = approver
    found = desk.find(second)
    assert found.differences == ["It deletes 8 rows in public.items that the request did not show."]
    assert "id =" not in str(found)


def test_a_tenants_own_rows_are_bound_under_row_security(db, desk, proxy):
    role = db.create_role()
    db.execute(f"""
        GRANT ALL ON items TO {role};
        ALTER TABLE items ENABLE ROW LEVEL SECURITY;
        CREATE POLICY own ON items USING (n = 0)
    """)
    client = dial(proxy, role)
    desk.approve(held(client, FIRST))
    db.execute("DELETE FROM items WHERE id <= 8")
    assert "that the request did not show" in refusal(client, FIRST).message


def test_requests_of_the_last_release_open_and_are_bound_by_their_counts(db, guard):
    release.LAST.pgguard("ledger", "install", "--dsn", db.admin_dsn)
    db.execute("INSERT INTO t SELECT generate_series(1, 20)")
    works = [f"DELETE FROM t WHERE id IN (SELECT id FROM t ORDER BY id LIMIT {n})" for n in (6, 7)]
    old = dial(guard(env=release.LAST.env(), approve_above_rows=5))
    approved, waiting = [held(old, work) for work in works]
    release.LAST.pgguard("approvals", "approve", "--dsn", db.admin_dsn, approved)

    desk = Desk(db)
    journal.watch(db)
    client = dial(guard(approve_above_rows=5, journal=True))
    assert "LIMIT 7" in pgguard("approvals", "show", "--dsn", db.admin_dsn, waiting).stdout
    assert (desk.find(waiting).unbound, desk.find(waiting).replayable) == (["public.t"], False)
    assert held(client, works[1]) == waiting
    desk.approve(waiting)
    for work in works:
        transact(client, work).ok()
    assert db.ids() == list(range(14, 21))


def test_work_that_may_have_used_an_unrecorded_key_is_not_replayed(db, desk, client):
    db.connect().execute("CREATE TABLE plain (id serial)")
    insert = "INSERT INTO plain DEFAULT VALUES"
    works = [(insert, BULK), (f"{insert} RETURNING id", BULK), (insert, "TABLE plain", FIRST)]
    assert [desk.find(held(client, *work)).replayable for work in works] == [True, False, False]


def test_the_command_loosens_in_one_way_at_a_time(db, desk, client):
    def approve(request, *flags):
        return pgguard("approvals", "approve", "--dsn", db.admin_dsn, request, *flags)

    first, second = held(client, BULK), held(client, FIRST)
    assert "only one of" in approve(first, "--any-values", "--up-to", "20").stderr
    assert "already changes 15 rows in all" in approve(first, "--batches-up-to", "14").stderr
    assert "batches of 2,000 rows in all" in approve(first, "--batches-up-to", "2000").stdout
    assert json.loads(approve(second, "--any-values", "--json").stdout)["any_values"]


def test_a_used_approval_does_not_bar_the_same_text_from_a_new_row(db, desk, client):
    work = "DELETE FROM items WHERE n = 0"
    desk.approve(held(client, work))
    transact(client, work).ok()
    db.execute("INSERT INTO items VALUES (99, 0)")
    transact(client, work).ok()
    assert db.rows("TABLE items") == []


def test_any_values_frees_the_values_but_not_the_rows_or_columns(db, desk, client):
    work = "UPDATE items SET n = 1e6 * random() + 1, note = NULL WHERE id <= 9 AND at IS NULL"
    db.execute("UPDATE items SET at = now() WHERE id = 1")
    for meanwhile in ["note = 'x' WHERE id = 2", "at = CASE id WHEN 3 THEN now() END"]:
        desk.approve(held(client, work), any_values=True)
        db.execute(f"UPDATE items SET {meanwhile}")
        assert "the request did not" in refusal(client, work).message
    desk.approve(held(client, work), any_values=True)
    transact(client, work).ok()
    assert db.value("SELECT count(*) FROM items WHERE n > 0") == 8


def test_up_to_frees_the_rows_of_the_actions_shown(db, desk, client):
    work = "INSERT INTO items SELECT id, 1 FROM t ON CONFLICT (id) DO UPDATE SET n = 1"
    db.execute("INSERT INTO t SELECT generate_series(21, 29)")
    desk.approve(held(client, work), up_to=12)
    db.execute("INSERT INTO t VALUES (1)")
    error = refusal(client, work)
    assert "it updates 1 rows in public.items, and the approval is for 0" in error.message
    desk.approve(request_in(error.message), up_to=12)
    db.execute("DELETE FROM t; INSERT INTO t SELECT generate_series(9, 32)")
    transact(client, work).ok()
    assert desk.total() == 24


@pytest.mark.parametrize("limit", ["approve_above_rows", "approve_above_rows_per_hour"])
def test_one_approval_carries_batches_up_to_its_total(db, desk, guard, watch, limit):
    client = dial(guard(journal=True, **{limit: 2}))

    def batch(first, last, column="n"):
        keys = ", ".join(map(str, range(first, last + 1)))
        return f"UPDATE items SET {column} = {first} WHERE id IN ({keys})"

    request = held(client, batch(1, 5))
    desk.approve(request, batches_up_to=14)
    transact(client, batch(1, 5)).ok()
    transact(client, batch(6, 11)).ok()
    assert client.show("receipt")["approval"] == request
    assert (desk.find(request).status, desk.find(request).batch_rows) == ("approved", 11)
    assert desk.find(held(client, batch(12, 14, "note"))).follows is None
    held(client, "SET LOCAL app.tenant = '2'", batch(12, 14))
    transact(client, batch(12, 14)).ok()
    assert desk.find(request).status == "applied"

    desk.approve(held(client, batch(15, 17)), batches_up_to=5)
    transact(client, batch(15, 17)).ok()
    words = "its batches would come to 6 rows, and the approval is for 5 rows"
    assert words in refusal(client, batch(18, 20)).message
    assert db.value("SELECT count(*) FROM items WHERE n > 0") == 17


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ"])
def test_batches_that_race_never_pass_their_total(db, desk, proxy, level):
    def batch(number):
        return f"INSERT INTO t SELECT {number} * 10 + generate_series(1, 6)"

    desk.approve(held(dial(proxy), batch(0)), batches_up_to=20)
    barrier = Barrier(6)

    def send(number):
        client = dial(proxy)
        client.sql(f"BEGIN ISOLATION LEVEL {level}; {batch(number)}").ok()
        barrier.wait(60)
        return not client.sql("COMMIT").errors

    with ThreadPoolExecutor(6) as pool:
        committed = sum(pool.map(send, range(6)))
    assert committed == (3 if level == "READ COMMITTED" else 1)
    assert len(db.ids()) == 6 * committed
