"""Keeps a rollback from leaving a sequence rewound below the rows that it brings back.

setval() outlasts a rollback, except on a sequence that the transaction has altered.
"""

import json
from collections.abc import Generator
from typing import Final

from pgguard.evidence import answers, probes
from pgguard.policy.decide.block import Wrapper
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.session.guards.work import WAIT, Refused, Work
from pgguard.session.state.internal import Exchange, InternalQuery
from pgguard.sql.facts import Setval, Statement
from pgguard.sql.functions import is_builtin
from pgguard.sql.sequences import setvals_in

MAX_SEQUENCES: Final = 1000
_Found = list[tuple[str, int, bool, bool | None]]


def before_call(work: Work, statement: Statement) -> Exchange:
    if work.block.wrapper is Wrapper.READ_ONLY or work.block.began_read_only():
        return
    calls = statement.setvals
    if work.rules.gathers and not statement.defines:
        calls += yield from _inside_routines(work, statement)
    if not calls:
        return
    yield WAIT
    asked = [
        work.probe(probes.SEQUENCES, json.dumps({"name": c.name, "value": c.value}), c.name)
        for c in calls
    ]
    yield asked
    increments: dict[str, int] = {}
    for answered in asked:
        found = answers.read(work.text_of(answered) or "[]", _Found)
        for name, increment, is_owned, rewinds in found:
            if rewinds is False:
                continue
            if is_owned:
                increments[name] = increment
            elif rewinds or _may_have_removed_rows(work, statement):
                raise Refused(_cannot_take_back(f"this role does not own {name}"))
    if len(increments) > MAX_SEQUENCES:
        raise Refused(_cannot_take_back(f"it may set more than {MAX_SEQUENCES} sequences"))
    alterations = [f"ALTER SEQUENCE {name} INCREMENT {by}" for name, by in increments.items()]
    if alterations:
        yield [InternalQuery(work.dialect.encode(each), awaited=False) for each in alterations]


def _inside_routines(
    work: Work, statement: Statement
) -> Generator[list[InternalQuery], None, tuple[Setval, ...]]:
    memory = work.memory
    names = [
        each.name
        for each in statement.functions
        if each.name not in memory.without_setval and (each.schema or not is_builtin(each.name))
    ]
    if not names:
        return ()
    bodies = work.probe(probes.SETTING_ROUTINES, json.dumps(names, ensure_ascii=False))
    yield [bodies]
    calls = setvals_in(work.text_of(bodies))
    if not calls:
        memory.learn_no_setval(names)
    return calls


def _may_have_removed_rows(work: Work, statement: Statement) -> bool:
    attempt = work.attempt
    earlier = [write.statement for write in attempt.writes]
    if attempt.write_count > len(earlier):
        return True
    return any(_may_remove_rows(each) for each in [*earlier, statement])


def _may_remove_rows(statement: Statement) -> bool:
    calls_code = any(not is_builtin(each.name) for each in statement.functions)
    return calls_code or statement.command not in ("INSERT", "UPDATE", "COPY", "SELECT")


def _cannot_take_back(reason: str) -> Refusal:
    return Refusal(
        Rule.NOT_ALLOWED,
        "This setval() may take a sequence back. If the transaction were then rolled back, the "
        "sequence would give out values that rows still have. pgguard cannot prevent that, since "
        f"{reason}.",
        "Send the unit without it. Once that has committed, set the sequence in a transaction of "
        "its own, to a query of the table's highest value. Or ask the sequence's owner.",
    )
