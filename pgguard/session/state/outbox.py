"""What the client is about to be sent, and what is held back until its request ends."""

from pgguard.wire import backend
from pgguard.wire.outgoing import Outgoing


class Outbox:
    def __init__(self) -> None:
        self._messages = Outgoing()
        self._held_tag = b""
        self.parameters: dict[bytes, bytes] = {}  # as last reported to the client
        self._new_parameters: dict[bytes, bytes] = {}

    def send(self, message: bytes) -> None:
        self._messages.put(message)

    def send_start(self, data: bytes, size: int) -> None:
        """Of what the server sent. The rest is often the very ReadyForQuery that will follow."""
        self._messages.put_start(data, size)

    def take(self) -> bytes:
        return self._messages.take()

    def hold_tag(self, message: bytes) -> None:
        """The tag would imply a commit that is still to come."""
        self._held_tag = message

    def drop_tag(self) -> None:
        self._held_tag = b""

    def note_reported(self, name: bytes, value: bytes) -> None:
        self.parameters[name] = value

    def hold_parameter(self, name: bytes, value: bytes) -> None:
        self._new_parameters[name] = value

    def release_tag(self) -> None:
        if len(self._held_tag):
            self._messages.put(self._held_tag)
            self._held_tag = b""

    def end_request(self, ready: bytes) -> None:
        self.release_tag()
        if self._new_parameters:
            self._report_parameters()
        self._messages.put(ready)

    def _report_parameters(self) -> None:
        """Like Postgres, report only what the whole request has changed, and only at its end."""
        for name, value in self._new_parameters.items():
            if self.parameters.get(name) != value:
                self.parameters[name] = value
                self._messages.put(backend.parameter_status(name, value))
        self._new_parameters.clear()
