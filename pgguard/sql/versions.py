"""Reads text as an older server does, with a parser that has the newest grammar."""

import re
from bisect import bisect_right
from typing import Final

from pgguard.sql import lexer
from pgguard.sql.facts import NEWEST_VERSION, OLDEST_VERSION
from pgguard.sql.shape import mentions

# The version from which each word cannot stand everywhere that a name can.
KEYWORDS_SINCE: Final = {
    **dict.fromkeys(b"json_array json_arrayagg json_object json_objectagg system_user".split(), 16),
    **dict.fromkeys(b"json json_exists json_query json_scalar json_serialize".split(), 17),
    **dict.fromkeys(b"json_table json_value merge_action".split(), 17),
}
_NO_NEW_KEYWORDS: Final = max(KEYWORDS_SINCE.values())
_CANDIDATE: Final = re.compile(
    rb"(?<![\w$\x80-\xff]) (?:json|system_user|merge_action) [\w$\x80-\xff]*", re.VERBOSE
)
_CALL: Final = re.compile(rb"\s*\(")
_QUOTING_BYTES: Final = 4
_MAJOR: Final = re.compile(rb"\d{1,4}")


def major_version(server_version: bytes) -> int:
    """The nearest supported version to one that ParameterStatus gives, such as 15.4 or 18beta1."""
    major = _MAJOR.match(server_version)
    return min(max(int(major[0]), OLDEST_VERSION), NEWEST_VERSION) if major else NEWEST_VERSION


class Respelling:
    """UTF-8 text with quotes round each word that is a keyword only to later versions."""

    def __init__(self, text: bytes, names: list[tuple[int, int]]) -> None:
        parts: list[bytes] = []
        self._ends: list[int] = []
        position = 0
        for start, end in names:
            # The spaces keep a quote from joining one next to it, or a U& before it.
            parts += (text[position:start], b' "', text[start:end].lower(), b'" ')
            self._ends.append(end + _QUOTING_BYTES * (len(self._ends) + 1))
            position = end
        self.text = b"".join(parts) + text[position:]

    def original(self, offset: int) -> int:
        """Where the token that starts at this byte was."""
        at_name = self.text.startswith(b' "', offset - 1) and self._is_respelled(offset)
        return offset - _QUOTING_BYTES * bisect_right(self._ends, offset) - at_name

    def _is_respelled(self, quote: int) -> bool:
        following = bisect_right(self._ends, quote)
        end = self.text.find(b'"', quote + 1) + 2
        return self._ends[following : following + 1] == [end]


def respell(text: bytes, version: int) -> Respelling | None:
    """None when the parser reads the text as this version does."""
    if version >= _NO_NEW_KEYWORDS:
        return None
    if not (
        mentions(text, b"json") or mentions(text, b"system_user") or mentions(text, b"merge_action")
    ):
        return None
    lowered = text.lower()
    names: list[tuple[int, int]] = []
    position = 0
    for _, start, end in [*lexer.tokens(text), (0, len(text), len(text))]:
        for word in _CANDIDATE.finditer(lowered, position, start):
            if _is_name(word[0], version, _CALL.match(text, word.end()) is not None):
                names.append(word.span())
        position = end
    return Respelling(text, names) if names else None


def _is_name(word: bytes, version: int, called: bool) -> bool:
    if word == b"json" and version == 16:
        return called  # elsewhere it may be the keyword of IS JSON or FORMAT JSON
    return version < KEYWORDS_SINCE.get(word, 0)
