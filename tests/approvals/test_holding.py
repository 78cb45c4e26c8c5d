"""Work that the proxy holds for approval, and what its approval lets through."""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import psycopg
import pytest
from session.common import refused, transact

from pgguard.demo.distance import DistantLink
from support import pgguard, wait_until
from support.approvals import request_in
from support.wire import Bind, Execute, Parse, Sync, X, dial

BULK = "UPDATE items SET n = n + 1 WHERE id <= 15"
SMALL = "UPDATE items SET n = n + 1 WHERE id <= 4"


@pytest.fixture
def proxy(guard, desk):
    return guard(approve_above_rows=10)


def held(client, *statements):
    return request_in(refused(transact(client, *statements), "approval_required").message)


def test_large_work_is_held_with_no_lock_and_commits_once_when_approved(db, desk, proxy, connect):
    client = connect(proxy)
    transact(client, SMALL).ok()
    request = held(client, BULK)
    assert (desk.total(), db.sessions()) == (4, ["idle"])
    assert held(client, BULK) == request
    assert client.sql(f"SELECT status FROM pgguard.approval('{request}')").value == "pending"
    assert desk.find(request).changes == {"public.items": {"update": 15}}
    assert desk.find(request).reasons == ["It changes 15 rows, and more than 10 need approval."]

    desk.approve(request)
    transact(client, f"/* again */ {BULK.replace(' SET', chr(10) + '  SET')} ;").ok()
    receipt = client.show("receipt")
    assert (receipt["approval"], receipt["id"]) == (request, desk.find(request).receipt_id)
    refused(transact(client, BULK), "already_applied")
    assert desk.total() == 19
    assert held(client, f"/* pgguard key='second' */ {BULK}") != request


def test_a_denial_gives_the_note_and_no_key_lifts_it(desk, proxy):
    client = dial(proxy)
    desk.deny(held(client, BULK), "Only the closed ones")
    for sql in (BULK, f"/* pgguard key='k' */ {BULK}"):
        assert "Only the closed ones" in refused(transact(client, sql), "approval_denied").message
    assert desk.total() == 0


@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ", "SERIALIZABLE"])
def test_sixteen_clients_racing_one_approval_commit_once(db, desk, guard, proxy, level):
    replicas = [proxy, guard(approve_above_rows=10)]
    db.execute("CREATE TABLE log (n int)")
    work = "INSERT INTO log SELECT generate_series(1, 15)"
    desk.approve(held(dial(proxy), work))
    barrier = Barrier(16)

    def resend(number):
        client = dial(replicas[number % 2])
        client.sql(f"BEGIN ISOLATION LEVEL {level}; {work}").ok()
        barrier.wait(60)
        return client.sql("COMMIT").rule or "committed"

    with ThreadPoolExecutor(16) as pool:
        assert sorted(pool.map(resend, range(16))) == ["already_applied"] * 15 + ["committed"]
    assert db.value("SELECT count(*) FROM log") == 15


def test_an_approval_covers_no_other_value_role_scope_or_statement(db, desk, proxy, connect):
    other = db.create_role("IN ROLE agent")
    client = connect(proxy)
    request = held(client, BULK)
    desk.approve(request)
    others = [
        held(client, BULK.replace("+ 1", "+ 2")),
        held(client, BULK, SMALL),
        held(client, "SET LOCAL app.tenant = '2'", BULK),
        held(client, "SET LOCAL search_path = pg_catalog, public", BULK),
        held(connect(proxy, other), BULK),
        held(connect(proxy, other), "SET LOCAL ROLE agent", BULK),
    ]
    assert len({request, *others}) == 7
    assert (desk.total(), desk.find(request).status) == (0, "approved")


