"""What the fuzzer has found, each in its smallest form."""

from itertools import count

import pytest

from fuzz import server
from fuzz.driver import Driver, new_session
from fuzz.server import data_row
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


SHORT_ANSWERS = {
    "no row": lambda row: b"",
    "no value": lambda row: data_row([]),
    "one value": lambda row: data_row(row[:1]),
    "a value less": lambda row: data_row(row[:-1]),
}
GUARDED_WORK = [
    ("default", "SELECT f()"),
    ("limited", "SELECT f()"),
    ("keyed", "BEGIN /* pgguard key='k' */; UPDATE t SET id = 2 WHERE id = 1; COMMIT"),
    ("duplicates", "BEGIN; UPDATE t SET id = 2; COMMIT"),
    ("checked", "BEGIN; UPDATE t SET id = 2; COMMIT"),
    ("default", "BEGIN; UPDATE t SET id = 2; SHOW pgguard.preview"),
    ("everything", "BEGIN; UPDATE t SET id = 2; SAVEPOINT a; DELETE FROM t; ROLLBACK TO a; COMMIT"),
]


@pytest.mark.parametrize("shorten", SHORT_ANSWERS.values(), ids=SHORT_ANSWERS)
def test_a_short_answer_to_an_own_statement_is_the_server_s_fault(shorten, monkeypatch):
    def run(profile, sql, spoiled):
        rows = count()
        monkeypatch.setattr(
            server, "data_row", lambda row: (shorten if next(rows) == spoiled else data_row)(row)
        )
        driver = Driver(profile, "")
        driver.unsent = Q(sql)
        driver.settle()  # raises an exception that the session had to catch
        return driver.session.closed, next(rows)

    endings = set()
    for profile, sql in GUARDED_WORK:
        closed, row_count = run(profile, sql, None)
        assert not closed
        endings |= {run(profile, sql, spoiled)[0] for spoiled in range(row_count)}
    assert endings == {"", "protocol error"}
