"""The tables that triggers and rules write to, as far as the text of their code shows."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Final, NamedTuple

from pgguard.doctor.findings import FUNCTIONS, USER_SCHEMA, Connection
from pgguard.schema.watching import Table

_PART: Final = r'(?:"(?:[^"]|"")+"|[\w$]+)'
_NAME: Final = rf"(?:({_PART})\s*\.\s*)?({_PART})"
_WRITE: Final = re.compile(
    rf"\b(insert\s+into|(?<!do )update|delete\s+from|merge\s+into)\s+(?:only\s+)?{_NAME}", re.I
)
_CALL: Final = re.compile(rf"({_PART})\s*\(")
_COMMENT: Final = re.compile(r"--.*")

HOOKS: Final = f"""
    SELECT tgrelid, format('the trigger %I on %s', tgname, tgrelid::regclass), prosrc
    FROM {FUNCTIONS} JOIN pg_trigger ON tgfoid = p.oid
    WHERE {USER_SCHEMA} AND tgenabled IN ('O', 'A') AND tgparentid = 0
    UNION ALL
    SELECT ev_class, format('the rule %I on %s', rulename, ev_class::regclass),
        substring(pg_get_ruledef(oid) FROM ' DO .*')
    FROM pg_rewrite WHERE ev_type <> '1' AND ev_enabled IN ('O', 'A') AND oid >= 16384
"""
CODE: Final = f"""
    SELECT proname, coalesce(pg_get_function_sqlbody(p.oid), prosrc) FROM {FUNCTIONS}
    WHERE {USER_SCHEMA} AND provolatile = 'v'
"""


class SideWrite(NamedTuple):
    table: Table
    writer: str
    is_insert: bool

    def __str__(self) -> str:
        return f"{self.table.name} (by {self.writer})"


def side_writes(
    connection: Connection, tables: list[Table], changeable: set[int]
) -> Iterator[SideWrite]:
    """From the `changeable` tables on. A name with no schema stands for every table that has it."""
    hooks, code, named = defaultdict(list), defaultdict(list), defaultdict(list)
    for relation, writer, text in connection.execute(HOOKS):
        hooks[relation].append((writer, text or ""))
    for name, text in connection.execute(CODE):
        code[name].append(text)
    for table in tables:
        for schema, name in table.lineage:
            named[name].append((schema, table))
    waiting, reached = sorted(changeable), set(changeable)
    while waiting:
        source = waiting.pop()
        for writer, text in hooks[source]:
            for verb, schema, name in _WRITE.findall(_with_callees(text, code)):
                for its_schema, table in named[_folded(name)]:
                    if _folded(schema) in ("", its_schema) and table.oid != source:
                        yield SideWrite(table, writer, verb.lower().startswith("insert"))
                        if table.oid not in reached:
                            reached.add(table.oid)
                            waiting.append(table.oid)


def _with_callees(text: str, code: dict[str, list[str]]) -> str:
    texts, seen = [text], set[str]()
    for each in texts:
        for name in sorted(set(map(_folded, _CALL.findall(each))) - seen):
            seen.add(name)
            texts += code.get(name, [])
    return _COMMENT.sub("", "\n".join(texts))


def _folded(part: str) -> str:
    return part[1:-1].replace('""', '"') if part.startswith('"') else part.lower()