def test_more_rows_than_were_shown_ask_again_unless_the_approver_left_room(db, desk, proxy):
    client = dial(proxy)
    first = held(client, BULK)
    desk.approve(first)
    db.execute("INSERT INTO items VALUES (0, 0)")
    second = held(client, BULK)
    assert first in desk.find(second).reasons[-1]
    desk.approve(second, up_to=17)
    db.execute("INSERT INTO items VALUES (-1, 0)")
    transact(client, BULK).ok()
    assert desk.total() == 17


def test_an_expired_approval_commits_nothing(db, desk, guard):
    client = dial(guard(approve_above_rows=10, approval_expires="2h"))
    request = held(client, BULK)
    desk.approve(request)
    found = desk.find(request)
    assert round((found.expires_at - found.created_at).total_seconds()) == 7200
    db.execute("UPDATE pgguard.approval_requests SET expires_at = now()")
    assert held(client, BULK) != request
    assert desk.total() == 0


def test_a_resend_that_fails_leaves_the_approval_unused(db, desk, guard):
    check = {
        "name": "open",
        "tables": ["public.items"],
        "after": "SELECT count(*) = 0 FROM public.t",
    }
    client = dial(guard(approve_above_rows=10, check=[check]))
    request = held(client, BULK)
    desk.approve(request)
    db.execute("INSERT INTO t VALUES (1)")
    refused(transact(client, BULK), "check_failed")
    db.execute("DELETE FROM t")
    client.sql(f"BEGIN; {BULK}; ROLLBACK").ok()
    assert (desk.total(), desk.find(request).status) == (0, "approved")
    transact(client, BULK).ok()
    assert desk.total() == 15


def test_a_retry_that_has_become_small_is_still_the_same_work(db, desk, proxy):
    work = ("DELETE FROM items WHERE id <= 15", "UPDATE items SET n = n + 7 WHERE id = 20")
    client = dial(proxy)
    desk.approve(held(client, *work))
    transact(client, *work).ok()
    refused(transact(client, *work), "already_applied")
    assert desk.total() == 7


def test_hard_limits_come_first_and_waiting_spends_no_retries(desk, guard):
    client = dial(guard(approve_above_rows=10, max_rows_changed=16, retry_attempts=2))
    assert len({held(client, BULK) for _ in range(3)}) == 1
    refused(transact(client, BULK, SMALL), "too_many_rows")
    assert len(desk.all()) == 1


def test_what_a_savepoint_undid_is_not_part_of_the_work(desk, proxy, connect):
    client = connect(proxy)
    desk.approve(held(client, BULK))
    client.sql("BEGIN", "SAVEPOINT a", SMALL, "ROLLBACK TO a", BULK, "SAVEPOINT b").ok()
    assert client.sql("INSERT INTO items VALUES (1)").sqlstate == "23505"
    client.sql("ROLLBACK TO b", "COMMIT").ok()
    assert desk.total() == 15


@pytest.mark.parametrize("level", ["READ COMMITTED", "SERIALIZABLE"])
def test_slices_add_up_over_the_hour_across_replicas(desk, guard, level):
    first, second = [dial(guard(approve_above_rows_per_hour=10)) for _ in range(2)]
    mode = f"SET TRANSACTION ISOLATION LEVEL {level}"
    transact(first, mode, SMALL).ok()
    transact(second, mode, SMALL).ok()
    request = held(first, mode, SMALL)
    assert "changed 8 rows without approval" in desk.find(request).reasons[0]
    desk.approve(request)
    transact(second, mode, SMALL).ok()
    transact(first, mode, "UPDATE items SET n = n + 1 WHERE id <= 2").ok()
    assert desk.total() == 14


def test_a_frameworks_own_state_does_not_use_up_the_hour(db, desk, guard):
    client = dial(guard(approve_above_rows_per_hour=5, autocommit_tables=["*.t"]))
    client.sql("INSERT INTO t SELECT generate_series(1, 9)").ok()
    transact(client, SMALL).ok()
    held(client, SMALL)


