"""The key comment: a key is read exactly as it was written, or reported, but never dropped."""

from fuzz.inputs import Choices
from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Dialect, Kind, Statement
from pgguard.sql.keys import key_problem, with_key_comments
from pgguard.sql.reader import Reader

READER = Reader(cache_bytes=100_000)
DIALECTS = (Dialect(), Dialect("LATIN1"), Dialect("SJIS"), Dialect(standard_strings=False))
PLACES = ("BEGIN /*{}*/", "/*{}*/ INSERT INTO t VALUES (1)", "DELETE FROM t --{}")


def seeds():
    texts = [
        "order-17",
        "it''s é",
        "pgguard key='a' digest='b'",
        "BEGIN /* pgguard key='a' */; SET LOCAL pgguard.key = 'b'",
        "SELECT '/* pgguard key=''a'' */', $x$ -- $x$, E'\\'' /* /* pgguard_key: a */ */",
    ]
    return [b"\0\0" + text.encode() for text in texts]


def test_one(data):
    choices = Choices(data)
    dialect, place = choices.pick(DIALECTS), choices.pick(PLACES)
    raw = choices.rest()
    text = raw.decode(errors="replace")
    check_statement(with_key_comments(Statement(Kind.WRITE, "INSERT"), text.encode()))
    read(raw, dialect)
    read(place.format(text).encode(), dialect)
    if not any(edge in text for edge in ("/*", "*/", "\r", "\n", "\0")):
        literal = text.replace("'", "''")
        (statement,) = read(place.format(f" pgguard key='{literal}' ").encode(), Dialect())
        assert statement.key == ("" if key_problem(text) else text)
        assert bool(statement.key_problem) != bool(statement.key)


def read(text, dialect):
    statements = analyze(text, dialect).statements
    for statement in statements:
        check_statement(statement)
    cached = READER.read(text, dialect)
    if cached is not None:
        assert keys_of(cached.statements) == keys_of(statements)
    return statements


def keys_of(statements):
    return [(each.key, each.digest, each.key_problem) for each in statements]


def check_statement(statement):
    if statement.key:
        assert not statement.key_problem
        assert not key_problem(statement.key)
