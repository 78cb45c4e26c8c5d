"""What an attempt used, to fit a policy to. Kept only while observing or auditing."""

from typing import Final

from pgguard.policy.decide.refusal import Rule
from pgguard.sql.facts import Statement

MAX_STATEMENTS: Final = 2000
MAX_BREACHES: Final = 100


class Usage:
    def __init__(self) -> None:
        self.in_transaction = False  # before its first statement, as after AND CHAIN
        self.later: dict[int, Statement] = {}  # those that the attempt itself does not list
        self.omits = False
        self.largest_result = 0
        self.longest_statement = 0.0
        self.longest_pause = 0.0
        self.breaches: dict[tuple[Rule, str], None] = {}  # each with its table, in order

    def note_start(self, in_transaction: bool) -> None:
        self.in_transaction = in_transaction

    def note_later(self, statement: Statement) -> None:
        if len(self.later) < MAX_STATEMENTS:
            self.later[id(statement)] = statement
        elif id(statement) not in self.later:
            self.omits = True

    def note_result(self, rows: int, seconds: float) -> None:
        self.largest_result = max(self.largest_result, rows)
        self.longest_statement = max(self.longest_statement, seconds)

    def note_pause(self, seconds: float) -> None:
        self.longest_pause = max(self.longest_pause, seconds)

    def note_breach(self, rule: Rule, table: str) -> None:
        if len(self.breaches) < MAX_BREACHES:
            self.breaches[rule, table] = None
