"""Both official SDKs drive every tool, under the shipped writer policy."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from mcp_server.hosts import python_host, typescript_host

from pgguard.policy.file.shipped import shipped_path
from support.approvals import Desk
from support.journal import watch
from support.link import TO_CLIENT, Link

BULK = {"sql": "UPDATE items SET n = n + $1 WHERE id > $2", "params": [1, 0]}


@pytest.fixture
def link(db):
    with Link(db.port) as to_postgres:
        yield to_postgres


@pytest.mark.parametrize("host", [python_host, typescript_host])
def test_a_conversation(db, link, guard, tmp_path, host):
    desk = Desk(db, rows=1500)
    watch(db)
    passfile = tmp_path / "passwords"
    passfile.touch(0o600)
    passfile.write_text(f"*:*:{db.name}:agent:{db.password}\n")
    policy, upstream = shipped_path("writer").read_text(), f"postgresql://127.0.0.1:{link.port}"
    proxy = guard(policy, upstream=upstream, flags=["--passfile", passfile])
    with host("--dsn", proxy.dsn) as call:
        look_and_preview(call, desk)
        fail_and_keep_nothing(call, db)
        lose_the_proxy_in_mid_commit(call, db, proxy, link)
        ask_withdraw_and_ask_again(call, desk)


def look_and_preview(call, desk):
    assert call("schema", pattern="items")["tables"][0]["columns"][0] == "id integer NOT NULL"
    assert call("query", sql="SELECT count(*) FROM items")["rows"] == [[1500]]
    preview = call("preview", statements=[BULK])
    assert (preview["is_error"], preview["effect"]["rows_changed"]) == (False, 1500)
    assert "approval" in preview["message"]
    assert (desk.total(), desk.all()) == (0, [])


def fail_and_keep_nothing(call, db):
    failed = call("commit", statements=["INSERT INTO t VALUES (1)"] * 2, key="one")
    assert (failed["is_error"], failed["outcome"], db.ids()) == (True, "rolled_back", [])
    assert (failed["error"]["sqlstate"], failed["error"]["statement"]) == ("23505", 2)
    assert call("status", key="one")["status"] == "not_found"


def lose_the_proxy_in_mid_commit(call, db, proxy, link):
    job = {"statements": ["UPDATE accounts SET balance = balance + 25 WHERE id = 1"], "key": "one"}
    trap = link.silence_at(b"COMMIT\0", TO_CLIENT)
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(call, "commit", **job)
        trap.wait()
        proxy.restart()
        settled = reply.result()
    assert (settled["outcome"], "ledger's receipt" in settled["note"]) == ("committed", True)
    retried = call("commit", **job)
    assert (retried["is_error"], retried["outcome"]) == (False, "already_applied")
    assert retried["receipt"]["id"] == settled["receipt"]["id"]
    assert call("status", key="one")["receipt"]["id"] == settled["receipt"]["id"]
    assert db.balances() == [525, 0]


def ask_withdraw_and_ask_again(call, desk):
    job = {"statements": [BULK], "key": "bump", "reason": "The user asked"}
    held = call("commit", **job)
    assert (held["is_error"], held["outcome"], desk.total()) == (False, "held", 0)
    assert call("withdraw", request=held["request"]["id"])["status"] == "withdrawn"

    held = call("commit", **job)
    request = held["request"]["id"]
    waiting = call("status", request=request, wait_seconds=0.1)
    assert (waiting["status"], desk.find(request).reason) == ("pending", "The user asked")
    assert "do not send it again" in held["next"]
    assert "do not send it again" in waiting["next"]
    desk.approve(request)
    assert call("status", request=request, wait_seconds=30)["status"] == "applied"
    assert call("commit", **job)["outcome"] == "already_applied"
    assert desk.total() == 1500
