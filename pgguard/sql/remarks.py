"""What a pgguard comment says besides a key: the agent's reason, and the request that is applied.

/* pgguard reason='Ticket 8841: close the test accounts' */
/* pgguard key='close-tests' reason='Ticket 8841' */
"""

import re
from typing import Final

from pgguard.sql.copying import replace
from pgguard.sql.facts import Name, Statement

MAX_REASON_LENGTH: Final = 1000
WITHDRAW: Final = Name("pgguard", "withdraw")
# These write nothing but a request's progress, so they need no BEGIN and no key.
TEND_REQUESTS: Final = (WITHDRAW, Name("pgguard", "finish_applying"))
CLAIM_REQUEST: Final = Name("pgguard", "claim_request")

_TEXT: Final = r"'(?:[^']|'')*+'"
_KEY: Final = rf"\s+key\s*=\s*{_TEXT}(?:\s+digest\s*=\s*{_TEXT})?"
_FLAGS: Final = re.IGNORECASE | re.DOTALL
_REASON_THEN_KEY: Final = re.compile(rf"\s*pgguard\s+reason\s*=\s*({_TEXT})({_KEY})\s*", _FLAGS)
# Prose has apostrophes, which its writer will forget to double.
_REASON_LAST: Final = re.compile(rf"\s*pgguard({_KEY})?\s+reason\s*=\s*('.*')\s*", _FLAGS)
_HOLDS_KEY: Final = re.compile(r"'\W{0,8}key\s*=", _FLAGS)
_APPLIES: Final = re.compile(r"\s*pgguard applies='(apr_\w{1,64})'\s*", re.ASCII)


def take_remark(statement: Statement, comment: str) -> tuple[Statement, str]:
    """The statement with what the comment says, and what is left of the comment for a key."""
    if applies := _APPLIES.fullmatch(comment):
        return replace(statement, applies=applies[1]), ""
    if found := _REASON_THEN_KEY.fullmatch(comment):
        quoted, key = found.groups()
    elif (found := _REASON_LAST.fullmatch(comment)) and not _HOLDS_KEY.search(found[2]):
        key, quoted = found.groups()
    else:
        return statement, comment
    reason = " ".join(quoted[1:-1].replace("''", "'").split())
    if len(reason) > MAX_REASON_LENGTH:
        reason = reason[: MAX_REASON_LENGTH - 3] + "..."
    return replace(statement, reason=statement.reason or reason), f"pgguard{key}" if key else ""


def tends_request(statement: Statement) -> bool:
    return statement.routine is not None and statement.routine in TEND_REQUESTS
