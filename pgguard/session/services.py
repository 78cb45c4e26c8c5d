"""What the sessions of one proxy share."""

from typing import Final

from pgguard.policy.file.model import Policy
from pgguard.session.profiles import CompiledProfile
from pgguard.session.record.agents import Agents
from pgguard.session.record.events import Login, Observer
from pgguard.sql.reader import Reader

MAX_MATCHES_KEPT: Final = 1024


class Services:
    def __init__(self, policy: Policy, observer: Observer) -> None:
        self.observer = observer
        self.reader = Reader()
        self.agents = Agents()
        self.generation = 0
        self._policy = policy
        self._compiled: dict[str, CompiledProfile] = {}
        self._matched: dict[tuple[str, str], CompiledProfile | None] = {}
        self.adopt(policy)

    def adopt(self, policy: Policy) -> None:
        self._compiled = {each.name: CompiledProfile(each, policy.hash) for each in policy.profiles}
        self._policy = policy
        self._matched.clear()
        self.generation += 1

    def rules_for(self, login: Login) -> CompiledProfile | None:
        who = login.user, login.database
        if who not in self._matched:
            if len(self._matched) >= MAX_MATCHES_KEPT:
                self._matched.clear()
            profile = self._policy.match(login.user, login.database)
            self._matched[who] = None if profile is None else self._compiled[profile.name]
        return self._matched[who]
