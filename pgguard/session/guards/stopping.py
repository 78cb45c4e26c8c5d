"""An error from plain SQL, which makes the server skip the COMMIT that was sent right behind it."""

from typing import Final

from pgguard.wire.errors import Error

_WORDS: Final = b"pgguard stops this transaction"


def stop_if(condition: bytes) -> bytes:
    """Plain SQL cannot RAISE. concat() keeps the planner from trying the cast ahead of time."""
    return b"SELECT pg_catalog.concat('%b')::pg_catalog.int4 WHERE %b" % (_WORDS, condition)


def is_stop(error: Error) -> bool:
    return error.sqlstate == "22P02" and _WORDS in error.message
