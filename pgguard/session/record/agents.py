"""What is remembered about an agent across its connections: its history and its retry budget."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Final

from pgguard.policy.decide.block import could_write
from pgguard.policy.decide.principal import Principal
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Rules
from pgguard.session.record.attempt import Attempt, Outcome, Result
from pgguard.session.record.client_scope import ClientScope
from pgguard.session.record.events import Login
from pgguard.sql.facts import Kind, Statement

MAX_AGENTS: Final = 2048
MAX_HISTORY: Final = 32
MAX_READS_REMEMBERED: Final = 8
MAX_COMMITS: Final = 3
MAX_FAILURES_LISTED: Final = 5
MAX_HIDDEN_WRITES: Final = 64
# Contention, lost connections and I/O faults, after which it is right to send the work again.
_BLAMELESS: Final = ("40001", "40P01", "55P03", "08", "57P", "58030")


class _Streak:
    """A run of consecutive failed attempts, and the pause that it has earned."""

    def __init__(self) -> None:
        self.failures = 0
        self.has_write = False
        self.paused_at = 0.0
        self._latest: list[Attempt] = []
        self._first_at = 0.0
        self._lifts_at = 0.0
        # The redacted texts of queries that failed as writes, as `SELECT debit(1, 100)` can.
        self.hidden_writes: deque[str] = deque(maxlen=MAX_HIDDEN_WRITES)

    def add(self, rules: Rules, attempt: Attempt, was_write: bool) -> None:
        now = attempt.ended
        if not self.pauses(now) and self.failures and rules.retry_elapsed:
            # Failures this far apart are not one run of retries.
            if now - self._latest[-1].ended > rules.retry_elapsed + rules.retry_cooldown:
                self._reset()
        if not self.failures:
            self._first_at = now
        self.failures += 1
        self._latest = [*self._latest[1 - MAX_FAILURES_LISTED :], attempt]
        self.has_write = self.has_write or was_write
        if _tried_to_write(attempt) and not any(map(_is_plainly_write, attempt.statements)):
            calls = [each.redacted for each in attempt.statements if each.may_write]
            self.hidden_writes.extend(calls[-1:])
        too_many = 0 < rules.retry_attempts <= self.failures
        too_long = 0 < rules.retry_elapsed <= now - self._first_at
        if (too_many or too_long) and not self._lifts_at:
            self.paused_at = now
            self._lifts_at = now + rules.retry_cooldown

    def end(self, now: float) -> None:
        if not self.pauses(now):
            self._reset()

    def pauses(self, now: float) -> bool:
        if self._lifts_at and now >= self._lifts_at:
            self._reset()
        return self._lifts_at > 0

    def refusal(self, now: float, consequence: str) -> Refusal:
        tried = "; ".join([_describe(attempt) for attempt in self._latest])
        return Refusal(
            Rule.BUDGET_EXHAUSTED,
            f"This agent has failed {self.failures} attempts in a row and {consequence} "
            f"(latest: {tried}).",
            f"Stop retrying and report these errors. The pause lifts in "
            f"{math.ceil(self._lifts_at - now)}s; SHOW pgguard.history lists the attempts.",
        )

    def _reset(self) -> None:
        self.failures = 0
        self.has_write = False
        self._latest = []
        self._lifts_at = 0.0
        self.hidden_writes.clear()


class Budget:
    """Failures of any kind pause an agent's writes. Only failed reads pause its reads too."""

    def __init__(self) -> None:
        self.failures = 0  # never 0 while a success could end a streak
        self._all = _Streak()
        self._reads = _Streak()

    def fail(self, rules: Rules, attempt: Attempt, was_write: bool) -> None:
        if not _costs_a_retry(attempt):
            return
        self._all.add(rules, attempt, was_write)
        if not _tried_to_write(attempt):
            self._reads.add(rules, attempt, False)
        self.failures = max(self._all.failures, self._reads.failures)

    def succeed(self, attempt: Attempt) -> None:
        wrote = attempt.outcome is Outcome.COMMITTED and attempt.write_count > 0
        if wrote or attempt.has_read:
            self._reads.end(attempt.ended)
        if wrote or (attempt.has_read and not self._all.has_write):
            self._all.end(attempt.ended)
        self.failures = max(self._all.failures, self._reads.failures)

    def refusal(self, now: float) -> Refusal | None:
        """For a new attempt of any kind."""
        return self._reads.refusal(now, "is paused") if self._reads.pauses(now) else None

    def write_refusal(self, statement: Statement, attempt: Attempt, now: float) -> Refusal | None:
        """For a write, unless its transaction began before the pause did."""
        streak = self._all
        if not streak.pauses(now):
            return None
        if attempt.statement_count > 0 and attempt.started < streak.paused_at:
            return None
        if _is_plainly_write(statement) or statement.redacted in streak.hidden_writes:
            return streak.refusal(now, "may only read for now")
        return None


