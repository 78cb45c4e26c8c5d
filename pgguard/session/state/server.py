"""The state of the connection to the server, and the only way to send on it."""

from enum import Enum
from typing import Final

from pgguard.session.state.clock import Clock
from pgguard.session.state.internal import InternalQuery
from pgguard.session.state.queue import Expected, Queue, Ready, Run
from pgguard.wire import frontend, tags
from pgguard.wire.outgoing import Outgoing

_FLUSH: Final = frontend.Flush.build()
_SYNC: Final = frontend.Sync.build()
_TERMINATE: Final = frontend.Terminate.build()
_READY: Final = Ready()


class Batch(Enum):
    """Where the server stands in the extended protocol."""

    SYNCED = "synced"
    UNFLUSHED = "unflushed"  # it may be holding replies back
    FLUSHED = "flushed"
    SKIPPING = "skipping"  # after an error, it discards everything until a Sync


class Cancel(Enum):
    NONE = "none"
    WANTED = "wanted"
    UNDER_WAY = "under way"  # nothing more may be sent, since it could hit that
    WANTED_AGAIN = "wanted again"  # once the one under way has arrived


class Server:
    def __init__(self, clock: Clock, pid: int) -> None:
        self._clock = clock
        self._output = Outgoing()
        self.pid = pid
        self.queue = Queue()
        self.status = tags.IDLE
        self.idles = 0  # how often it has been ready outside a transaction
        self.batch = Batch.SYNCED
        self.copying = False
        self.mid_message = False  # it has been sent only part of a message
        self.busy_since = 0.0
        self._cancel = Cancel.NONE
        self._insistent = False

    def take_output(self) -> bytes:
        return self._output.take()

    def is_synced(self) -> bool:
        return self.batch is Batch.SYNCED

    def is_at_rest(self) -> bool:
        return self.queue.head is None and not self.mid_message and self._cancel is Cancel.NONE

    def send_extended(self, message: bytes, expected: Expected) -> None:
        self.batch = Batch.UNFLUSHED
        self._send(message, expected)

    def expect(self, expected: Expected) -> None:
        """For a message that `send_part` or `send_sync` is about to send, among others."""
        self.batch = Batch.UNFLUSHED
        self._enqueue(expected)

    def send_internal(self, own: InternalQuery) -> InternalQuery:
        self.send_extended(own.messages(), own)
        return own

    def send_query(self, message: bytes, run: Run) -> None:
        self.batch = Batch.SYNCED
        self._send(message, run)

    def send_sync(self, ending_in_sync: bytes = _SYNC) -> None:
        self.batch = Batch.SYNCED
        self._send(ending_in_sync, _READY)

    def send_part(self, data: bytes, is_unfinished: bool) -> None:
        """COPY data, more of a large message, or messages that are expected already."""
        self._output.put(data)
        self.mid_message = is_unfinished

    def flush(self) -> None:
        if self.batch is Batch.UNFLUSHED and not self.mid_message:
            self.batch = Batch.FLUSHED
            self._output.put(_FLUSH)

    def start_copy(self) -> None:
        self.copying = True

    def end_copy(self, message: bytes) -> None:
        self._output.put(message)
        self.copying = False
        if self.batch is not Batch.SYNCED:
            self._output.put(_FLUSH)

    def terminate(self) -> None:
        if not self.mid_message and not self.copying:
            self._output.put(_TERMINATE)

    def _send(self, message: bytes, expected: Expected) -> None:
        self._output.put(message)
        self._enqueue(expected)

    def _enqueue(self, expected: Expected) -> None:
        if self.queue.head is None:
            self.busy_since = self._clock.now
        self.queue.push(expected)

    def statement_ended(self) -> None:
        self.busy_since = self._clock.now

    def answered(self) -> None:
        """The replies to the queue's first entry are complete."""
        self.queue.advance()
        if self._insistent:
            self.cancel(True)

    def ready(self, status: int) -> None:
        self.status = status
        if status == tags.IDLE:
            self.idles += 1
        self.answered()

    def errored(self, skips: bool) -> list[Expected]:
        """What the server will not answer, if the error makes it skip to the next Sync."""
        self.copying = self._insistent = False
        if not skips:
            return []
        dropped = self.queue.drop_until_sync()
        if self.queue.head is None:
            self.batch = Batch.SKIPPING
        return dropped

    def cancel(self, insistent: bool) -> None:
        """The server ignores a cancel between two messages. An insistent one is then repeated."""
        self._insistent = insistent and self.queue.head is not None
        if self.queue.head is not None:
            under_way = self._cancel is Cancel.UNDER_WAY or self._cancel is Cancel.WANTED_AGAIN
            self._cancel = Cancel.WANTED_AGAIN if under_way else Cancel.WANTED

    def withdraw_cancel(self) -> None:
        self._cancel = Cancel.NONE

    def take_cancel(self) -> bool:
        if self._cancel is not Cancel.WANTED:
            return False
        self._cancel = Cancel.UNDER_WAY
        return True

    def cancel_arrived(self) -> None:
        again = self._cancel is Cancel.WANTED_AGAIN and self._insistent
        self._cancel = Cancel.WANTED if again else Cancel.NONE
