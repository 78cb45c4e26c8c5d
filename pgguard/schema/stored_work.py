"""A transaction's writes, in the form that the ledger hashes and an approver reads.

The form is a JSON list in ASCII. Its digest is the SHA-256 of those very characters, so the proxy
can ask about work by its digest alone, and the ledger derives the same one from what it shows.
Each item is a write, or the data of the COPY before it:

    {"sql": ["UPDATE t SET a = $1, at = ", {"ignored": "public.t.at"}],
     "scope": {"search_path": "public", "role": "agent", "app.tenant": "7"},
     "parameters": [{"type": 23, "hex": "00000005"}, {"type": 0, "text": "x"}, null]}
    {"copy": "1\\tone\\n", "bytes": 6, "sha256": "..."}

A write leaves out `sql` and `scope` where they are those of the write before. Ignored values are
kept apart, in the order of their marks. Requests are stored in this form: only add to it.
"""

import json
from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Final, NamedTuple

MAX_BYTES: Final = 16 * 1024 * 1024  # as in pgguard.request_approval()
COPY_BYTES_SHOWN: Final = 64 * 1024

_encode: Final = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode

Value = dict[str, object] | None


class Ignored(NamedTuple):
    """A stretch of SQL text, or a parameter, that may differ when the work is sent again."""

    column: str
    value: str | Value


def parameter(data: bytes | None, type_oid: int, binary: bool, codec: str) -> Value:
    if data is None:
        return None
    if binary:
        return {"type": type_oid, "hex": data.hex()}
    return {"type": type_oid, "text": data.decode(codec, "surrogateescape")}


class Copy:
    """The data of one COPY FROM STDIN. How it was cut into messages makes no difference."""

    def __init__(self) -> None:
        self.head = b""
        self.size = 0
        self.hash = sha256()

    def add(self, data: bytes) -> None:
        if self.size < COPY_BYTES_SHOWN:
            self.head += data[: COPY_BYTES_SHOWN - self.size]
        self.size += len(data)
        self.hash.update(data)


class StoredWork:
    """Past MAX_BYTES it keeps only the digest, and cannot be stored as a request."""

    def __init__(self) -> None:
        self.size = len("[][]")
        self.has_all_data = True  # of each COPY
        self._hash = sha256(b"[")
        self._items: list[str] = []
        self._ignored: list[str] = []
        self._count = 0
        self._ignored_count = 0
        self._latest: dict[str, object] = {}

    def add_write(
        self,
        sql: Sequence[str | Ignored],
        parameters: Sequence[Value | Ignored],
        scope: Mapping[str, str],
    ) -> None:
        ignored: list[str] = []

        def marked(each: str | Value | Ignored) -> object:
            if not isinstance(each, Ignored):
                return each
            ignored.append(_encode(each.value))
            return {"ignored": each.column}

        write: dict[str, object] = {"sql": [marked(piece) for piece in sql], "scope": dict(scope)}
        item = {name: value for name, value in write.items() if value != self._latest.get(name)}
        self._latest = write
        self._add({**item, "parameters": [marked(each) for each in parameters]}, ignored)

    def add_copy(self, data: Copy, codec: str) -> None:
        self.has_all_data = self.has_all_data and data.size == len(data.head)
        head = data.head.decode(codec, "surrogateescape")
        self._add({"copy": head, "bytes": data.size, "sha256": data.hash.hexdigest()}, [])

    def _add(self, item: dict[str, object], ignored: list[str]) -> None:
        text = ("," if self._count else "") + _encode(item)
        self._hash.update(text.encode())
        self.size += len(text) + sum(len(each) + 1 for each in ignored)
        if self.fits():
            self._items[self._count :] = [text]
            self._ignored[self._ignored_count :] = ignored
        self._count += 1
        self._ignored_count += len(ignored)

    def saved(self) -> "StoredWork":
        """For a savepoint, in constant time. ROLLBACK TO goes on with `saved()` of the result."""
        twin = StoredWork()
        twin.size, twin._hash, twin._latest = self.size, self._hash.copy(), self._latest
        twin.has_all_data = self.has_all_data
        twin._items, twin._count = self._items, self._count
        twin._ignored, twin._ignored_count = self._ignored, self._ignored_count
        return twin

    def digest(self) -> bytes:
        whole = self._hash.copy()
        whole.update(b"]")
        return whole.hexdigest().encode()

    def fits(self) -> bool:
        return self.size <= MAX_BYTES

    def text(self) -> bytes:
        return f"[{''.join(self._items[: self._count])}]".encode()

    def goes_on_after_returning(self) -> bool:
        earlier = self._items[: self._count - 1] if self._count else []
        return any("returning" in item.lower() for item in earlier)

    def ignored(self) -> bytes:
        return f"[{','.join(self._ignored[: self._ignored_count])}]".encode()
