"""The client's bytes, cut into messages."""

from typing import Final

from pgguard.wire import tags
from pgguard.wire.frames import HEADER_BYTES, ProtocolError, frame_size, skip_frames

MAX_SMALL_MESSAGE_BYTES: Final = 10_005  # as in Postgres, for messages that hold only names
STREAMED_HEAD_BYTES: Final = 32_768
# Of a message that is read whole, this much may arrive before it needs to be admitted.
LARGE_MESSAGE_BYTES: Final = 256 * 1024
NO_MESSAGE: Final = 0


class Inbox:
    """`take` gives a whole message, or the head of a large one; `take_rest` streams the rest."""

    def __init__(self, max_whole_bytes: int) -> None:
        self._max_whole_bytes = max_whole_bytes
        self._data = b""
        self._position = 0
        self._later = bytearray()  # joined to _data only once a message is complete
        self._head_size = 0
        self._size = 0
        self._turned_away = False
        self.admitted = False  # the next message, which is large
        self.remaining = 0  # bytes of the last message taken that are still to come

    def feed(self, chunk: bytes) -> None:
        if len(self._data):
            self._later += chunk
        else:
            self._data = chunk

    def is_empty(self) -> bool:
        return not len(self._data) and not self.remaining

    def buffered(self) -> int:
        return len(self._data) - self._position + len(self._later)

    def peek(self) -> int:
        """The tag of the next message, or NO_MESSAGE while too little of it has arrived."""
        if not len(self._data) or not self._has(HEADER_BYTES):
            return NO_MESSAGE
        data = self._data
        position = self._position
        tag = data[position]
        size: int = frame_size(data, position)
        self._size = size
        head_size = self._head_size = self._head_size_for(tag, size)
        return tag if position + head_size <= len(data) or self._has(head_size) else NO_MESSAGE

    def awaits_admission(self) -> int:
        """The size of the next message, if `peek` is waiting for more of it than may arrive."""
        if self._head_size <= LARGE_MESSAGE_BYTES or self.admitted:
            return 0
        return self._head_size if LARGE_MESSAGE_BYTES <= self.buffered() < self._head_size else 0

    def missing(self) -> int:
        """How much of an admitted message is still to come."""
        return max(self._head_size - self.buffered(), 0) if self.admitted else 0

    def admit(self, admitted: bool) -> None:
        """A message that is not admitted is given as a head and a remainder."""
        if self.awaits_admission():
            self.admitted = admitted
            self._turned_away = not admitted
            self.peek()

    def take(self) -> bytes:
        self.remaining = self._size - self._head_size
        message = self._cut(self._head_size)
        if self._size > LARGE_MESSAGE_BYTES:
            self.admitted = self._turned_away = False
            self._head_size = 0
            self._data = self._data[self._position :]  # or what follows would keep it all alive
            self._position = 0
        return message

    def joined(self) -> bytes:
        """From `position()` on, the message that `peek` found, and some that follow it."""
        return self._data

    def position(self) -> int:
        return self._position

    def take_whole(self, size: int) -> bytes:
        """Whole messages of `joined()`, none of them large."""
        return self._cut(size)

    def take_rest(self) -> bytes:
        self._has(1)
        piece = self._cut(min(self.remaining, len(self._data) - self._position))
        self.remaining -= len(piece)
        return piece

    def take_copy_data(self) -> bytes:
        """A run of CopyData messages, headers included. The last may be left with a remainder."""
        available = len(self._data)
        end: int = skip_frames(self._data, self._position, tags.COPY_DATA)
        self.remaining = max(end - available, 0)
        return self._cut(min(end, available) - self._position)

    def _head_size_for(self, tag: int, size: int) -> int:
        if tag == tags.QUERY or tag == tags.PARSE:
            is_whole = size <= self._max_whole_bytes and not self._turned_away
            return size if is_whole else STREAMED_HEAD_BYTES
        if tag == tags.BIND or tag == tags.FUNCTION_CALL:
            return min(size, STREAMED_HEAD_BYTES)
        if (
            tag == tags.EXECUTE
            or tag == tags.DESCRIBE
            or tag == tags.CLOSE
            or tag == tags.COPY_FAIL
        ):
            if size > MAX_SMALL_MESSAGE_BYTES:
                raise ProtocolError(f"a message of type {chr(tag)} is too long")
            return size
        if tag == tags.SYNC or tag == tags.FLUSH or tag == tags.COPY_DONE or tag == tags.TERMINATE:
            if size != HEADER_BYTES:
                raise ProtocolError(f"a message of type {chr(tag)} must be empty")
            return size
        if tag == tags.COPY_DATA:
            return HEADER_BYTES
        raise ProtocolError(f"message type {tag} is unknown")

    def _has(self, count: int) -> bool:
        if len(self._data) - self._position >= count:
            return True
        if self.buffered() < count:
            return False
        self._data = self._data[self._position :] + self._later
        self._position = 0
        self._later = bytearray()
        return True

    def _cut(self, count: int) -> bytes:
        data = self._data
        start = self._position
        self._position = start + count
        if self._position == len(data):
            self._data = b""
            self._position = 0
            if len(self._later):
                self._data = bytes(self._later)
                self._later = bytearray()
            if start == 0:
                return data
        return data[start : start + count]
