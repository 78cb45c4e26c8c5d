"""Statements with their expected kind and facts, for tests of the classifier and the policy.

The table is statements.txt. Under each `[kind]`, a line is `SQL => facts`, and a fact is `name`
(true, or not empty) or `name=value`. A fact that a line leaves out is expected to be unset.
"""

from dataclasses import dataclass
from pathlib import Path

from pgguard.sql.facts import Control, Kind, Naming, Setting

ENUMS = {"control": Control, "naming": Naming, "setting": Setting}
NAME_LISTS = ("tables", "targets")


@dataclass(frozen=True)
class Case:
    sql: str
    kind: Kind
    # Flags are True, as are hides_sql, escapes_read_only and key_problem when they are not empty.
    # `tables` and `targets` are sets of names as text.
    facts: dict


def _fact(word):
    name, _, value = word.partition("=")
    if name in ENUMS:
        return name, ENUMS[name](value)
    if name in NAME_LISTS:
        return name, set(value.split(","))
    return name, value or True


def _load():
    kind = None
    for line in Path(__file__).with_suffix(".txt").read_text("utf-8").splitlines():
        if line.startswith("["):
            kind = Kind(line.strip("[]"))
        elif line and not line.startswith("#"):
            sql, _, words = line.rpartition(" =>")
            facts = dict(map(_fact, words.split()))
            if "targets" in facts:  # every target is a table too
                facts["tables"] = facts.get("tables", set()) | facts["targets"]
            yield Case(sql, kind, facts)


STATEMENTS = list(_load())
