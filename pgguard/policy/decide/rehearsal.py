"""Judges all the statements of a Query before any of them runs."""

from pgguard.policy.decide import wording
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Rules
from pgguard.policy.decide.standing import Phase, Standing, Wrapper, ends_transaction
from pgguard.policy.decide.verdicts import (
    is_lone_write,
    judge,
    judge_text,
    needs_steps,
    note_start,
    wrapper_for,
)
from pgguard.policy.file.model import Profile
from pgguard.sql.facts import Control, Naming, Script, Statement
from pgguard.sql.prepared import resolve


class QueryNames:
    """Follows PREPARE within one Query, so that its EXECUTEs are judged by what they will run."""

    def __init__(self) -> None:
        self._prepared: dict[str, Statement | None] = {}

    def resolve(self, statement: Statement, earlier: Statement | None = None) -> Statement:
        """`earlier` is what the statement's name held before this Query."""
        if statement.naming is Naming.EXECUTE:
            statement = resolve(statement, self._prepared.get(statement.name, earlier))
        elif statement.naming is Naming.FETCH:
            statement = resolve(statement, earlier)
        if statement.naming is Naming.PREPARE:
            self._prepared[statement.name] = statement.body
        return statement


class Step:
    """One statement of a Query, with its verdict."""

    def __init__(self, statement: Statement, refusal: Refusal | None, wrapper: Wrapper) -> None:
        self.statement = statement
        self.refusal = refusal
        self.wrapper = wrapper


class Rehearsal:
    """Plays a Query's statements through a copy of the standing, as if each succeeded."""

    def __init__(self, rules: Rules, standing: Standing, statement_count: int) -> None:
        self._rules = rules
        self._split = rules.surveys and statement_count > 1  # then it is always sent in pieces
        self._standing = standing.copy()
        self._lone_writes = 0
        self._is_cut_short = False  # the server will reject a statement, and skip the rest
        self.first_refused: Step | None = None
        self.needs_steps = False

    def play(self, statement: Statement) -> Step:
        rules = self._rules
        standing = self._standing
        if self._is_cut_short:
            return self._note(Step(statement, judge_text(rules, statement), standing.wrapper))
        if standing.phase is Phase.FAILED and not _runs_after_failure(statement):
            self._is_cut_short = True
            self.needs_steps = rules.enforcing  # so that no later statement runs unjudged
        outside = standing.phase is Phase.IDLE
        if outside and is_lone_write(rules, statement):
            self._count_lone_write()
        refusal = judge(rules, standing, statement)
        self.needs_steps = self.needs_steps or needs_steps(rules, standing, statement)
        wrapper = wrapper_for(rules, standing, statement, self._split)
        if outside and standing.wrapper is Wrapper.READ_ONLY and wrapper is not Wrapper.READ_ONLY:
            standing.end()
        standing.wrapper = wrapper
        note_start(rules, standing, statement)
        standing.complete(statement)
        return self._note(Step(statement, refusal, standing.wrapper))

    def _note(self, step: Step) -> Step:
        if step.refusal is not None and self.first_refused is None:
            self.first_refused = step
        return step

    def _count_lone_write(self) -> None:
        self._lone_writes += 1
        if self._lone_writes == 1:
            return
        # Within one Query, a COMMIT between two writes does not make them two requests.
        self._standing.has_lone_write = True
        first = self.first_refused
        if first and first.refusal and first.refusal.rule is Rule.WRITE_OUTSIDE_TRANSACTION:
            if is_lone_write(self._rules, first.statement):
                first.refusal = wording.multi_statement_write(self._rules.require_key)


def _runs_after_failure(statement: Statement) -> bool:
    rolls_back_to = statement.control is Control.ROLLBACK_TO
    return rolls_back_to or ends_transaction(statement) or bool(statement.shows)


def explain(profile: Profile, script: Script) -> list[Step]:
    """The verdicts on a text sent as one Query on a new session."""
    if script.problem is not None:
        refusal = wording.unreadable(script.problem)
        return [Step(statement, refusal, Wrapper.NONE) for statement in script.statements]
    rehearsal = Rehearsal(Rules(profile), Standing(), len(script.statements))
    names = QueryNames()
    return [rehearsal.play(names.resolve(statement)) for statement in script.statements]
