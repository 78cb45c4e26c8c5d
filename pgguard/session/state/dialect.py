"""How the server reads the client's text, and whether that is known for certain."""

from dataclasses import replace
from functools import lru_cache
from typing import Final

from pgguard.sql.encodings import canonical, codec
from pgguard.sql.facts import Control, Dialect, Statement
from pgguard.sql.reader import is_sensitive
from pgguard.sql.versions import major_version

_DIALECT: Final = lru_cache(maxsize=256)(Dialect)  # each login needs two, and they are slow to make


class ClientDialect:
    def __init__(self) -> None:
        self.current: Dialect = _DIALECT()
        self.codec = codec(self.current.encoding)
        self._changed = False  # in this transaction, so its end may change it back
        self._in_doubt = False  # until the request ends, which is when the server reports it

    def encode(self, text: str) -> bytes:
        return text.encode(self.codec, "replace")

    def decode(self, data: bytes | None) -> str:
        return "" if data is None else data.decode(self.codec, "replace")

    def may_misread(self, text: bytes) -> bool:
        return self._in_doubt and is_sensitive(text)

    def note_parameter(self, name: bytes, value: bytes) -> None:
        if name == b"client_encoding":
            encoding = canonical(value.decode("ascii", "replace"))
            if encoding != self.current.encoding:  # every login reports it
                self.current = replace(self.current, encoding=encoding)
                self.codec = codec(encoding)
        elif name == b"standard_conforming_strings":
            is_on = value.lower() in (b"on", b"true", b"1")
            if is_on != self.current.standard_strings:
                self.current = replace(self.current, standard_strings=is_on)
        elif name == b"server_version":
            known = self.current
            self.current = _DIALECT(known.encoding, known.standard_strings, major_version(value))

    def note_statement(self, statement: Statement) -> None:
        if statement.changes_dialect:
            self._changed = self._in_doubt = True
        elif self._changed and statement.control is not Control.NONE:
            self._in_doubt = True

    def end_request(self, server_is_idle: bool) -> None:
        self._in_doubt = False
        if server_is_idle:
            self._changed = False
