"""SHOW pgguard.preview: runs a commit's phases up to its seal, and says what they found."""

import json
from typing import Final

from pgguard.evidence.model import Precision, TableEffect
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.wording import rows as _rows
from pgguard.schema import approval_calls
from pgguard.session.commit.phases import Commit
from pgguard.session.guards.approval import Standing
from pgguard.session.guards.requesting import Case
from pgguard.session.guards.work import Work
from pgguard.session.record.attempt import Write
from pgguard.session.state.internal import Exchange
from pgguard.sql.facts import Kind

MAX_NAMED: Final = 6  # in a sentence: tables for each action, their columns, and commands
MAX_DETAILED: Final = 1000
_GO_AHEAD: Final = "To go ahead, send it again without the preview."
_WHERE_IT_GOES: Final = (
    "To preview a change, send BEGIN, its statements and SHOW pgguard.preview, with no COMMIT; "
    "if your tool commits each call, send the statements and the preview in one call."
)


class Preview:
    def __init__(self, work: Work, commit: Commit) -> None:
        self.work = work
        self._commit = commit
        self._effects: list[TableEffect] | None = None
        self._may_be_stale = False  # the counts may hold those of earlier transactions
        self._approval: tuple[str, dict[str, object]] | None = (
            None  # a clause, and the same as JSON
        )

    def run(self) -> Exchange:
        yield from self._commit.gather(True)
        evidence = self._commit.gathered.evidence
        if evidence.is_counted or all(each.is_exact() for each in evidence.tables):
            self._effects = evidence.changed()
        if not self.work.rules.gathers:  # nothing noted the counters as the transaction began
            self._may_be_stale = evidence.rows() != self.work.attempt.tagged_rows
        yield from self._commit.judge(False)
        claimed = yield from self._commit.claim()
        if claimed is not None and (self._effects or self.work.wrote()):
            self._approval = _describe_standing(claimed[0], claimed[1])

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
        clauses += [] if self._approval is None else [self._approval[0]]
        if self.work.rules.journals and attempt.why_not is not None and self._effects:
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
            (
                "change uncounted rows of",
                [each.name for each in self._effects if _is_unknown(each)],
            ),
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
        is_undoable = self.work.rules.journals and attempt.why_not is None
        return {
            "tables": [_as_json(each) for each in effects[:MAX_DETAILED]],
            "rows_changed": None if self._effects is None else sum([e.rows for e in effects]),
            "exact": self._effects is not None and all(each.is_exact() for each in effects),
            "writes": [write.as_json() for write in attempt.writes],
            "checks": [{"name": name, "passed": ok} for name, ok in (attempt.checks or {}).items()],
            "refused": None if refusal is None else refusal.rule.value,
            "undoable": is_undoable,
            "why_not": attempt.why_not,
            **({} if self._approval is None else {"approval": self._approval[1]}),
        }


def nothing_to_show(has_failed: bool) -> Refusal:
    cause = ", since this transaction has already failed" if has_failed else ""
    return Refusal(Rule.PREVIEW, f"There is no uncommitted write to show{cause}.", _WHERE_IT_GOES)


def _describe_standing(case: Case, standing: Standing) -> tuple[str, dict[str, object]]:
    answer, request = standing.answer, standing.request
    has_request = answer in (approval_calls.APPROVED, approval_calls.PENDING)
    if answer == approval_calls.APPROVED:
        clause = f"it is approved, as the request {request}"
    elif has_request:
        clause = f"it would need approval, for which the request {request} is waiting"
    elif standing.is_free():
        clause = "it would need no approval"
    else:
        labels = [breach.label for breach in case.verdict.reasons]
        clause = f"it would need approval ({', '.join(labels)})"
    return clause, {
        "needed": not standing.is_free(),
        "reasons": case.reasons(),
        "status": answer.decode() if has_request else None,
        "id": request if has_request else None,
    }


def _is_unknown(effect: TableEffect) -> bool:
    return effect.precision is Precision.UNKNOWN


def _as_json(effect: TableEffect) -> dict[str, object]:
    return {
        "table": effect.name,
        "insert": effect.inserted,
        "update": effect.updated,
        "delete": effect.deleted,
        "columns": effect.columns,
        "exact": effect.is_exact(),
        "emptied": effect.emptied,
        "dropped": effect.dropped,
    }


def _describe_rows(effects: list[TableEffect], may_be_stale: bool) -> list[str]:
    deeds = []
    for action in ("delete", "update", "insert"):
        places: list[str] = []
        counted = [(each.by_action().get(action, 0), each) for each in effects]
        if len(counted) > MAX_NAMED:
            counted.sort(key=lambda pair: -pair[0])
        for rows, effect in counted:
            if rows:
                bound = "at most " if may_be_stale and not effect.is_exact() else ""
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


def _series(items: list[str]) -> str:
    if len(items) > MAX_NAMED:
        items = [*items[:MAX_NAMED], f"{len(items) - MAX_NAMED} more not listed"]
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else items[0]
