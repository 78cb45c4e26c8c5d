"""Reads SQL on the event loop, behind a bounded cache."""

from typing import Final

from pgguard.sql.analysis import analyze_shallow, oversize
from pgguard.sql.facts import NEWEST_VERSION, OLDEST_VERSION, Dialect, Problem, Script
from pgguard.sql.guessing import guess_from_head
from pgguard.sql.keys import split_leading_key, with_key
from pgguard.sql.limits import MAX_SQL_BYTES
from pgguard.sql.shape import holds_for_shape, shape_of

__all__ = ["MAX_SQL_BYTES", "Reader", "is_sensitive", "too_large"]

# More than this could hold up the other sessions, and goes to a worker process.
INLINE_BYTES: Final = 16 * 1024
INLINE_SEMICOLONS: Final = 128

CACHE_BYTES: Final = 16 * 1024 * 1024
_NO_ROOM: Final = Problem(True, "it waited too long behind the large statements of other sessions")
_STATEMENT_BYTES: Final = 1_000
_NAME_BYTES: Final = 400
_SHORT_BYTES: Final = 32  # BEGIN and COMMIT say nothing of the texts around them
_BACKSLASH: Final = 0x5C  # `in` finds a number far sooner than it does bytes


def is_sensitive(text: bytes) -> bool:
    """Whether the reading of a text depends on the dialect."""
    return not text.isascii() or _BACKSLASH in text


def too_large(head: bytes, size: int) -> Script:
    """The Script of a text of which only the head was kept, for its size or for want of room."""
    return guess_from_head(head, oversize(size) if size > MAX_SQL_BYTES else _NO_ROOM)


def _in_dialect(text: bytes, dialect: Dialect) -> tuple[bytes, str, bool]:
    return text, dialect.encoding, dialect.standard_strings


class _Cache:
    """The Scripts of one version of the server."""

    def __init__(self, version: int) -> None:
        self.version = version
        self.by_text: dict[bytes, Script] = {}
        self.by_shape: dict[bytes, Script] = {}
        self.by_dialect: dict[tuple[bytes, str, bool], Script] = {}

    def clear(self) -> None:
        self.by_text.clear()
        self.by_shape.clear()
        self.by_dialect.clear()


class Reader:
    """One for each process. Texts of one shape get the very same Script object."""

    def __init__(self, cache_bytes: int = CACHE_BYTES) -> None:
        self._cache_bytes = cache_bytes
        self._used = 0
        self._found_by_shape = False
        self._last_keyed: tuple[bytes, Dialect, Script] | None = None
        # A pooler may have servers of several versions behind it.
        self._caches = {each: _Cache(each) for each in range(OLDEST_VERSION, NEWEST_VERSION + 1)}
        self._cache = self._caches[NEWEST_VERSION]

    def read(self, text: bytes, dialect: Dialect) -> Script | None:
        """The text's Script, or None when it takes `analyze` in a worker process."""
        if len(text) > INLINE_BYTES:
            return None
        if self._cache.version != dialect.version:
            self._cache = self._caches[dialect.version]
        cache = self._cache
        # Most traffic has its constants either in every text or in none.
        text_first = not self._found_by_shape
        if text_first and (script := cache.by_text.get(text)) is not None:
            return script
        shape = shape_of(text, dialect.encoding == "UTF8")
        if shape is not None and shape is not text:
            script = cache.by_shape.get(shape)
            if script is not None:
                self._found_by_shape = True
                return script
        if not text_first and (script := cache.by_text.get(text)) is not None:
            self._found_by_shape = len(text) < _SHORT_BYTES
            return script
        if shape is None and (script := self._read_keyed(text, dialect)) is not None:
            return script
        return self._read_uncommon(text, dialect, shape)

    def _read_keyed(self, text: bytes, dialect: Dialect) -> Script | None:
        """A key makes each text a new one, but the rest of it is often in the cache."""
        last = self._last_keyed
        if last is not None and last[1] is dialect and last[0] == text:
            return last[2]  # a session may ask twice
        split = split_leading_key(text)
        if split is None:
            return None
        key, rest = split
        script = self.read(rest, dialect)
        if script is None or script.problem is not None or not script.statements:
            return None
        if script.statements[0].body is not None:  # whose origin shows where the comment was
            return None
        first = with_key(script.statements[0], key, "", "")
        ends = tuple([end + len(text) - len(rest) for end in script.ends])
        script = Script((first, *script.statements[1:]), ends)
        self._last_keyed = text, dialect, script
        return script

    def _read_uncommon(self, text: bytes, dialect: Dialect, shape: bytes | None) -> Script | None:
        sensitive = is_sensitive(text)
        if sensitive and (known := self._cache.by_dialect.get(_in_dialect(text, dialect))):
            return known
        if len(text) > INLINE_SEMICOLONS and text.count(b";") > INLINE_SEMICOLONS:
            return None
        script = analyze_shallow(text, dialect, shape)
        if script is None:
            return None
        self._make_room(text, script)
        if sensitive:
            self._cache.by_dialect[_in_dialect(text, dialect)] = script
        else:
            self._cache.by_text[text] = script
        if shape is not None and shape is not text and holds_for_shape(script, shape):
            self._cache.by_shape[shape] = script
        return script

    def _make_room(self, text: bytes, script: Script) -> None:
        """Starts afresh when full, so that a hit has no order to keep up."""
        size = _STATEMENT_BYTES + 2 * len(text)
        for statement in script.statements:
            names = len(statement.tables) + len(statement.targets) + len(statement.functions)
            names += len(statement.fields)
            size += _STATEMENT_BYTES + 4 * len(statement.redacted) + _NAME_BYTES * names
        if self._used + size > self._cache_bytes:
            for cache in self._caches.values():
                cache.clear()
            self._used = 0
        self._used += size
