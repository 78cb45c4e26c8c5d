"""One transaction as its guards see it, and how they talk to the server.

A guard's step is a generator. It yields lists of statements, and is resumed when those that are
`awaited` have been answered. It refuses by raising `Refused`, and never sends or waits by itself.
"""

from typing import Final

from pgguard.evidence import probes
from pgguard.evidence.model import Evidence
from pgguard.policy.decide.block import Block, runs_a_query
from pgguard.policy.decide.refusal import Refusal
from pgguard.policy.decide.rules import Rules
from pgguard.session.guards.memory import Memory
from pgguard.session.record.attempt import Attempt
from pgguard.session.record.events import Login
from pgguard.session.state.approval_setup import ApprovalSetup
from pgguard.session.state.clock import Clock
from pgguard.session.state.dialect import ClientDialect
from pgguard.session.state.internal import Exchange, InternalQuery
from pgguard.session.state.server import Server
from pgguard.session.state.settings import CustomSettings
from pgguard.sql.facts import Control

# Yield this to go on once all that has been sent is answered, the client's statements included.
WAIT: Final[list[InternalQuery]] = []


class Refused(Exception):
    """`afterwards` runs once the transaction is rolled back, and may raise a better refusal."""

    def __init__(self, refusal: Refusal, afterwards: Exchange | None = None) -> None:
        super().__init__(refusal.rule.value)
        self.refusal = refusal
        self.afterwards = afterwards


class Work:
    """What ROLLBACK TO leaves as it is. The rest is in the `GuardSet`."""

    def __init__(
        self,
        rules: Rules,
        block: Block,
        attempt: Attempt,
        dialect: ClientDialect,
        settings: CustomSettings,
        server: Server,
        clock: Clock,
        memory: Memory,
        login: Login,
        setup: ApprovalSetup,
    ) -> None:
        self.rules = rules
        self.profile = rules.profile
        self.block = block
        self.attempt = attempt
        self.dialect = dialect
        self.settings = settings
        self.server = server  # to read, not to send on
        self.clock = clock
        self.memory = memory
        self.login = login
        self.setup = setup
        self.key_identity = b""  # what the ledger knows the work by, under its key
        self.has_run_a_query = False
        self.first_write = b""  # its identity, where one was wanted
        self.may_hold_cursor = False  # whose query would run during COMMIT
        self._has_exempt_write = False
        self._has_other_write = False

    def note_query(self) -> None:
        self.has_run_a_query = True

    def note_write(self, identity: bytes, is_exempt: bool) -> None:
        self.first_write = self.first_write or identity
        if is_exempt:
            self._has_exempt_write = True
        else:
            self._has_other_write = True

    def note_key_identity(self, identity: bytes) -> None:
        self.key_identity = identity

    def note_possible_cursor(self) -> None:
        self.may_hold_cursor = True

    def is_exempt(self) -> bool:
        """Whether all its visible writes were to autocommit_tables."""
        return self._has_exempt_write and not self._has_other_write

    def wrote(self) -> bool:
        """Known once the commit has gathered its evidence."""
        return self.attempt.write_count > 0 or bool(self.attempt.changed_rows)

    def follows_a_query(self) -> bool:
        """Whether one was sent ahead of the statement at hand."""
        attempt = self.attempt
        unlisted = attempt.statement_count > len(attempt.statements)
        return unlisted or any(runs_a_query(each) for each in attempt.statements)

    def may_have_savepoint(self) -> bool:
        attempt = self.attempt
        unlisted = attempt.statement_count > len(attempt.statements)
        return unlisted or any(each.control is Control.SAVEPOINT for each in attempt.statements)

    def probe(
        self, sql: bytes, argument: str = "", relation: str = "", awaited: bool = True
    ) -> InternalQuery:
        encode = self.dialect.encode
        return InternalQuery(probes.RUN, (sql, encode(argument), encode(relation) or None), awaited)

    def is_framework_state(self, evidence: Evidence) -> bool:
        """Whether it changed only autocommit_tables, by whatever route."""
        tables = evidence.changed()
        return self.is_exempt() or all(self.rules.exempts_table(each.name) for each in tables)

    def text_of(self, answered: InternalQuery) -> str:
        return self.dialect.decode(answered.value())
