"""Statements, checks and assertions that the driver tests share."""

import re
from contextlib import contextmanager

import pytest

from pgguard.policy.decide.refusal import SQLSTATES, Rule
from support import ROOT

MIGRATION_POLICY = ROOT / "config" / "migrations.toml"
MODES = ["refuse", "single", "allow"]

INSERT = "INSERT INTO t VALUES ($1)"
DEBIT = "UPDATE accounts SET balance = balance - 100 WHERE id = 1"
RECORD_TAKEN = "INSERT INTO transfers VALUES (1001, 1, 2, 100)"
RECORD_FREE = "INSERT INTO transfers VALUES (1002, 1, 2, 100)"
CREDIT = "UPDATE accounts SET balance = balance + 100 WHERE id = 2"
WRONG_READ = "SELECT area FROM orders ORDER BY id"
RIGHT_READ = "SELECT region FROM orders ORDER BY id"
REGIONS = ["north", "north", "south"]
VALID_INDEX = "SELECT indisvalid FROM pg_index WHERE indexrelid = %s::regclass"

CONSERVED = {
    "name": "money is conserved",
    "tables": ["public.accounts"],
    "unchanged": "SELECT sum(balance) FROM public.accounts",
}


def keyed(sql, key="job-1"):
    return f"/* pgguard key='{key}' */ {sql}"


@contextmanager
def refused(rule):
    """Expects any driver's error whose text names the rule, with its SQLSTATE if it has one."""
    with pytest.raises(Exception, match=re.escape(f"pgguard[{rule}]")) as caught:
        yield caught
    expected = SQLSTATES[Rule(rule)]
    assert getattr(caught.value, "sqlstate", expected) == expected
