"""The HINT that Postgres gives with a syntax error, which pglast does not pass on."""

from typing import Final

# By the start of the message. A test holds these to a real server's.
_HINTS: Final = {
    "LIMIT #,# syntax": "Use separate LIMIT and OFFSET clauses.",
    "UNENCRYPTED PASSWORD": "Remove UNENCRYPTED to store the password in encrypted form instead.",
    "missing argument": "Use NONE to denote the missing argument of a unary operator.",
    "unrecognized row security": "Only PERMISSIVE or RESTRICTIVE policies are supported currently.",
}
_BAD_ESCAPE: Final = "invalid Unicode escape"


def hint_for(message: str, at_error: str) -> str:
    """`at_error` is the text from the error's position on."""
    if message == _BAD_ESCAPE:
        if at_error.startswith(("\\u", "\\U")):
            return r"Unicode escapes must be \uXXXX or \UXXXXXXXX."
        return r"Unicode escapes must be \XXXX or \+XXXXXX."
    return next((hint for start, hint in _HINTS.items() if message.startswith(start)), "")
