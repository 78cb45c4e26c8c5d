"""Malformed, oversized and slow input ends its own connection, and no other."""

import os
import signal
import sys
from pathlib import Path

import pytest
from fuzz.driver import Driver
from proxy.common import knock, last_words, rejections

from support import wait_until, wire
from support.wire import dial, frame, packet

BAD_PACKETS = {
    "too_short": b"\0\0\0\4",
    "negative_length": b"\xff\xff\xff\xff",
    "oversized": wire.Startup(user="agent", options="x" * 10_000),
    "http": b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
    "protocol_2": packet(2 << 16, b"\0" * 288),
    "protocol_4": wire.Startup(4 << 16, user="agent"),
    "unterminated": packet(wire.V3_0, b"user\0agent"),
    "no_value": packet(wire.V3_0, b"user\0agent\0database\0"),
    "bytes_after_the_end": packet(wire.V3_0, b"user\0agent\0\0more"),
    "short_cancel": wire.CancelRequest(b"1234"),
    "long_cancel": wire.CancelRequest(b"x" * 261),
    "long_request_for_tls": packet(80877103, b"more"),
    "oversized_password": wire.Startup(user="agent") + b"p\0\x10\0\0",
}
BAD_MESSAGES = {
    "unknown_type": frame("?"),
    "length_under_four": b"Q\0\0\0\3",
    "length_over_a_gigabyte": b"Q\x7f\xff\xff\xff",
    "unterminated_query": frame("Q", b"COMMIT"),
    "bytes_after_a_query": frame("Q", b"COMMIT\0more"),
    "sync_with_a_body": frame("S", b"x"),
    "oversized_execute": wire.Execute("x" * 20_000),
    "describe_of_nothing": frame("D"),
    "unterminated_bind": frame("B", b"portal"),
    "second_password": frame("p", b"secret\0"),
}


@pytest.fixture
def proxy(db, guard):
    """With a bystander whose open transaction must still commit after the test."""
    proxy = guard()
    bystander = dial(proxy)
    bystander.each("BEGIN", "INSERT INTO t VALUES (0)")
    yield proxy
    bystander.each("COMMIT")
    assert db.ids() == [0]


def test_a_bad_packet_gets_a_protocol_error(proxy):
    before = rejections(proxy, "protocol_error")
    for name, data in BAD_PACKETS.items():
        client = knock(proxy)
        client.send(data)
        assert last_words(client.read_to_end()).sqlstate == "08P01", name
    assert rejections(proxy, "protocol_error") == before + len(BAD_PACKETS)


def test_a_packet_without_a_user_is_refused(proxy):
    client = knock(proxy)
    client.send(wire.Startup(database="postgres"))
    assert "no user" in last_words(client.read_to_end()).message


def test_a_packet_may_arrive_a_byte_at_a_time(db, proxy):
    client = knock(proxy)
    client.send(wire.Startup(user="agent", database=db.name), cuts=range(100))
    assert client.read_until("R").kinds == "R"


def test_a_bad_message_ends_its_session_and_rolls_it_back(db, proxy):
    for name, data in BAD_MESSAGES.items():
        client = dial(proxy)
        client.each("BEGIN", "INSERT INTO t VALUES (1)")
        client.send(data, wire.Q("COMMIT"))
        assert last_words(client.read_to_end()).sqlstate == "08P01", name
    wait_until(lambda: len(db.sessions()) == 1, "the server's connections to close")


def test_a_client_that_vanishes_mid_message_is_rolled_back(db, proxy):
    for message in wire.Q("COMMIT"), wire.X("SELECT $1", b"x" * 100_000)[:-100]:
        with dial(proxy) as client:
            client.each("BEGIN", "INSERT INTO t VALUES (1)")
            client.send(message[:-1])
    wait_until(lambda: len(db.sessions()) == 1, "the server's connections to close")


def test_a_slow_login_is_ended_at_any_step(db, guard, either):
    proxy = guard(flags=[*either, "--login-timeout", "1.5"])
    silent, partial, in_handshake, at_password = (knock(proxy) for _ in range(4))
    startup = wire.Startup(user="agent", database=db.name)
    partial.send(startup[:-1])
    in_handshake.send(wire.SSLRequest)
    at_password.send(startup)
    for client in silent, partial, at_password:
        error = last_words(client.read_to_end())
        assert (error.sqlstate, "in time" in error.message) == ("08P01", True)
    assert in_handshake.read_to_end().closed
    assert rejections(proxy, "login_timeout") == 4


@pytest.mark.parametrize("message", [wire.Q("COMMIT"), wire.X("SELECT $1", b"x" * 100_000)[:-100]])
def test_a_message_that_stays_incomplete_for_a_minute_ends_its_session(message):
    """On the session's own clock, against the model server."""
    driver = Driver("default", "")
    driver.unsent = wire.Q("BEGIN") + message[:-1]
    driver.settle()
    driver.wait(59)
    assert not driver.session.closed
    driver.wait(2)
    assert driver.session.closed == "protocol error"
    assert b"C08P01" in driver.replies[-1][1]


def workers(proxy):
    tasks = Path(f"/proc/{proxy.pid}/task")
    children = [pid for task in tasks.iterdir() for pid in (task / "children").read_text().split()]
    return [
        int(pid) for pid in children if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_huge_statement_holds_up_nobody_however_long_it_takes(db, guard):
    """Its parser is stopped, so the others' progress owes nothing to timing."""
    proxy = guard(private=True)
    client, other = dial(proxy), dial(proxy)
    huge = wire.Q("SELECT " + "+".join("1" * 200_000))
    assert client.run(huge).rule == "too_large"
    (parser,) = workers(proxy)
    os.kill(parser, signal.SIGSTOP)
    try:
        client.send(huge)
        assert other.sql("SELECT 1").value == "1"
        assert other.sql(f"SELECT length('{'x' * 20_000}')").value == "20000"
        assert other.sql(f"SELECT '{'x' * (17 << 20)}'").rule == "too_large"
        assert client.is_silent(0)
    finally:
        os.kill(parser, signal.SIGKILL)
    assert client.read().rule == "too_large"
    assert client.sql(f"SELECT length('{'x' * 300_000}')").value == "300000"

    parsers = workers(proxy)
    assert proxy.stop() == 0
    assert not any(Path(f"/proc/{pid}").exists() for pid in parsers)
