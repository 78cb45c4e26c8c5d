"""Enters what a session does in its counters, its agent's history and the observer's events."""

from pgguard.evidence.from_text import sharing_rows
from pgguard.policy.commit.verdict import foresee
from pgguard.policy.decide.breaches import table_of
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Rules
from pgguard.session.record.agents import Agent, Budget
from pgguard.session.record.attempt import Attempt, Outcome, Result
from pgguard.session.record.client_scope import ClientScope
from pgguard.session.record.events import Login, Next, Observer, Recovery, Totals, Vitals
from pgguard.session.record.usage import MAX_BREACHES
from pgguard.sql.facts import Statement


class Recorder:
    def __init__(
        self, observer: Observer, agent: Agent, login: Login, rules: Rules, now: float
    ) -> None:
        self._observer = observer
        self._rules = rules
        self.agent = agent
        self.scope = ClientScope(login.settings, login.session_id, rules)
        self.measures = observer.wants_attempts or not rules.enforcing
        self._own_budget = Budget()
        self.vitals = Vitals(login, now)
        self.vitals.take_profile(rules.name, rules.mode, rules.policy_hash)
        self.totals: Totals = observer.totals_for(self.vitals)
        self.last_writing: Attempt | None = None
        self.last_statement: Statement | None = None
        self.wants_texts = observer.wants_texts
        self.requires_audit = observer.requires_audit

    def take_profile(self, rules: Rules) -> None:
        self._rules = rules
        self.measures = self._observer.wants_attempts or not rules.enforcing
        self.vitals.take_profile(rules.name, rules.mode, rules.policy_hash)
        self.totals = self._observer.totals_for(self.vitals)

    def budget(self) -> Budget:
        is_shared = self._rules.profile.retry_scope == "agent"
        return self.agent.budget if is_shared else self._own_budget

    def text(self, text: bytes) -> None:
        self._observer.text_received(self.vitals, text)

    def statement(self, statement: Statement) -> None:
        self.last_statement = statement
        self.vitals.count_statement()
        self.totals.count_statement(statement.kind)

    def error(self, step: Next) -> None:
        self.vitals.count_error()
        self.totals.errors[step].add()

    def refusal(self, attempt: Attempt, refusal: Refusal, statement: Statement | None) -> None:
        rule = refusal.rule
        if self.measures:
            attempt.use().note_breach(rule, table_of(refusal, statement))
        enforcing = self._rules.enforcing
        (self.totals.refusals if enforcing else self.totals.observed_refusals)[rule].add()
        self.vitals.count_refusal(rule)
        if enforcing or attempt.rule is None:
            attempt.blame_rule(rule)
        self._observer.refused(self.vitals, refusal, statement, attempt)
        if attempt.new_request and rule is Rule.APPROVAL_REQUIRED:
            self._observer.approval_requested(self.vitals, attempt.approval, attempt.new_request)

    def recovery(self, result: Recovery) -> None:
        self.vitals.count_recovery()
        self.totals.recoveries[result].add()
        self._observer.recovered(self.vitals, result)

    def transaction(self, attempt: Attempt, was_write: bool) -> None:
        if attempt.writing:
            if attempt.outcome is Outcome.COMMITTED and not self._rules.enforcing:
                self._observe_commit(attempt)
            self.last_writing = attempt
            if attempt.unwatched:
                self.totals.count_unwatched_write()
                self._observer.wrote_unwatched(self.vitals, attempt.unwatched)
            if attempt.outcome is Outcome.COMMITTED:
                self.vitals.count_rows(attempt.rows_changed())
                if attempt.approval:
                    self._observer.approval_used(self.vitals, attempt.approval)
        if self._rules.asks and attempt.statements and attempt.statements[0].applies:
            self._observer.replay_ended(self.vitals, attempt.statements[0].applies, attempt)
        self.attempt(attempt, was_write)
        if not attempt.fenced:
            self.totals.count_transaction(attempt.outcome, attempt.ended - attempt.started)

    def _observe_commit(self, attempt: Attempt) -> None:
        is_whole = attempt.write_count == len(attempt.writes)
        unlisted = [] if is_whole else attempt.all_statements()
        runs = sharing_rows(unlisted, attempt.runs(), attempt.tagged_rows)
        for breach in foresee(self._rules, runs)[:MAX_BREACHES]:
            self.refusal(attempt, breach.refusal, breach.statement)

    def attempt(self, attempt: Attempt, was_write: bool) -> None:
        attempt.take_scope(self.scope.end_attempt())
        self.agent.remember(attempt)
        if attempt.result is not Result.SUCCEEDED:
            if self._rules.budgeted and not attempt.is_exempt():
                self.budget().fail(self._rules, attempt, was_write)
        elif (self.agent.budget.failures or self._own_budget.failures) and not attempt.is_exempt():
            self.budget().succeed(attempt)
        if self._observer.wants_attempts:
            self._observer.attempt_ended(self.vitals, attempt)
        attempt.drop_usage()
