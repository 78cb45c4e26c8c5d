"""The text and parameters of writes, kept only for a profile whose guards show them to a person."""

from collections.abc import Callable
from typing import Final

MAX_KEPT_BYTES: Final = 16 * 1024 * 1024  # of prepared texts, and again of a transaction's Binds
_ENTRY_BYTES: Final = 200
_SLACK_BYTES: Final = 64 * 1024


class Signature:
    """The types of a prepared statement's parameters, as the server has resolved them."""

    def __init__(self) -> None:
        self.types: list[int] | None = None

    def learn(self, types: list[int]) -> None:
        self.types = types


class Source:
    """What the client sent for one run of a statement. What was not kept is None."""

    def __init__(self, text: bytes | None, codec: str, signature: Signature | None) -> None:
        self.text = text  # in UTF-8; empty where a Bind names what SQL's PREPARE made
        self.codec = codec
        self.signature = signature  # None when there are no parameters
        self.bind: list[bytes] | None = []

    def add_piece(self, piece: bytes) -> None:
        if self.bind is not None:
            self.bind.append(piece)

    def drop_bind(self) -> None:
        self.bind = None


class Sources:
    """The session's prepared texts, each under its fingerprint."""

    def __init__(self) -> None:
        self._texts: dict[bytes, bytes] = {}
        self._size = 0
        self._sweep_at = _SLACK_BYTES
        self._bound_in = 0
        self._bound = 0

    def text_of(self, fingerprint: bytes) -> bytes | None:
        return self._texts.get(fingerprint) if fingerprint else b""

    def keep(self, fingerprint: bytes, text: bytes, in_use: Callable[[], set[bytes]]) -> None:
        if fingerprint in self._texts:
            return
        size = len(text) + _ENTRY_BYTES
        if self._size + size > self._sweep_at:
            used = in_use()
            self._texts = {key: kept for key, kept in self._texts.items() if key in used}
            self._size = sum([len(kept) + _ENTRY_BYTES for kept in self._texts.values()])
            self._sweep_at = min(2 * self._size + _SLACK_BYTES, MAX_KEPT_BYTES)
        if self._size + size <= MAX_KEPT_BYTES:
            self._texts[fingerprint] = text
            self._size += size

    def has_room_to_bind(self, attempt: int, size: int) -> bool:
        if attempt != self._bound_in:
            self._bound_in = attempt
            self._bound = 0
        self._bound += size
        return self._bound <= MAX_KEPT_BYTES
