"""The most that one text may hold. Past any of these it is `too_large`."""

from typing import Final

MAX_SQL_BYTES: Final = 16 * 1024 * 1024
# Levels of the parse tree. An operator takes two, a UNION one.
MAX_DEPTH: Final = 5_000
# Bounds the memory of the parse tree. Long lists of constants do not count.
MAX_TOKENS: Final = 500_000
MAX_STATEMENTS: Final = 50_000
# These two bound the time that the event loop spends unpickling a worker's answer.
MAX_DISTINCT_STATEMENTS: Final = 2_500
MAX_NAMES: Final = 10_000


class TooLargeError(Exception):
    """The text is past a limit, which the message names."""


def too_deep() -> TooLargeError:
    return TooLargeError(f"the statement is nested more than {MAX_DEPTH:,} levels deep")
