"""SHOW pgguard.preview: says what a commit would do. It joins a transaction only for that.

Another guard finds out that it is in a preview, and adds to the answer, like this:

    if (preview := self.work.find(Preview)) is not None:
        preview.add("it would need approval", "approval", {"needed": True})
"""

import json
from typing import ClassVar, Final

from pgguard.ledger import survey
from pgguard.ledger.changes import find_changes
from pgguard.ledger.effects import Effect, find_effects
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Coverage
from pgguard.policy.file.model import Profile
from pgguard.session.guards import deferred
from pgguard.session.guards.base import WAIT, Guard, Rounds, Work
from pgguard.session.guards.journal import Journal
from pgguard.session.guards.survey import Survey
from pgguard.session.record.attempt import Write
from pgguard.session.server.own import Own
from pgguard.sql.facts import Kind

MAX_NAMED: Final = 6  # in a sentence: tables for each action, their columns, and commands
MAX_DETAILED: Final = 1000
_GO_AHEAD: Final = "To go ahead, send it again without the preview."
_WHERE_IT_GOES: Final = (
    "To preview a change, send BEGIN, its statements and SHOW pgguard.preview, with no COMMIT; "
    "if your tool commits each call, send the statements and the preview in one call."
)


class Preview(Guard):
    order: ClassVar[int] = 13

    @staticmethod
    def coverage(profile: Profile) -> Coverage:
        return Coverage.NONE

    def __init__(self, work: Work) -> None:
        super().__init__(work)
        self._journal = work.find(Journal)
        if self._journal is not None:
            self._journal.want_summary()
        self._effects: list[Effect] | None = None
        self._may_be_stale = False  # the counts may hold those of earlier transactions
        self._clauses: list[str] = []
        self._fields: dict[str, object] = {}

    def add(self, clause: str, field: str, value: object) -> None:
        """A clause for the message, in lower case, and the same for the JSON in DETAIL."""
        self._clauses.append(clause)
        self._fields[field] = value

    def before_commit(self) -> Rounds:
        work = self.work
        if (surveyed := work.find(Survey)) is not None:
            yield WAIT
            changes = surveyed.changes
        else:
            # Nothing noted the counters as the transaction began, so they are only a ceiling.
            locked = Own(survey.WITHOUT_FAMILIES.locked)
            flush = [Own(sql) for sql in survey.flush_when_idle(work.dialect.current.version)]
            yield [deferred.fire(work), locked, *flush]
            if locked.value() != b"on":
                return
            changes = find_changes(locked.table(survey.LOCKED_COLUMNS), [], {}, work.dialect.codec)
        summary = None if self._journal is None else self._journal.summary
        effects = find_effects(summary, changes)
        self._effects = [each for each in effects if each.changes_anything()]
        if surveyed is None and not all(each.exact for each in effects):
            self._may_be_stale = sum([each.rows for each in effects]) != work.attempt.tagged_rows

    def answer(self, refusal: Refusal | None) -> Refusal:
        """`refusal` is what a commit would have met."""
        attempt = self.work.attempt
        if refusal is None and not self._effects and not attempt.write_count:
            return nothing_to_show(False)
        sentences = self._describe_changes()
        if refusal is not None:
            sentences.append(
                f"A commit would be refused [{refusal.rule.value}]. {refusal.happened}"
            )
        elif clauses := self._verdicts():
            joined = ", and ".join(clauses)
            sentences.append(f"{joined[0].upper()}{joined[1:]}.")
        advice = _GO_AHEAD if refusal is None else refusal.advice
        detail = json.dumps(self._detail(refusal))
        return Refusal(Rule.PREVIEW, " ".join(sentences), advice, detail=detail)

    def _verdicts(self) -> list[str]:
        attempt = self.work.attempt
        clauses = ["its checks pass"] if attempt.checks else []
        clauses += self._clauses
        if self._journal is not None and attempt.why_not is not None and self._effects:
            clauses.append(f"it could not be undone, because {attempt.why_not}")
        return clauses

    def _describe_changes(self) -> list[str]:
        attempt = self.work.attempt
        reported = f"its statements reported {_rows(attempt.tagged_rows)}"
        if self._effects is None:
            return [f"pgguard could not count cascades and triggers; {reported}."]
        deeds = _describe_rows(self._effects, self._may_be_stale)
        for verb, names in (
            ("truncate or rewrite", [each.name for each in self._effects if each.emptied]),
            ("drop", [each.name for each in self._effects if each.dropped]),
            ("run", _commands(attempt.writes)),
        ):
            if names:
                deeds.append(f"{verb} {_series(names)}")
        if not deeds:
            though = f", though {reported}" if attempt.tagged_rows else ""
            return [f"This would change no row in this database's lasting tables{though}."]
        sentences = [f"This would {'; '.join(deeds)}."]
        if self._may_be_stale:
            sentences.append(
                "Without the journal pgguard cannot count cascades exactly: the server's counts "
                f"may include this connection's work of the last seconds, and {reported}."
            )
        return sentences

    def _detail(self, refusal: Refusal | None) -> dict[str, object]:
        attempt = self.work.attempt
        effects = self._effects or []
        is_undoable = self._journal is not None and attempt.why_not is None
        return {
            "tables": [_as_json(each) for each in effects[:MAX_DETAILED]],
            "rows_changed": None if self._effects is None else sum([e.rows for e in effects]),
            "exact": self._effects is not None and all(each.exact for each in effects),
            "writes": [write.as_json() for write in attempt.writes],
            "checks": [{"name": name, "passed": ok} for name, ok in (attempt.checks or {}).items()],
            "refused": None if refusal is None else refusal.rule.value,
            "undoable": is_undoable,
            "why_not": attempt.why_not,
            **self._fields,
        }


def nothing_to_show(has_failed: bool) -> Refusal:
    cause = ", since this transaction has already failed" if has_failed else ""
    return Refusal(Rule.PREVIEW, f"There is no uncommitted write to show{cause}.", _WHERE_IT_GOES)


def _as_json(effect: Effect) -> dict[str, object]:
    return {
        "table": effect.name,
        "insert": effect.inserted,
        "update": effect.updated,
        "delete": effect.deleted,
        "columns": effect.columns,
        "exact": effect.exact,
        "emptied": effect.emptied,
        "dropped": effect.dropped,
    }


def _describe_rows(effects: list[Effect], may_be_stale: bool) -> list[str]:
    deeds = []
    for action in ("delete", "update", "insert"):
        places: list[str] = []
        counted = [(each.by_action().get(action, 0), each) for each in effects]
        if len(counted) > MAX_NAMED:
            counted.sort(key=lambda pair: -pair[0])
        for rows, effect in counted:
            if rows:
                bound = "at most " if may_be_stale and not effect.exact else ""
                place = f"{bound}{f'{rows:,}' if places else _rows(rows)} in {effect.name}"
                if action == "update" and effect.columns:
                    place += f" ({_series(effect.columns)})"
                places.append(place)
        if places:
            deeds.append(f"{action} {_series(places)}")
    return deeds


def _commands(writes: list[Write]) -> list[str]:
    """Those whose work is not a number of rows."""
    statements = [write.statement for write in writes]
    named = [
        " ".join([each.command, *[str(name) for name in each.targets[:1]]])
        for each in statements
        if each.truncates or (each.kind in (Kind.DDL, Kind.ADMIN) and not each.may_commit)
    ]
    return list(dict.fromkeys(named))


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _series(items: list[str]) -> str:
    if len(items) > MAX_NAMED:
        items = [*items[:MAX_NAMED], f"{len(items) - MAX_NAMED} more not listed"]
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else items[0]
