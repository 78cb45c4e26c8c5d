from hypothesis import given
from hypothesis import strategies as st

from pgguard.wire.outgoing import Outgoing

PIECES = st.lists(st.sampled_from([b"a", b"b"]), max_size=3).map(b"".join)


@given(st.lists(st.tuples(st.sampled_from(["put", "start", "take"]), PIECES, PIECES)))
def test_what_is_taken_is_all_that_was_put_in_order(steps):
    outgoing, expected = Outgoing(), b""
    for step, piece, remainder in [*steps, ("take", b"", b"")]:
        if step == "take":
            assert outgoing.take() == expected
            expected = b""
            continue
        if step == "put":
            outgoing.put(piece)
        else:
            outgoing.put_start(piece + remainder, len(piece))
        expected += piece


def test_a_reply_that_is_put_together_again_is_not_copied():
    outgoing, reply = Outgoing(), b"rows, ready"
    outgoing.put_start(reply, len(b"rows, "))
    outgoing.put(b"ready")
    assert outgoing.take() is reply
