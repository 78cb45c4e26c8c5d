"""A server's FATAL that arrives in the same read as a commit's replies, cut at each message."""

import pytest

from pgguard.policy.file.loading import load
from pgguard.session.machine import Session
from pgguard.session.record.events import Login, Observer
from pgguard.session.services import Services
from support.wire import Q, frame

FATAL = frame("E", b"SFATAL\0VFATAL\0C57P01\0Mterminating connection\0\0")
IDLE = frame("Z", b"I")


def tag(text):
    return frame("C", text.encode() + b"\0")


@pytest.mark.parametrize(
    ("sql", "replies"),
    [
        ("INSERT INTO t VALUES (1)", [tag("INSERT 0 1"), IDLE]),
        (
            "BEGIN; INSERT INTO t VALUES (1); COMMIT",
            [tag("BEGIN"), tag("INSERT 0 1"), tag("COMMIT"), IDLE],
        ),
    ],
    ids=["autocommit", "explicit"],
)
def test_work_that_may_have_committed_is_never_called_lost(tmp_path, sql, replies):
    policy = tmp_path / "policy.toml"
    policy.write_text('version = 1\n[[profile]]\nname = "p"\nautocommit_writes = "allow"')
    for count in range(len(replies) + 1):
        services, login = Services(load(policy), Observer()), Login("s", "u", "d", "", "")
        session = Session(services, login, services.rules_for(login), {}, "", 1.0)
        session.from_client(Q(sql), 2.0)
        session.from_server(b"".join(replies[:count]) + FATAL, 3.0)
        said = session.take_for_client().lower()
        assert session.closed
        assert b"was kept" not in said, count
        assert b"next=retry" not in said, count
        assert session.context.record.last_writing.outcome in ("committed", "unknown"), count
