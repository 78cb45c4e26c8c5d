import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgguard.wire import frontend, tags, values
from pgguard.wire.frames import ProtocolError, frame

LISTS = st.lists(st.none() | st.binary(max_size=300), max_size=8)


@given(LISTS)
def test_packed_values_are_what_the_declared_bind_holds(given_values):
    packed = values.pack(tuple(given_values))
    bind = frontend.Bind.parse(frame(tags.BIND, b"\0\0\0\0" + packed + b"\0\0"))
    assert [each.data for each in bind["values"]] == given_values
    assert values.unpack(b"head" + packed, 4) == given_values


@given(LISTS, st.data())
def test_a_list_that_is_cut_short_or_runs_on_is_malformed(given_values, data):
    packed = values.pack(tuple(given_values))
    for broken in packed[: data.draw(st.integers(0, len(packed) - 1))], packed + b"\0":
        with pytest.raises(ProtocolError):
            values.unpack(broken, 0)