def test_serializable_slices_add_up_within_one_chain(desk, guard):
    client = dial(guard(approve_above_rows_per_hour=10))
    chain = f"BEGIN ISOLATION LEVEL SERIALIZABLE; {f'{SMALL}; COMMIT AND CHAIN;' * 3}"
    refused(client.sql(chain), "approval_required")
    assert desk.total() == 8


def test_a_count_that_cannot_be_settled_does_not_fail_its_commit(db, desk, guard):
    keys = {"isolation": "serializable", "autocommit_writes": "single"}
    client = dial(guard(approve_above_rows_per_hour=10, **keys))
    db.execute("REVOKE EXECUTE ON FUNCTION pgguard.settle_tally FROM PUBLIC")
    for _ in range(2):
        reply = client.sql(SMALL).ok()
        assert (reply.kinds, reply.status) == ("CZ", "I")
    refused(client.sql(SMALL), "approval_required")
    assert desk.total() == 8


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO vault VALUES (2)",
        "DELETE FROM vault_1 WHERE id = 1",
        "DELETE FROM t WHERE id = 1",
        "DO $$ BEGIN TRUNCATE vault_1; END $$",
        "ALTER TABLE vault RENAME TO open",
        "ALTER TABLE vault DROP COLUMN secret",
        "DROP TABLE vault",
    ],
)
def test_any_change_to_a_listed_table_asks_by_any_route(db, desk, guard, sql):
    db.connect().execute("""
        INSERT INTO t VALUES (1), (2);
        CREATE TABLE vault (id int REFERENCES t ON DELETE CASCADE, secret text)
            PARTITION BY LIST (id);
        CREATE TABLE vault_1 PARTITION OF vault DEFAULT;
        INSERT INTO vault VALUES (1)
    """)
    client = dial(guard(approve_tables=["public.vault"]))
    transact(client, BULK, "SELECT * FROM vault", "DELETE FROM vault WHERE id = 9").ok()
    desk.approve(held(client, sql))
    assert db.rows("TABLE vault") == [(1, None)]
    transact(client, sql).ok()


def test_truncate_cannot_slip_under_a_row_limit(desk, proxy):
    client = dial(proxy)
    assert desk.find(held(client, "TRUNCATE items")).destroyed == ["truncate public.items"]
    transact(client, "ALTER TABLE items ADD COLUMN number serial").ok()


def test_ignored_columns_may_differ_and_nothing_else(db, desk, guard, connect):
    client = connect(guard(approve_above_rows=10, approval_ignores=["*.at"]))

    def work(day, note="é"):
        return (
            f"UPDATE items SET note = '{note}', at = '2024-01-0{day}'::date WHERE id <= 15",
            f"INSERT INTO items (id, at) VALUES (21, '2024-02-0{day}'), (22, NULL)",
        )

    request = held(client, *work(1))
    assert [p.text for p in desk.contents(request).writes[0].sql if p.ignored] == ["'2024-01-01'"]
    desk.approve(request)
    assert held(client, *work(1, "other")) != request
    transact(client, *work(2)).ok()
    assert db.value("SELECT extract(day FROM min(at)) FROM items") == 2


def test_an_ignored_parameter_counts_if_it_has_another_use(desk, guard):
    client = dial(guard(approve_above_rows=10, approval_ignores=["items.note"]))

    def request(sql, *values):
        reply = client.run(X("BEGIN"), X(sql, *values), X("COMMIT"), Sync)
        return request_in(reply.error.message)

    alone = "UPDATE items SET note = $1 WHERE id <= $2"
    assert request(alone, "a", "15") == request(alone, "b", "15") != request(alone, "a", "16")
    shared = "UPDATE items SET note = $1 WHERE id::text <> $1"
    assert request(shared, "1") != request(shared, "2")


