"""A peer that resets its connection right behind its last bytes."""

import signal
import socket
import struct

import pytest

from support import wait_until
from support.wire import Parse, Q, X, dial


@pytest.mark.parametrize(
    "last_bytes",
    [X("INSERT INTO t VALUES (2)"), Q("COMMIT")[:-3], Parse("SELECT 1") * 5000],
    ids=["no Sync", "half a message", "several reads"],
)
def test_a_client_that_resets_leaves_no_transaction_open(db, guard, last_bytes):
    proxy = guard()
    client = dial(proxy)
    client.each("BEGIN", "INSERT INTO t VALUES (1)")
    client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    process = proxy.process.child.process
    process.send_signal(signal.SIGSTOP)  # so that it finds the bytes and the reset together
    try:
        client.send(last_bytes)
        client.close()
    finally:
        process.send_signal(signal.SIGCONT)
    wait_until(lambda: db.sessions() == [], "the session to end", timeout=15)
    assert db.ids() == []
