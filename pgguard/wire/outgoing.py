"""Messages on their way to one peer."""


class Outgoing:
    """One or two pieces are the usual case, and are spared a list's allocations."""

    def __init__(self) -> None:
        self._first = b""
        self._withheld = 0  # bytes at the end of the first, which are not to be sent
        self._second = b""
        self._rest: list[bytes] = []

    def put_start(self, data: bytes, size: int) -> None:
        """`put(data[:size])`, with no copy if the next piece equals the remainder."""
        if len(self._first) or not size:
            self.put(data[:size])
        else:
            self._first = data
            self._withheld = len(data) - size

    def put(self, piece: bytes) -> None:
        if self._withheld:
            if len(piece) == self._withheld and self._first.endswith(piece):
                self._withheld = 0
                return
            self._cut()
        if not len(self._first):
            self._first = piece
        elif not len(self._second):
            self._second = piece
        else:
            self._rest.append(piece)

    def _cut(self) -> None:
        self._first = self._first[: len(self._first) - self._withheld]
        self._withheld = 0

    def take(self) -> bytes:
        if self._withheld:
            self._cut()
        data = self._first
        if len(self._second):
            if len(self._rest):
                data = b"".join([data, self._second, *self._rest])
                self._rest.clear()
            else:
                data += self._second
            self._second = b""
        self._first = b""
        return data
