"""The objects that hold a session's state. The rest of the package is functions over them."""

from pgguard.session.client.dialect import ClientDialect
from pgguard.session.client.inbox import ClientInput
from pgguard.session.client.names import Names
from pgguard.session.client.outbox import Outbox
from pgguard.session.client.request import Request
from pgguard.session.client.settings import CustomSettings
from pgguard.session.client.sources import Sources
from pgguard.session.clock import Clock
from pgguard.session.deadlines import Deadlines
from pgguard.session.profiles import CompiledProfile
from pgguard.session.record.events import Login
from pgguard.session.record.recorder import Recorder
from pgguard.session.server.connection import Server
from pgguard.session.services import Services
from pgguard.session.transaction.fence import Fence
from pgguard.session.transaction.state import Transaction
from pgguard.wire import backend


class Context:
    def __init__(
        self, services: Services, login: Login, rules: CompiledProfile, session_key: str, now: float
    ) -> None:
        self.services = services
        self.rules = rules
        self.generation = services.generation  # of the policy that `rules` come from
        self.clock = Clock(now)
        self.deadlines = Deadlines()
        self.record = Recorder(services.observer, services.agents.get(login), login, rules, now)

        self.client = ClientInput(now)
        self.inbox = self.client.inbox
        self.outbox = Outbox()
        self.dialect = ClientDialect()
        self.settings = CustomSettings(login.settings)
        self.request = Request()
        self.statements = Names()
        self.portals = Names()
        self.sources = Sources()

        self.server = Server(self.clock, login.backend_pid)
        self.transaction = Transaction(login.session_id, session_key)
        self.block = self.transaction.block
        self.fence = Fence()

    def adopt(self, rules: CompiledProfile) -> None:
        if rules.mode != self.rules.mode:
            self.outbox.send(mode_status(rules.mode))
        self.rules = rules
        self.generation = self.services.generation
        self.record.take_profile(rules)
        self.transaction.forget_guards_memory()


def mode_status(mode: str) -> bytes:
    return backend.parameter_status(b"pgguard.mode", mode.encode())
