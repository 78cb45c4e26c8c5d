"""Everything that a session holds. The other modules are functions over it."""

from collections.abc import Generator
from dataclasses import replace

from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Rules
from pgguard.policy.decide.standing import Standing
from pgguard.policy.file.model import Policy
from pgguard.session.evidence import Evidence, Savepoint
from pgguard.session.expected import Queue
from pgguard.session.names import Names
from pgguard.session.record.agents import Agent, Agents
from pgguard.session.record.attempt import Attempt
from pgguard.session.record.events import Login, Observer, Totals, Vitals
from pgguard.sql.encodings import codec
from pgguard.sql.facts import Dialect, Naming, Script, Statement
from pgguard.sql.reader import MAX_SQL_BYTES, Reader
from pgguard.wire import tags
from pgguard.wire.errors import Error
from pgguard.wire.inbox import MAX_SMALL_MESSAGE_BYTES, Inbox

# A piece of the session's work. It yields whenever it must wait for bytes or for time.
Steps = Generator[None, None, None]


class Aborted(Exception):
    """The request has failed, as `State.failure` records; what was being done is abandoned."""


class Closing(Exception):
    """The session must end, for `reason`. The client is sent `farewell`, if there is one."""

    def __init__(
        self, reason: str, farewell: Refusal | Error | None = None, from_server: bool = False
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.farewell = farewell
        self.from_server = from_server


class Services:
    """What the sessions of one proxy share."""

    def __init__(self, policy: Policy, observer: Observer) -> None:
        self.observer = observer
        self.reader = Reader()
        self.agents = Agents()
        self.generation = 0
        self._policy = policy
        self._rules: dict[str, Rules] = {}
        self.adopt(policy)

    def adopt(self, policy: Policy) -> None:
        self._rules = {profile.name: Rules(profile, policy.hash) for profile in policy.profiles}
        self._policy = policy
        self.generation += 1

    def rules_for(self, login: Login) -> Rules | None:
        profile = self._policy.match(login.user, login.database)
        return None if profile is None else self._rules[profile.name]


class Failure:
    """Why the current request failed, and what the rest of it meant to do."""

    def __init__(self, leaves_open: bool) -> None:
        self.refusal: Refusal | None = None
        self.error: Error | None = None  # from a statement of pgguard's own
        self.statement: Statement | None = None
        self.sqlstate = ""
        # pgguard caused it, so the whole transaction is lost and no savepoint can revive it.
        self.dooms = False
        self.fatal = False
        self.reported = False
        self.at_commit = False
        self.leaves_open = leaves_open  # had it succeeded, the client's transaction would be open
        self.in_block = leaves_open
        self.holds_commit = False


class Request:
    """One Query, or the extended-protocol messages up to a Sync."""

    def __init__(self) -> None:
        self.number = 0
        self.started = 0.0  # 0 between requests
        self.must_wait = False  # the next verdict depends on a reply that is still due
        self.skips_query = False  # a Query came after an error, and so does not end it
        self.sandboxed = False  # a read-only wrapper has run in it
        self.has_committed = False
        self.dialect_in_doubt = False
        self.held_tag = b""
        self.guarded = False  # pgguard's own savepoint is open
        self.subject: Statement | None = None
        self.executed = False
        self.crowded = False  # it has more than one statement

    def start(self, now: float) -> None:
        self.number += 1
        self.started = now
        self.must_wait = self.sandboxed = self.has_committed = self.dialect_in_doubt = False
        self.guarded = self.executed = self.crowded = False
        self.held_tag = b""
        self.subject = None

    def mention(self, statement: Statement | None) -> None:
        if self.subject is None and not self.executed:
            self.subject = statement
        elif self.executed or self.subject is not statement:
            self.crowded = True


class State:
    def __init__(
        self, services: Services, login: Login, rules: Rules, session_key: str, now: float
    ) -> None:
        self.services = services
        self.now = now
        self.rules = rules
        self.generation = 0
        self.vitals = Vitals(login, now)
        self.totals: Totals
        self.agent: Agent = services.agents.get(login)
        self.dialect = Dialect()
        self.codec = codec(self.dialect.encoding)
        self.dialect_changed = False  # in this transaction, so its end may change it back

        # The client's side.
        self.inbox = Inbox(MAX_SQL_BYTES + MAX_SMALL_MESSAGE_BYTES)
        self.to_client: list[bytes] = []
        self.hungry = False  # waiting for the client's next message
        self.heard_at = now
        self.request = Request()
        self.failure: Failure | None = None
        self.statements = Names()
        self.portals = Names()
        self.parameters: dict[bytes, bytes] = {}  # as last reported to the client
        self.new_parameters: dict[bytes, bytes] = {}

        # The server's side.
        self.to_server: list[bytes] = []
        self.queue = Queue()
        self.server_status = tags.IDLE
        self.unsynced = False  # extended-protocol messages have been sent since the last Sync
        self.unflushed = False
        self.skipping = False  # the server is discarding messages until a Sync
        self.copying = False
        self.mid_message = False  # the server has been sent only part of a message
        self.client_is_paused = False  # the client is not being read, so it is not the slow one
        self.busy_since = 0.0

        # The transaction.
        self.standing = Standing(session_key)
        self.attempt = Attempt(login.session_id, 1)
        self.last_writing: Attempt | None = None
        self.savepoints: list[Savepoint] = []
        self.known_evidence: Evidence | None = None
        self.fenced_by: Rule | None = None
        self.fence_status = tags.IN_FAILED_TRANSACTION
        self.fence_held = False  # later reads need what its read-only transaction holds

        # Deadlines; 0 when not set.
        self.confirm_by = 0.0
        self.grace_until = 0.0
        self.leave_by = 0.0
        self.overdue: Refusal | None = None  # a timer fired and could not safely interrupt

        # What the session asks of whoever drives it.
        self.unread: bytes | None = None  # SQL too large to analyse without stalling others
        self.analysed: Script | None = None
        self.wants_cancel = False
        self.cancelling = False
        self.wants_turn = False
        self.turn_left = 0

    def evidence(self) -> Evidence:
        if self.known_evidence is None:
            self.known_evidence = Evidence()
        return self.known_evidence

    def encode(self, text: str) -> bytes:
        return text.encode(self.codec, "replace")

    def held_by_name(self, statement: Statement) -> Statement | None:
        """What the prepared statement or portal that an EXECUTE or FETCH names holds."""
        names = self.portals if statement.naming is Naming.FETCH else self.statements
        held = names.get(self.encode(statement.name))
        if held is None or held.statement is None:
            return None
        if not held.fingerprint:
            return held.statement
        return replace(held.statement, origin=held.statement.origin + held.fingerprint)


def upstream_lost(reason: str) -> Closing:
    """pgguard is unsure of the server's state, or has lost the server."""
    refusal = Refusal(
        Rule.UPSTREAM_LOST,
        f"The connection to the server has ended: {reason}.",
        "Reconnect, and send the whole unit again from its BEGIN.",
    )
    return Closing(reason, refusal)
