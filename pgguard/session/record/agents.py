"""What is remembered about an agent across its connections: its history and its retry budget."""

import math
from collections import OrderedDict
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


class Budget:
    """The agent's run of consecutive failed attempts."""

    def __init__(self) -> None:
        self.failures = 0
        self._latest: list[Attempt] = []
        self._first_at = 0.0
        self._only_reads = True
        self._lifts_at = 0.0

    def fail(self, rules: Rules, attempt: Attempt, was_write: bool) -> None:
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


def _describe(attempt: Attempt) -> str:
    cause = attempt.sqlstate if attempt.rule is None else attempt.rule.value
    return f"{attempt.failed_command or 'a request'} failed with {cause}"


class Ring:
    """The latest attempts, in no order."""

    def __init__(self, size: int) -> None:
        self.attempts: list[Attempt] = []
        self._size = size
        self._oldest = 0

    def add(self, attempt: Attempt) -> None:
        if len(self.attempts) < self._size:
            self.attempts.append(attempt)
        else:
            self.attempts[self._oldest] = attempt
            self._oldest = (self._oldest + 1) % self._size


class Agent:
    def __init__(self) -> None:
        # Kept apart, so that a run of good reads does not push out a write or a failure.
        self._reads = Ring(MAX_READS_REMEMBERED)
        self._notable = Ring(MAX_HISTORY)
        self._remembered = 0
        self.commits: list[Attempt] = []
        self.last_writing: Attempt | None = None
        self.budget = Budget()

    def remember(self, attempt: Attempt) -> None:
        self._remembered += 1
        attempt.place = self._remembered
        is_notable = attempt.writing or attempt.result is not Result.SUCCEEDED
        (self._notable if is_notable else self._reads).add(attempt)
        if attempt.writing:
            self.last_writing = attempt
            if attempt.outcome is Outcome.COMMITTED and attempt.write_count:
                self.commits.append(attempt)
                if len(self.commits) > MAX_COMMITS:
                    self.commits.pop(0)
        if self.budget.failures and attempt.result is Result.SUCCEEDED:
            self.budget.succeed(attempt)

    def history(self) -> list[Attempt]:
        return sorted(self._notable.attempts + self._reads.attempts, key=lambda each: each.place)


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
