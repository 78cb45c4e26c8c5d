"""How a session's work waits, and how it is abandoned."""

from collections.abc import Generator
from typing import Final

from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.wire.errors import Error

RECONNECT: Final = "Reconnect, and send the whole unit again from its BEGIN."

# A piece of the session's work. It yields whenever it must wait for bytes or for time.
Steps = Generator[None, None, None]


class Aborted(Exception):
    """The request has failed, as `Request.failure` records; what was being done is abandoned."""


class Closing(Exception):
    """The session must end, for `reason`. The client is sent `farewell`, if there is one."""

    def __init__(
        self, reason: str, farewell: Refusal | Error | None = None, from_server: bool = False
    ) -> None:
        super().__init__(reason)
        self.reason = reason
        self.farewell = farewell
        self.from_server = from_server


def upstream_lost(reason: str) -> Closing:
    """pgguard is unsure of the server's state, or has lost the server."""
    happened = f"The connection to the server has ended: {reason}."
    return Closing(reason, Refusal(Rule.UPSTREAM_LOST, happened, RECONNECT))
