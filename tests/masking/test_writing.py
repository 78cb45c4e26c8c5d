"""An agent's writes never change a masked value by accident, and never store a mask."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import ROOT, wait_until
from support.approvals import Desk, request_in
from support.journal import undo, watch
from support.masking import KEYS, leaked
from support.wire import CopyData, CopyDone, Q


@pytest.fixture
def token(agent):
    return agent.sql("SELECT email FROM customers WHERE id = 1").value


def test_a_rows_own_mask_leaves_the_value(shop, agent, token):
    before = shop.customers()
    update = f"UPDATE customers SET email = '{token}', born = '2222-02-22'"
    assert agent.sql(f"{update} WHERE id IN (1, 3)").tags == ["UPDATE 2"]
    assert agent.sql("UPDATE customers SET email = NULL, salary = NULL WHERE id = 4").ok()
    assert shop.customers() == before
    agent.each(f"{update}, id = 1, tenant = 'a', name = 'New' WHERE id = 1")
    assert shop.customers() == [(*before[0][:2], "New", *before[0][3:]), *before[1:]]


def test_any_other_assignment_and_any_stored_mask_is_refused(shop, agent, token):
    before = shop.customers()
    for sql in (
        f"UPDATE customers SET email = '{token}', name = 'x' WHERE id IN (1, 2)",
        "UPDATE customers SET email = 'secret-ann@x.org' WHERE id = 1",
        "UPDATE customers SET email = NULL WHERE id = 1",
        "UPDATE customers SET salary = NULL WHERE id = 1",
        "UPDATE customers SET email = DEFAULT WHERE id = 1",
        "UPDATE customers SET (name, email) = ('a', 'b') WHERE id = 1",
        "UPDATE customers SET email = phone WHERE id = 1",
        "UPDATE sales SET name = email FROM customers c WHERE c.id = 1",
        f"INSERT INTO customers (email) VALUES ('real'), ('{token}')",
        f"INSERT INTO customers VALUES (9, 'a', 'x', 'to {token}')",
        "INSERT INTO customers (name, born) SELECT 'x' AS name, '2222-02-22' born",
        f"INSERT INTO customers (name, email) SELECT *, '{token}' FROM unnest(ARRAY['x'])",
        "INSERT INTO leads VALUES (3, '[masked]')",
        "INSERT INTO contacts SELECT id + 10, email FROM customers",
        "INSERT INTO customers VALUES (1) ON CONFLICT (id) DO UPDATE SET email = excluded.email",
    ):
        assert agent.sql(sql).error.rule == "masked_column", sql
    assert shop.customers() == before


def test_merge_follows_the_same_rules(shop, agent, token):
    if agent.sql("SHOW server_version_num").value < "15":
        pytest.skip("Postgres 14 has no MERGE")
    merge = (
        "MERGE INTO customers c USING (VALUES (1), (9)) s (id) ON c.id = s.id "
        "WHEN MATCHED THEN UPDATE SET name = 'M', email = '{}' "
        "WHEN NOT MATCHED THEN INSERT (id, email) VALUES (s.id, '{}')"
    )
    for values in (("new", "new"), (token, token)):
        assert agent.sql(merge.format(*values)).error.rule == "masked_column"
    agent.each(merge.format(token, "new"))
    rows = shop.db.rows("SELECT name, email FROM customers WHERE id IN (1, 9) ORDER BY id")
    assert rows == [("M", "secret-ann@x.org"), (None, "new")]


def test_copy_takes_real_values_and_no_mask(shop, proxy):
    agent = shop.client(proxy)

    def copy(*pieces):
        agent.send(Q("COPY leads FROM STDIN"))
        agent.read_until("G")
        return agent.run(*map(CopyData, pieces), CopyDone, ready=1)

    token = agent.sql("SELECT email FROM customers WHERE id = 1").value
    assert copy(f"3\t{token[:9]}", f"{token[9:]}\n").error.rule == "masked_column"
    assert copy("4\tnew@x.org\n").tags == ["COPY 1"]
    assert shop.db.rows("SELECT * FROM leads WHERE id > 2") == [(4, "new@x.org")]


def test_a_lookup_is_tested_again_after_waiting_for_a_row(shop, proxy):
    db = shop.db
    agent = proxy.connect(shop.role)
    with db.server.connect(db.name) as application, ThreadPoolExecutor() as threads:
        application.execute("BEGIN; UPDATE customers SET email = 'changed' WHERE id = 1")
        deleting = threads.submit(
            agent.execute, "DELETE FROM customers WHERE email = 'secret-ann@x.org'"
        )
        wait_until(db.blocked)
        application.execute("COMMIT")
        assert deleting.result().rowcount == 1
    assert db.column("SELECT id FROM customers ORDER BY id") == [1, 2, 4, 5]


def test_a_failed_constraint_shows_no_real_value(shop, agent):
    shop.db.execute("ALTER TABLE customers ADD CHECK (name <> '')")
    reply = agent.sql("UPDATE customers SET name = '', email = email WHERE id = 1")
    assert (reply.sqlstate, leaked(reply)) == ("23514", [])


def test_under_the_writer_policy_nothing_leaks_and_an_undo_restores_real_values(shop, guard):
    db = shop.install().db
    desk = Desk(db)
    watch(db)
    keys = {key: KEYS[key] for key in ("mask", "mask_lookup")}
    lines = "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items())
    policy = (ROOT / "config/writer.toml").read_text().replace("allow = [", f"{lines}allow = [", 1)
    agent = shop.client(guard(policy))
    before = shop.customers()
    heard = []

    def send(*statements):
        heard.append(agent.sql(*statements))
        return heard[-1]

    token = send("SELECT email FROM customers WHERE id = 1").value
    save = ["BEGIN", f"UPDATE customers SET name = name || '!', email = '{token}' WHERE id = 1"]
    assert "would update 1 row" in send(*save, "SHOW pgguard.preview").error.message
    send("ROLLBACK")
    send(*save, "COMMIT").ok()
    saved = json.loads(send("SHOW pgguard.receipt").value)
    assert send(*save, "COMMIT").error.rule == "already_applied"
    send("ROLLBACK")

    wipe = ["BEGIN", "DELETE FROM customers RETURNING *", "COMMIT"]
    request = request_in(send(*wipe).error.message)
    send("ROLLBACK")
    send(f"SELECT * FROM pgguard.approval('{request}')").ok()
    shown = str(desk.contents(request))
    assert "DELETE FROM customers RETURNING *" in shown
    assert "pgguard_mask" not in shown
    desk.approve(request)
    send(*wipe).ok()
    wiped = json.loads(send("SHOW pgguard.receipt").value)
    send("SHOW pgguard.history").ok()
    assert [each for reply in heard for each in leaked(reply)] == []
    assert [row[0] for row in shop.customers()] == [5]

    for receipt in (wiped, saved):
        assert receipt["undoable"]
        undo(db, receipt["id"])
    assert shop.customers() == before