def _tried_to_write(attempt: Attempt) -> bool:
    """A read-only profile refuses the likes of nextval() before they count as writing."""
    return attempt.writing or any(
        each.may_write and each.escapes_read_only != "" for each in attempt.statements
    )


def _is_plainly_write(statement: Statement) -> bool:
    return could_write(statement) and (statement.kind is not Kind.READ or bool(statement.key))


def _costs_a_retry(attempt: Attempt) -> bool:
    rule = attempt.rule
    if attempt.fenced and rule in (Rule.TRANSACTION_FAILED, Rule.NOTHING_COMMITTED):
        return False  # the failure that these follow from has been judged
    if rule in (Rule.BUDGET_EXHAUSTED, Rule.ALREADY_APPLIED, Rule.APPROVAL_REQUIRED, Rule.PREVIEW):
        return False
    # With no SQLSTATE, it was the client's own connection that broke.
    return bool(attempt.sqlstate) and not attempt.sqlstate.startswith(_BLAMELESS)


def _describe(attempt: Attempt) -> str:
    cause = attempt.sqlstate if attempt.rule is None else attempt.rule.value
    return f"{attempt.failed_command or 'a request'} failed with {cause}"


class Agent:
    def __init__(self) -> None:
        # Kept apart, so that a run of good reads does not push out a write or a failure.
        self._reads: deque[Attempt] = deque(maxlen=MAX_READS_REMEMBERED)
        self._notable: deque[Attempt] = deque(maxlen=MAX_HISTORY)
        self._add_read: Callable[[Attempt], object] = self._reads.append  # looked up once
        self._remembered = 0
        self.commits: list[Attempt] = []
        self._last_writing: Attempt | None = None
        self.budget = Budget()

    def remember(self, attempt: Attempt) -> None:
        self._remembered += 1
        attempt.take_place(self._remembered)
        # A framework saves its state after every step.
        if attempt.result is Result.SUCCEEDED and (not attempt.writing or attempt.is_exempt()):
            add_read = self._add_read
            add_read(attempt)
            return
        self._notable.append(attempt)
        if attempt.writing:
            self._last_writing = attempt
            if attempt.outcome is Outcome.COMMITTED and attempt.write_count:
                self.commits.append(attempt)
                if len(self.commits) > MAX_COMMITS:
                    self.commits.pop(0)

    def history(self, scope: ClientScope) -> list[Attempt]:
        seen = [each for each in self._notable + self._reads if scope.covers(each.scope)]
        return sorted(seen, key=lambda each: each.place)

    def last_write(self, scope: ClientScope) -> Attempt | None:
        for attempt in [self._last_writing, *reversed(self._notable)]:
            if attempt is not None and attempt.writing and scope.covers(attempt.scope):
                return attempt
        return None


class Agents:
    """Forgets the agent that has gone longest without connecting."""

    def __init__(self) -> None:
        self._agents: OrderedDict[tuple[Principal, str, str, str], Agent] = OrderedDict()

    def get(self, login: Login) -> Agent:
        key = (login.principal, login.database, login.application_name, login.address)
        agent = self._agents.pop(key, None) or Agent()
        self._agents[key] = agent
        if len(self._agents) > MAX_AGENTS:
            self._agents.popitem(last=False)
        return agent
