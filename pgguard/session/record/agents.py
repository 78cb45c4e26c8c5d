"""What is remembered about an agent across its connections: its history and its retry budget."""

import math
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Final

from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Rules
from pgguard.session.record.attempt import Attempt, Outcome, Result
from pgguard.session.record.events import Login

MAX_AGENTS: Final = 2048
MAX_HISTORY: Final = 32
MAX_READS_REMEMBERED: Final = 8
MAX_COMMITS: Final = 3
MAX_FAILURES_LISTED: Final = 5
# Contention, lost connections and I/O faults, after which it is right to send the work again.
_BLAMELESS: Final = ("40001", "40P01", "55P03", "08", "57P", "58030")


class Budget:
    """The agent's run of consecutive failed attempts."""

    def __init__(self) -> None:
        self.failures = 0
        self._latest: list[Attempt] = []
        self._first_at = 0.0
        self._only_reads = True
        self._lifts_at = 0.0

    def fail(self, rules: Rules, attempt: Attempt, was_write: bool) -> None:
        if not _costs_a_retry(attempt):
            return
        now = attempt.ended
        if self.failures and rules.retry_elapsed and not self._lifts_at:
            # Failures this far apart are not one run of retries.
            if now - self._latest[-1].ended > rules.retry_elapsed + rules.retry_cooldown:
                self._reset()
        if not self.failures:
            self._first_at = now
        self.failures += 1
        self._latest = [*self._latest[1 - MAX_FAILURES_LISTED :], attempt]
        self._only_reads = self._only_reads and not was_write
        too_many = 0 < rules.retry_attempts <= self.failures
        too_long = 0 < rules.retry_elapsed <= now - self._first_at
        if (too_many or too_long) and not self._lifts_at:
            self._lifts_at = now + rules.retry_cooldown

    def succeed(self, attempt: Attempt) -> None:
        wrote = attempt.outcome is Outcome.COMMITTED and attempt.write_count > 0
        if not self._lifts_at and (wrote or (attempt.has_read and self._only_reads)):
            self._reset()

    def refusal(self, now: float) -> Refusal | None:
        if not self._lifts_at:
            return None
        if now >= self._lifts_at:
            self._reset()
            return None
        tried = "; ".join([_describe(attempt) for attempt in self._latest])
        return Refusal(
            Rule.BUDGET_EXHAUSTED,
            f"This agent has failed {self.failures} attempts in a row and is paused "
            f"(latest: {tried}).",
            f"Stop retrying and report these errors. The pause lifts in "
            f"{math.ceil(self._lifts_at - now)}s; SHOW pgguard.history lists the attempts.",
        )

    def _reset(self) -> None:
        self.failures = 0
        self._latest = []
        self._only_reads = True
        self._lifts_at = 0.0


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
        self.last_writing: Attempt | None = None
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
            self.last_writing = attempt
            if attempt.outcome is Outcome.COMMITTED and attempt.write_count:
                self.commits.append(attempt)
                if len(self.commits) > MAX_COMMITS:
                    self.commits.pop(0)

    def history(self) -> list[Attempt]:
        return sorted(self._notable + self._reads, key=lambda each: each.place)


class Agents:
    """Forgets the agent that has gone longest without connecting."""

    def __init__(self) -> None:
        self._agents: OrderedDict[tuple[str, str, str, str], Agent] = OrderedDict()

    def get(self, login: Login) -> Agent:
        key = (login.user, login.database, login.application_name, login.address)
        agent = self._agents.pop(key, None) or Agent()
        self._agents[key] = agent
        if len(self._agents) > MAX_AGENTS:
            self._agents.popitem(last=False)
        return agent
