"""What the sessions of one proxy share."""

from pgguard.policy.file.model import Policy
from pgguard.session.profiles import CompiledProfile
from pgguard.session.record.agents import Agents
from pgguard.session.record.events import Login, Observer
from pgguard.sql.reader import Reader


class Services:
    def __init__(self, policy: Policy, observer: Observer) -> None:
        self.observer = observer
        self.reader = Reader()
        self.agents = Agents()
        self.generation = 0
        self._policy = policy
        self._compiled: dict[str, CompiledProfile] = {}
        self.adopt(policy)

    def adopt(self, policy: Policy) -> None:
        self._compiled = {each.name: CompiledProfile(each, policy.hash) for each in policy.profiles}
        self._policy = policy
        self.generation += 1

    def rules_for(self, login: Login) -> CompiledProfile | None:
        profile = self._policy.match(login.user, login.database)
        return None if profile is None else self._compiled[profile.name]
