"""What the fuzzer has found, each in its smallest form."""

import pytest

from fuzz.driver import new_session
from support.wire import Q, X, frame

COPY = "COPY t FROM STDIN"
COPY_IN = frame("G", b"\0\0\0")


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    ("sent", "replies"),
    [
        (X(COPY), frame("1") + frame("2") + COPY_IN + frame("s")),
        (Q(COPY), COPY_IN + frame("Z", b"I")),
    ],
    ids=["extended", "simple"],
)
def test_a_server_that_ends_a_copy_before_its_data_is_given_up(sent, replies):
    session = new_session("permissive")
    session.from_client(sent, 1.0)
    session.from_server(replies, 1.0)
    assert session.closed == "the server sent a reply that was not due"
