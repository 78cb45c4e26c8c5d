"""What the sessions of one proxy share."""

from collections.abc import Callable
from functools import lru_cache
from typing import Final

from pgguard.policy.decide.rules import Rules
from pgguard.policy.file.model import Policy, Profile
from pgguard.session.record.agents import Agents
from pgguard.session.record.events import Login, Observer
from pgguard.session.state.approval_setup import ApprovalSetup, Linker
from pgguard.sql.reader import Reader

MAX_MATCHES_KEPT: Final = 1024


class Services:
    def __init__(self, policy: Policy, observer: Observer, link: Linker | None = None) -> None:
        self.approvals = ApprovalSetup(link)
        self.observer = observer
        self.reader = Reader()
        self.agents = Agents()
        self.generation = 0
        self._match: Callable[[str, str], Profile | None] = policy.match
        self._compiled: dict[str, Rules] = {}
        self.adopt(policy)

    def adopt(self, policy: Policy) -> None:
        self._compiled = {each.name: Rules(each, policy.hash) for each in policy.profiles}
        self._match = lru_cache(maxsize=MAX_MATCHES_KEPT)(policy.match)
        self.generation += 1

    def rules_for(self, login: Login) -> Rules | None:
        profile = self._match(login.user, login.database)
        return None if profile is None else self._compiled[profile.name]
