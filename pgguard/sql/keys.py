"""Idempotency keys: what makes one usable, and how a comment gives one."""

import re
from typing import Final

from pgguard.sql.copying import replace
from pgguard.sql.facts import Statement
from pgguard.sql.lexer import comments
from pgguard.sql.remarks import take_remark
from pgguard.sql.shape import mentions

MAX_KEY_LENGTH: Final = 200
KEY_SETTING: Final = "pgguard.key"
MISPLACED_KEY: Final = "pgguard.key can only be set by SET LOCAL pgguard.key = '...'"

_CONTROL: Final = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]")
_KEY_COMMENT: Final = re.compile(
    r"\s*pgguard\s+key\s*=\s*'((?:[^']|'')*)'(?:\s+digest\s*=\s*'((?:[^']|'')*)')?\s*",
    re.IGNORECASE,
)
# Far wider than _KEY_COMMENT, since a key that is silently ignored lets work run twice.
_MEANT_AS_KEY: Final = re.compile(
    r"""^\W*pgguard(?:[\W_]*key\b|\W*\w+\s*=) | pgguard[\s:,_-]*key\s*[=:'"]""",
    re.IGNORECASE | re.VERBOSE,
)
# The usual spelling, where no quote or other comment can have come before it.
_LEADING_KEY: Final = re.compile(
    rb"([A-Za-z\s]{0,80})/\* pgguard key='([\w.:=+-]{1,200})' \*/"
).match
_WITH_REASON: Final = "/* pgguard key='...' reason='...' */"
_LONGEST_KEY_COMMENT: Final = 8 * MAX_KEY_LENGTH


def key_problem(key: str) -> str:
    """Why a key is unusable, or nothing. The answer never quotes the key."""
    return _value_problem("key", key)


def _value_problem(label: str, value: str) -> str:
    if not value.strip():
        return f"the {label} is empty"
    if len(value) > MAX_KEY_LENGTH:
        return f"the {label} is longer than {MAX_KEY_LENGTH} characters"
    if _CONTROL.search(value):
        return f"the {label} contains a control character"
    return ""


def with_key(statement: Statement, key: str, digest: str, problem: str) -> Statement:
    """The statement with one more mention of a key, which must agree with any earlier one."""
    problem = statement.key_problem or problem
    if not problem and statement.key and key and statement.key != key:
        problem = "the statement gives two different keys"
    if not problem and statement.digest and digest and statement.digest != digest:
        problem = "the statement gives two different digests"
    if problem:
        return replace(statement, key="", digest="", key_problem=problem)
    return replace(statement, key=statement.key or key, digest=statement.digest or digest)


def split_leading_key(text: bytes) -> tuple[str, bytes] | None:
    """The key and the rest of the text, if its only key is a plain comment near the start."""
    found = _LEADING_KEY(text)
    if found is None:
        return None
    head: bytes = found[1]
    key: bytes = found[2]
    rest = head + b" " + text[found.end() :]
    return None if mentions(rest, b"pgguard") else (key.decode(), rest)


def with_key_comments(statement: Statement, text: bytes) -> Statement:
    """The statement with the key and the remarks that the comments in its text give."""
    if not mentions(text, b"pgguard"):
        return statement
    for comment in dict.fromkeys(comments(text)):
        statement, words = take_remark(statement, comment.decode())
        if _MEANT_AS_KEY.search(words):
            key, digest, problem = _read_comment(words)
            statement = with_key(statement, key, digest, problem)
            if statement.key_problem:
                break
    return statement


def _read_comment(comment: str) -> tuple[str, str, str]:
    if len(comment) > _LONGEST_KEY_COMMENT:
        return "", "", f"the key comment is too long: a key has at most {MAX_KEY_LENGTH} characters"
    match = _KEY_COMMENT.fullmatch(comment)
    if match is None:
        if "reason" in comment.lower():
            return "", "", f"the comment is malformed: write {_WITH_REASON}, or either part alone"
        return "", "", "the key comment is malformed: write exactly /* pgguard key='...' */"
    key = match[1].replace("''", "'")
    if match[2] is None:
        return key, "", key_problem(key)
    digest = match[2].replace("''", "'")
    return key, digest, key_problem(key) or _value_problem("digest", digest)
