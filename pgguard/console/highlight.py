"""Cuts SQL into spans to colour, by Postgres's own rules of what is a string or a comment."""

import re
from collections.abc import Iterator
from typing import Final

from pgguard.approvals.text import visible
from pgguard.sql import lexer

KINDS: Final = {
    lexer.STRING: "literal",
    lexer.ESCAPE_STRING: "literal",
    lexer.NUMBER: "literal",
    lexer.LINE_COMMENT: "comment",
    lexer.BLOCK_COMMENT: "comment",
}
WORDS: Final = re.compile(
    r"""(?<![\w$.])(?:
        (?P<danger>DELETE|DROP|TRUNCATE|CASCADE)
      | (?P<keyword>ADD|ALL|ALTER|AND|AS|BETWEEN|BY|CALL|CASE|COLUMN|CONFLICT|COPY|CREATE|DO
          |ELSE|END|EXISTS|FROM|GROUP|IF|IN|INDEX|INSERT|INTO|IS|JOIN|LIKE|LIMIT|MERGE|NOT|NULL
          |ON|OR|ORDER|RETURNING|SCHEMA|SELECT|SET|TABLE|THEN|UPDATE|USING|VALUES|WHEN|WHERE|WITH)
      | (?P<literal>\$\d+)
    )(?![\w$])""",
    re.IGNORECASE | re.VERBOSE,
)
CLAUSE: Final = re.compile(r" +(?=(?:SET|WHERE|VALUES|RETURNING|ON CONFLICT)\b)", re.IGNORECASE)


def spans(sql: str, one_line: bool = False) -> Iterator[tuple[str, str]]:
    """Each span's class and text. With `one_line`, its clauses get a line each."""
    text = visible(sql).encode()
    position = 0
    for kind, start, end in lexer.tokens(text):
        yield from _words(text[position:start].decode(), one_line)
        yield KINDS.get(kind, ""), text[start:end].decode()
        position = end
    yield from _words(text[position:].decode(), one_line)


def _words(text: str, one_line: bool) -> Iterator[tuple[str, str]]:
    if one_line:
        text = CLAUSE.sub("\n", text)
    position = 0
    for word in WORDS.finditer(text):
        yield "", text[position : word.start()]
        yield word.lastgroup or "", word[0]
        position = word.end()
    yield "", text[position:]
