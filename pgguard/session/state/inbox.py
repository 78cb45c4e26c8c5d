"""What the client has sent, and whether the session is waiting for more."""

from pgguard.session.state.flow import Closing
from pgguard.sql.facts import Script
from pgguard.sql.reader import MAX_SQL_BYTES
from pgguard.wire.inbox import MAX_SMALL_MESSAGE_BYTES, Inbox


class ClientInput:
    def __init__(self, now: float) -> None:
        self.inbox = Inbox(MAX_SQL_BYTES + MAX_SMALL_MESSAGE_BYTES)
        self.heard_at = now  # from either peer: silence counts from the last exchange
        self.awaited = False  # the session is waiting for the client's next message
        self.paused = False  # the client is not being read, so it is not the slow one
        self.finished = False  # it will send no more
        self.handling_large = False  # it is still deciding or sending a large message
        self._cancelled_unread = False
        # SQL too large to analyse without stalling other sessions, and then its facts.
        self._long_text: bytes | None = None
        self._script: Script | None = None

    def hear(self, now: float) -> None:
        self.heard_at = now

    def set_awaited(self, awaited: bool) -> None:
        self.awaited = awaited

    def set_paused(self, paused: bool) -> None:
        self.paused = paused

    def awaits_room(self) -> int:
        """The size of a large message that is left unread until the proxy has room for it."""
        return self.inbox.awaits_admission() if self.awaited else 0

    def cancel_unread(self) -> None:
        self._cancelled_unread = True

    def start_large(self) -> bool:
        """Whether the client cancelled it while it waited for room."""
        cancelled = self._cancelled_unread
        self._cancelled_unread = False
        self.handling_large = True
        return cancelled

    def end_large(self) -> None:
        self.handling_large = False

    def finish(self) -> None:
        self.finished = True

    def require_more(self) -> None:
        if self.finished:
            raise Closing("client disconnected")

    def hand_out(self, text: bytes) -> None:
        self._long_text = text

    def take_long_text(self) -> bytes | None:
        text = self._long_text
        self._long_text = None
        return text

    def hand_back(self, script: Script) -> None:
        self._script = script

    def take_script(self) -> Script | None:
        script = self._script
        self._script = None
        return script
