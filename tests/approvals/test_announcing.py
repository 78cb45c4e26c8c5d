"""The webhook, against a receiver on loopback, and the metrics of requests."""

import base64
import hmac
import json
import re
import socket

import pytest
import standardwebhooks
from session.common import transact

from support import wait_until
from support.approvals import request_in
from support.receiver import forget_http_proxies, receiving
from support.wire import dial

KEY = "k" * 32


@pytest.fixture(autouse=True)
def no_http_proxy(monkeypatch):
    forget_http_proxies(monkeypatch)


@pytest.fixture
def receiver():
    with receiving() as server:
        yield server


def ask(proxy, sql="UPDATE items SET note = 'private' WHERE id <= 15"):
    return request_in(transact(dial(proxy), sql).message)


def test_each_new_request_is_announced_once_signed_and_with_no_literal(
    db, desk, guard, receiver, tmp_path
):
    db.execute('CREATE TABLE "<!channel>" (id int)')
    (tmp_path / "key").write_text(f"{KEY}\r\n")
    flags = ["--webhook", receiver.url, "--webhook-key", tmp_path / "key"]
    proxy = guard(approve_above_rows=10, flags=[*flags, "--console-url", "https://console.test"])
    first = ask(proxy)
    assert ask(proxy) == first
    wait_until(lambda: receiver.received)
    second = ask(proxy, 'INSERT INTO "<!channel>" SELECT generate_series(1, 11)')
    proxy.stop()

    (headers, body), (_, other) = receiver.received
    link = f"https://console.test/requests/{first}?database={db.name}"
    assert json.loads(body)["text"] == (
        f"agent on {db.name} asks: Update 15 rows in public.items. <{link}|Review {first}>"
    )
    assert b"private" not in body
    signed = f"{first}.{headers['webhook-timestamp']}.".encode() + body
    signature = base64.b64encode(hmac.digest(KEY.encode(), signed, "sha256")).decode()
    assert (headers["webhook-id"], headers["webhook-signature"]) == (first, f"v1,{signature}")
    assert json.loads(other)["id"] == second
    assert "<!" not in json.loads(other)["text"]


def test_the_standard_library_verifies_an_announcement_and_its_repeat(
    desk, guard, receiver, tmp_path
):
    key = "whsec_" + base64.b64encode(bytes(range(200, 232))).decode()
    (tmp_path / "key").write_text(f"{key}\n")
    receiver.statuses = [503]
    flags = ["--webhook", receiver.url, "--webhook-key", tmp_path / "key"]
    request = ask(guard(approve_above_rows=10, flags=flags))
    wait_until(lambda: len(receiver.received) == 2)
    for headers, body in receiver.received:
        assert standardwebhooks.Webhook(key).verify(body, dict(headers))["id"] == request
        assert headers["webhook-id"] == request


def test_a_name_makes_no_link_and_the_announcement_goes_through_the_http_proxy(
    db, desk, guard, receiver
):
    name = "https://evil.test/a see evil.test [x](//y)\nme@evil.test"
    db.execute(f'CREATE TABLE "{name}" (id int)')
    with receiving() as gateway:
        env = {"HTTP_PROXY": f"http://127.0.0.1:{gateway.server_port}"}
        proxy = guard(approve_above_rows=10, flags=["--webhook", receiver.url], env=env)
        ask(proxy, f'INSERT INTO "{name}" SELECT generate_series(1, 11)')
        wait_until(lambda: gateway.received or receiver.received)
    announced = json.loads((gateway.received or receiver.received)[0][1])
    assert not re.search(r"://|evil\.test|\]\(|@\w|\n", announced["text"])
    assert name in announced["summary"]
    assert [b["text"]["type"] for b in announced["blocks"] if "evil" in str(b)] == ["plain_text"]
    assert (gateway.paths, receiver.paths) == ([receiver.url], [])


def test_a_busy_receiver_is_tried_again_and_a_refusal_is_counted(desk, guard, receiver):
    receiver.statuses = [503, 404]
    proxy = guard(approve_above_rows=10, flags=["--webhook", receiver.url])
    request = ask(proxy)
    (event,) = wait_until(lambda: proxy.events("webhook_failed"))
    assert (event["request"], event["cause"], len(receiver.received)) == (request, "HTTP 404", 2)
    assert proxy.metric("pgguard_webhook_failures_total") == 1
    assert "secret-path" not in proxy.log()


def test_a_receiver_that_never_answers_holds_up_no_session(desk, guard):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/"
        proxy = guard(approve_above_rows=10, flags=["--webhook", url])
        desk.approve(ask(proxy))
        transact(dial(proxy), "UPDATE items SET note = 'private' WHERE id <= 15").ok()
        assert proxy.events("webhook_failed") == []
        assert proxy.metric("pgguard_approval_requests_total") == 1
        assert proxy.metric("pgguard_approvals_used_total") == 1
        assert proxy.stop() == 0
    assert [event["cause"] for event in proxy.events("webhook_failed")] == ["the proxy stopped"]


def test_the_metrics_show_what_waits_in_each_ledger(db, desk, guard, new_db):
    ask(guard(approve_above_rows=10))
    db.execute("UPDATE pgguard.approval_requests SET created_at = now() - interval '1 hour'")
    bare = new_db()
    watcher = db.create_role("IN ROLE pg_monitor")
    proxy = guard(flags=["--approvals-dsn", db.dsn_for(watcher), "--approvals-dsn", bare.dsn])
    wait_until(lambda: len(proxy.metrics("pgguard_approvals_readable")) == 2)
    assert proxy.metric("pgguard_approvals_waiting", database=db.name) == 1
    assert proxy.metric("pgguard_approvals_oldest_waiting_seconds", database=db.name) >= 3600
    readable = proxy.metrics("pgguard_approvals_readable")
    assert {each.labels["database"]: each.value for each in readable} == {db.name: 1, bare.name: 0}
