"""The verdict on each statement of the shared table.

What is expected follows from the table's own labels by the documented rules, restated here. None
of it comes from the parser or from the code that judges.
"""

import pytest

from pgguard.policy.decide.rules import Rules
from pgguard.policy.file.model import Profile
from pgguard.policy.review.explain import explain_text
from support.statements import STATEMENTS

WRITES = ("write", "ddl", "admin")


def by_default(case, in_transaction):
    kind, facts = case.kind.value, case.facts
    forgotten_key = "key" in facts and kind == "session" and not in_transaction
    if "key_problem" in facts or forgotten_key:
        return "key_required"
    whole_unit = "key" in facts or "standalone" in facts
    if kind in WRITES and not whole_unit and not in_transaction:
        return "write_outside_transaction"
    return None


def when_read_only(case, in_transaction):
    prepares_a_write = case.sql.startswith("PREPARE p") and "DELETE" in case.sql
    changes = case.kind.value in (*WRITES, "maintenance") or prepares_a_write
    writes_at_commit = "holds_cursor" in case.facts and "may_write" in case.facts
    escapes = writes_at_commit or "escapes_read_only" in case.facts
    if "key_problem" not in case.facts and (changes or escapes):
        return "not_allowed"
    return by_default(case, in_transaction)


@pytest.mark.parametrize("in_transaction", [False, True], ids=["alone", "after BEGIN"])
@pytest.mark.parametrize(
    ("keys", "expect"),
    [({}, by_default), ({"allow": ["read"]}, when_read_only)],
    ids=["default", "read-only"],
)
def test_every_statement_gets_its_kind_and_verdict(keys, expect, in_transaction):
    profile = Rules(Profile(name="p", **keys))
    assert len(STATEMENTS) >= 200
    wrong = {}
    for case in STATEMENTS:
        (verdict,) = explain_text(profile, case.sql.encode(), in_transaction)
        expected = (case.kind.value, expect(case, in_transaction))
        if (verdict.kind, verdict.rule) != expected:
            wrong[case.sql] = (verdict.kind, verdict.rule, "expected", *expected)
    assert wrong == {}