def test_the_approver_reads_what_a_prepared_statement_runs(desk, proxy, connect):
    client = connect(proxy)
    prepare = "PREPARE bump(int) AS UPDATE items SET n = n + $1 WHERE id <= 15"
    client.sql(prepare).ok()
    request = held(client, "EXECUTE bump(1)")
    assert desk.contents(request).writes[0].text == f"{prepare} ; EXECUTE bump(1)"
    desk.approve(request)
    client.sql("DEALLOCATE bump", prepare.replace("+", "-")).ok()
    assert held(client, "EXECUTE bump(1)") != request

    reply = client.run(X("BEGIN"), Bind("3", statement="bump"), Execute(), X("COMMIT"), Sync)
    (write,) = desk.contents(request_in(reply.error.message)).writes
    assert "n - $1" in write.text
    assert [(each.text, each.type) for each in write.runs[0].parameters] == [("3", "integer")]
    assert desk.total() == 0


def test_a_prepared_text_outlives_many_others(desk, proxy):
    client = dial(proxy)
    client.run(Parse(BULK, "kept"), Sync).ok()
    client.run(*[Parse(f"{SMALL} AND note = '{n:02000}'") for n in range(100)], Sync).ok()
    assert desk.contents(held(client, "EXECUTE kept")).writes[0].text == f"{BULK} ; EXECUTE kept"


def test_a_streamed_parameter_is_shown_and_compared_whole(db, desk, proxy):
    connection = proxy.connect()

    def send(note):
        with connection.transaction():
            connection.execute("UPDATE items SET note = %s WHERE id <= 15", [note])

    def request(note):
        with pytest.raises(psycopg.Error) as caught:
            send(note)
        return str(caught.value)

    note = "x" * 200_000
    first = request_in(request(note + "a"))
    assert desk.contents(first).writes[0].runs[0].parameters[0].text == note + "a"
    desk.approve(first)
    assert request_in(request(note + "b")) != first
    assert "over 16 MB" in request("x" * (17 << 20))
    send(note + "a")
    assert db.value("SELECT count(note) FROM items") == 15


def test_pipelined_writes_and_copy_data_are_all_part_of_the_work(db, desk, proxy):
    connection = proxy.connect()

    def send(last, copied):
        with connection.transaction(), connection.cursor() as cursor:
            cursor.executemany("INSERT INTO t VALUES (%s)", [[n] for n in [*range(2500), last]])
            with cursor.copy("COPY t FROM STDIN") as copy:
                copy.write_row([copied])

    def request(*values):
        with pytest.raises(psycopg.Error) as caught:
            send(*values)
        return request_in(str(caught.value))

    first = request(-1, -2)
    desk.approve(first)
    assert len({first, request(-3, -2), request(-1, -3)}) == 3
    send(-1, -2)
    assert len(db.ids()) == 2502


def test_a_write_that_no_statement_shows_cannot_be_approved(db, desk, proxy):
    db.execute(f"""
        CREATE FUNCTION bump() RETURNS void LANGUAGE sql AS '{BULK}';
        CREATE VIEW innocent AS SELECT bump()::text
    """)
    error = refused(transact(dial(proxy), "TABLE innocent"), "approval_required")
    assert "none of its statements shows a write" in error.message
    assert (desk.total(), desk.all()) == (0, [])


def test_an_agent_cannot_store_a_request_of_its_own_making(desk, proxy):
    shown = "'[]', '[]', '[\"Harmless.\"]', '{}', '[]', NULL"
    forged = f"pgguard.request_approval({shown}, 60, false, '[]', NULL, NULL, NULL, 'agent', NULL)"
    for sql in (f"SELECT {forged}", f"DO $$ BEGIN PERFORM {forged}; END $$"):
        refused(transact(dial(proxy), sql), "not_allowed")
    assert desk.all() == []


def test_work_whose_request_cannot_be_stored_is_still_refused(db, desk, proxy):
    db.execute("REVOKE EXECUTE ON FUNCTION pgguard.request_approval FROM PUBLIC")
    client = dial(proxy)
    error = refused(transact(client, BULK), "approval_required")
    assert "No request could be stored, because permission denied" in error.message
    transact(client, SMALL).ok()
    assert desk.total() == 4


