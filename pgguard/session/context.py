"""The objects that hold a session's state. The rest of the package is functions over them."""

from pgguard.policy.decide.rules import Rules
from pgguard.session.open_transaction import Transaction
from pgguard.session.record.events import Login
from pgguard.session.record.recorder import Recorder
from pgguard.session.services import Services
from pgguard.session.state.clock import Clock
from pgguard.session.state.deadlines import Deadlines
from pgguard.session.state.dialect import ClientDialect
from pgguard.session.state.fence import Fence
from pgguard.session.state.inbox import ClientInput
from pgguard.session.state.masks import masks_for
from pgguard.session.state.names import Names
from pgguard.session.state.outbox import Outbox
from pgguard.session.state.request import Request
from pgguard.session.state.server import Server
from pgguard.session.state.settings import CustomSettings
from pgguard.session.state.sources import Sources
from pgguard.wire import backend


class Context:
    def __init__(
        self, services: Services, login: Login, rules: Rules, session_key: str, now: float
    ) -> None:
        self.services = services
        self.rules = rules
        self.generation = services.generation  # of the policy that `rules` come from
        self.dismissal: tuple[str, str] | None = None  # a reason for the log, and a sentence
        self.clock = Clock(now)
        self.deadlines = Deadlines()
        self.record = Recorder(services.observer, services.agents.get(login), login, rules, now)

        self.client = ClientInput(now)
        self.inbox = self.client.inbox
        self.outbox = Outbox()
        self.dialect = ClientDialect()
        self.settings = CustomSettings((*login.settings, *dict(login.principal.settings)))
        self.request = Request()
        self.statements = Names()
        self.portals = Names()
        self.sources = Sources()
        self.masks = masks_for(rules)

        self.server = Server(self.clock, login.backend_pid)
        self.transaction = Transaction(login.session_id, session_key)
        self.block = self.transaction.block
        self.fence = Fence()

    def dismiss(self, reason: str, why: str) -> None:
        self.dismissal = (reason, why)
        self.generation = -1  # so that each new transaction passes `reloading.follow_policy`

    def adopt(self, rules: Rules) -> None:
        if rules.mode != self.rules.mode:
            self.outbox.send(mode_status(rules.mode))
        self.rules = rules
        self.masks = masks_for(rules)
        self.generation = self.services.generation
        self.record.take_profile(rules)
        self.transaction.forget_guards_memory()


def mode_status(mode: str) -> bytes:
    return backend.parameter_status(b"pgguard.mode", mode.encode())
