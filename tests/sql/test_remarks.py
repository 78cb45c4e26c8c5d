"""The agent's reason, in a comment of its own or beside a key."""

import pytest

from pgguard.sql.facts import Dialect
from pgguard.sql.reader import Reader
from pgguard.sql.remarks import MAX_REASON_LENGTH


def read(text, reader=None):
    [statement] = (reader or Reader()).read(text.encode(), Dialect()).statements
    return statement


@pytest.mark.parametrize(
    ("comment", "reason", "key"),
    [
        ("/* pgguard reason='Ticket 1' */", "Ticket 1", ""),
        ("-- pgguard reason='it''s due'\n", "it's due", ""),
        ("/* PGGUARD Reason = 'Ann's\n  ticket' */", "Ann's ticket", ""),
        ("/* pgguard key='k' reason='why' */", "why", "k"),
        ("/* pgguard reason='why' key='k' digest='d' */", "why", "k"),
        ("/* pgguard key='k' */ /* pgguard reason='the pgguard key: none' */", None, "k"),
        ("/* pgguard reason='' */", "", ""),
    ],
)
def test_a_reason_is_read_and_loses_no_key(comment, reason, key):
    statement = read(f"{comment} DELETE FROM t")
    assert (statement.key, statement.key_problem) == (key, "")
    assert statement.reason == ("the pgguard key: none" if reason is None else reason)
    assert statement.redacted == "DELETE FROM t"


@pytest.mark.parametrize(
    "comment", ["reason='Ann's' key='k'", "reason='why', key='k'", "reason=why", 'reason="why"']
)
def test_a_comment_that_could_hide_a_key_is_refused(comment):
    assert "malformed" in read(f"/* pgguard {comment} */ DELETE FROM t").key_problem


def test_a_long_reason_is_cut_and_none_is_taken_from_the_cache():
    reader = Reader()
    for letter in "ab":
        reason = read(f"/* pgguard reason='{letter * 2000}' */ DELETE FROM t", reader).reason
        assert (len(reason), reason[0]) == (MAX_REASON_LENGTH, letter)
