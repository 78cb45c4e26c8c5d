"""Sessions that ended with their server's connection. That is no fault of their agents."""

from dataclasses import dataclass, field
from typing import Final

from pgguard.session.record.events import Login
from pgguard.telemetry.names import shown

ENDED_BY_SERVER: Final = "ended_by_server"  # it said so first; the other causes are rules
MAX_AGENTS_NAMED: Final = 10


@dataclass
class Loss:
    server: str
    cause: str
    first: float
    last: float
    count: int = 0
    agents: list[str] = field(default_factory=list)  # the latest, newest first


class LostConnections:
    """Counted by server and cause, since one restart ends every session at once."""

    def __init__(self) -> None:
        self._losses: dict[tuple[str, str], Loss] = {}

    def add(self, server: str, cause: str, login: Login, now: float) -> None:
        loss = self._losses.setdefault((server, cause), Loss(server, cause, now, now))
        loss.count += 1
        loss.last = now
        name = shown(login.application_name or login.user)
        loss.agents = list(dict.fromkeys([name, *loss.agents]))[:MAX_AGENTS_NAMED]

    def largest_first(self) -> list[Loss]:
        return sorted(self._losses.values(), key=lambda loss: -loss.count)