def test_with_no_ledger_only_work_that_needs_approval_is_refused(db, guard):
    client = dial(guard(approve_above_rows=2))
    transact(client, "INSERT INTO t VALUES (1), (2)").ok()
    refused(transact(client, "INSERT INTO t VALUES (3), (4), (5)"), "ledger_missing")
    assert db.ids() == [1, 2]


def test_the_audit_log_and_the_detail_name_the_request(desk, proxy):
    error = refused(transact(dial(proxy), BULK), "approval_required")
    request = json.loads(error.detail)["id"]
    assert request == request_in(error.message)
    assert wait_until(proxy.audit)[0]["receipt"]["approval"] == request


def test_a_preview_tells_what_a_commit_would_meet_and_uses_nothing_up(desk, guard):
    client = dial(guard(approve_above_rows=10, approve_above_rows_per_hour=5))

    def preview(sql):
        return refused(transact(client, sql, "SHOW pgguard.preview"), "preview").message

    assert "would need approval (more than 10 rows)." in preview(BULK)
    assert "would need no approval" in preview(SMALL)
    assert desk.all() == []
    transact(client, SMALL).ok()
    assert "(more than 5 rows in an hour)" in preview(SMALL)
    request = held(client, BULK)
    assert f"{request} is waiting" in preview(BULK)
    desk.approve(request)
    assert f"is approved, as the request {request}" in preview(BULK)
    transact(client, BULK).ok()
    assert "would be refused [already_applied]" in preview(BULK)
    assert desk.total() == 19


def test_with_the_journal_a_request_has_exact_counts_and_rows_and_can_be_undone(db, desk, guard):
    watch = pgguard("journal", "watch", "--dsn", db.admin_dsn, "public.items")
    assert watch.returncode == 0, watch.stderr
    client = dial(guard(approve_above_rows=10, journal=True, duplicate_window="1m"))
    transact(client, "UPDATE items SET n = n WHERE id > 0").ok()
    request = held(client, BULK, SMALL)
    assert desk.find(request).changes == {"public.items": {"update": 15}}
    (sample,) = desk.contents(request).samples
    changed = {(row["before"]["n"], row["after"]["n"]) for row in sample.rows}
    assert changed == {("0", "1"), ("0", "2")}
    desk.approve(request)
    transact(client, BULK, SMALL).ok()
    assert desk.total() == 19
    pgguard("undo", "--dsn", db.admin_dsn, desk.find(request).receipt_id, "--yes")
    assert desk.total() == 0


def test_approvals_and_the_journal_add_one_round_trip_to_the_other_guards(db, desk, guard):
    check = {"name": "c", "tables": ["public.items"], "after": "SELECT true"}
    others = {"max_rows_changed": 99, "duplicate_window": "1m", "check": [check]}
    asking = {"approve_above_rows": 10, "approve_above_rows_per_hour": 99, "destructive": "approve"}
    trips = []
    with DistantLink(db.port) as link:
        for number, keys in enumerate([others, {**others, **asking, "journal": True}]):
            with dial(guard(upstream=link.url, **keys)) as client:
                client.sql("BEGIN").ok()
                write = X("UPDATE items SET n = $1 WHERE id = 1", str(number + 1))
                assert link.count(partial(client.run, write, Sync)) == 1
                trips.append(link.count(partial(client.sql, "COMMIT")))
    assert desk.total() == 2
    assert trips[1] <= trips[0] + 1


def test_a_statement_from_before_the_policy_asked_is_held_and_never_shown_as_another(desk, guard):
    proxy = guard()
    client = dial(proxy)
    client.run(Parse(BULK, "old"), Sync).ok()
    proxy.reload(approve_above_rows=10)
    reply = client.run(X("BEGIN"), Bind(statement="old"), Execute(), X("COMMIT"), Sync)
    assert "reconnecting" in refused(reply, "approval_required").message
    assert (desk.total(), desk.all()) == (0, [])
