"""The plan for a statement. Enforcement runs it, observe mode counts it, and explain prints it."""

from dataclasses import replace
from enum import Enum
from typing import Final

from pgguard.policy.decide import wording
from pgguard.policy.decide.block import Block, Phase, Wrapper, Writing, commits, ends_transaction
from pgguard.policy.decide.breaches import Breach, further_breaches, table_of
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Rules
from pgguard.policy.decide.verdicts import is_lone_write, judge, judge_text, note_attempt
from pgguard.policy.decide.wrapping import wrapper_for
from pgguard.sql.facts import Control, Kind, Naming, Statement
from pgguard.sql.prepared import resolve


class Route(Enum):
    FORWARD = "forward"  # it goes to the server as it came, and nothing goes with it
    GUARD = "guard"  # the guards see it, and statements of pgguard's own may go with it
    ANSWER = "answer"  # pgguard answers it itself


class Plan:
    def __init__(
        self,
        route: Route,
        wrapper: Wrapper,
        refusal: Refusal | None,
        further: tuple[Refusal, ...] = (),
    ) -> None:
        self.route = route
        self.wrapper = wrapper
        self.refusal = refusal
        self.further = further  # the other rules that it breaks

    def refusals(self) -> list[Refusal]:
        return [] if self.refusal is None else [self.refusal, *self.further]


FORWARD: Final = Plan(Route.FORWARD, Wrapper.NONE, None)


def plan_statement(rules: Rules, block: Block, statement: Statement, split: bool) -> Plan:
    """`split` says that it is one of several in a Query that pgguard sends in pieces."""
    refusal = judge(rules, block, statement)
    further: tuple[Refusal, ...] = ()
    if refusal is not None:
        further = tuple(further_breaches(rules, block, statement, refusal.rule))
    if statement.shows or (block.phase is Phase.FENCED and ends_transaction(statement)):
        return Plan(Route.ANSWER, block.wrapper, refusal, further)
    is_guarded = split or _is_guarded(rules, block, statement)
    # The common cases, which only the guards would wrap.
    is_bare = block.phase is not Phase.IDLE or (statement.plain and statement.kind is Kind.READ)
    if is_guarded or not is_bare:
        wrapper = wrapper_for(rules, block, statement, split)
        if is_guarded or wrapper is not Wrapper.NONE:
            return Plan(Route.GUARD, wrapper, refusal, further)
    return FORWARD if refusal is None else Plan(Route.FORWARD, Wrapper.NONE, refusal, further)


def _is_guarded(rules: Rules, block: Block, statement: Statement) -> bool:
    if rules.intervenes or statement.key or block.active_key():
        return True
    if block.phase is Phase.FENCED or block.wrapper is not Wrapper.NONE:
        return True
    if len(statement.setvals) and block.phase is Phase.OPEN:
        return True  # a preview may yet roll it back
    return block.writing is Writing.POSSIBLE and commits(statement)


class QueryPlan:
    """The plans for all the statements of a Query, made before any of them runs.

    Call `advance` until it is false; a session lets others run in between. A Query that
    turns out to need more than forwarding is planned again, as the pieces that it will be sent in.
    """

    def __init__(
        self, rules: Rules, block: Block, statements: tuple[Statement, ...], split: bool
    ) -> None:
        self._rules = rules
        self._start = block
        self._statements = statements
        self.split = split or (rules.intervenes and len(statements) > 1)
        self.plans: list[Plan] = []
        self.first_refused = -1
        self._block = replace(block)
        self._lone_writes = 0
        self._is_cut_short = False  # the server will reject a statement, and skip the rest

    def advance(self) -> bool:
        """Plan one more statement, as if all before it had succeeded. False when none is left."""
        if len(self.plans) == len(self._statements):
            return False
        plan = self._plan(self._statements[len(self.plans)])
        needs_pieces = plan.route is not Route.FORWARD or self._is_cut_short
        if needs_pieces and not self.split and len(self._statements) > 1:
            self._restart_in_pieces()
            return True
        if plan.refusal is not None and self.first_refused < 0:
            self.first_refused = len(self.plans)
        self.plans.append(plan)
        return True

    def breaches(self) -> list[Breach]:
        """In order, each rule once for each table."""
        found: dict[tuple[Rule, str], Breach] = {}
        for statement, plan in zip(self._statements, self.plans, strict=True):
            for refusal in plan.refusals():
                found.setdefault((refusal.rule, table_of(refusal, statement)), (refusal, statement))
        return list(found.values())

    def _restart_in_pieces(self) -> None:
        self.split = True
        self.plans = []
        self.first_refused = -1
        self._block = replace(self._start)
        self._lone_writes = 0
        self._is_cut_short = False

    def _plan(self, statement: Statement) -> Plan:
        rules = self._rules
        block = self._block
        if self._is_cut_short:
            return Plan(Route.GUARD, block.wrapper, judge_text(rules, block, statement))
        self._is_cut_short = block.phase is Phase.FAILED and not _runs_after_failure(statement)
        outside = block.phase is Phase.IDLE
        if outside and is_lone_write(rules, statement):
            self._count_lone_write()
        plan = plan_statement(rules, block, statement, self.split)
        if outside and block.wrapper is Wrapper.READ_ONLY and plan.wrapper is not Wrapper.READ_ONLY:
            block.end(False)
        block.wrap(plan.wrapper)
        note_attempt(rules, block, statement)
        block.complete(statement)
        return plan

    def _count_lone_write(self) -> None:
        self._lone_writes += 1
        if self._lone_writes == 1:
            return
        # Within one Query, a COMMIT between two writes does not make them two requests.
        self._block.count_lone_write()
        index = self.first_refused
        if index < 0 or not is_lone_write(self._rules, self._statements[index]):
            return
        first = self.plans[index]
        if first.refusal is not None and first.refusal.rule is Rule.WRITE_OUTSIDE_TRANSACTION:
            refusal = wording.multi_statement_write(self._rules.require_key)
            self.plans[index] = Plan(first.route, first.wrapper, refusal, first.further)


def _runs_after_failure(statement: Statement) -> bool:
    rolls_back_to = statement.control is Control.ROLLBACK_TO
    return rolls_back_to or ends_transaction(statement) or bool(statement.shows)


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
