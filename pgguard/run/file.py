"""Reads the file for `pgguard run`, and makes sure that it can be one transaction."""

import hashlib
from dataclasses import dataclass
from typing import IO, Final

from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Control, Dialect, Kind, Problem, Statement
from pgguard.sql.keys import key_problem
from pgguard.sql.limits import MAX_SQL_BYTES

COPY: Final = "COPY FROM STDIN and COPY TO STDOUT need a client such as psql"


class UnusableError(Exception):
    """The message names the cause."""


@dataclass(frozen=True)
class Unit:
    key: str
    digest: str
    modes: str
    body: str
    first_line: int  # the file's line on which the body starts
    is_named: bool  # the key was given, and is not the file's hash

    @property
    def begin(self) -> str:
        # A line comment, since nothing in a valid key can end one, as */ would end a block comment.
        quoted = self.key.replace("'", "''")
        return f"BEGIN {self.modes} -- pgguard key='{quoted}' digest='{self.digest}'"

    def line_at(self, position: int) -> int:
        """The file's line for a position in the body, in characters from 1."""
        return self.first_line + self.body.count("\n", 0, position - 1)


def read_unit(file: IO[str], key: str | None) -> Unit:
    """`file` gives text with no BOM and with plain newlines, however it was saved."""
    try:
        text = file.read(MAX_SQL_BYTES + 1)
    except UnicodeError:
        raise UnusableError("it is not UTF-8 text: save it as UTF-8") from None
    if len(utf8 := text.encode()) > MAX_SQL_BYTES:
        raise UnusableError(f"it is larger than {MAX_SQL_BYTES:,} bytes")
    script = analyze(utf8, Dialect())
    if script.problem:
        raise UnusableError(_describe(script.problem, text))

    statements = script.statements
    digest = hashlib.sha256(utf8.strip()).hexdigest()
    is_named = key is not None or any(statement.key for statement in statements)
    key = _choose_key(statements, key, digest)
    start, end, modes = 0, len(utf8), ""
    if _is_wrapped(statements):
        start, end, modes = script.ends[0], script.ends[-2], statements[0].modes
        statements = statements[1:-1]
    if not statements:
        raise UnusableError("it holds no statement to run")
    for statement in statements:
        if obstacle := _obstacle(statement):
            raise UnusableError(obstacle)

    body, first_line = utf8[start:end].decode(), 1 + utf8.count(b"\n", 0, start)
    return Unit(key, digest, modes, body, first_line, is_named)


def _describe(problem: Problem, text: str) -> str:
    if not problem.position:
        return problem.detail
    before, rest = text[: problem.position - 1], text[problem.position - 1 :]
    line = before.count("\n") + 1
    earlier = analyze(before.rpartition(";")[0].encode(), Dialect())
    if any(statement.copies_in for statement in earlier.statements):
        return COPY  # what does not parse is its data
    if rest.startswith("\\"):
        return f"line {line}: {rest.split()[0][:30]} is a psql command, not SQL"
    return f"line {line}: {problem.detail}"


def _choose_key(statements: tuple[Statement, ...], given: str | None, digest: str) -> str:
    keys = set() if given is None else {given}
    for statement in statements:
        if statement.key_problem:
            raise UnusableError(statement.key_problem)
        if statement.digest:
            raise UnusableError("its key comment has a digest, where the file's own hash belongs")
        if statement.key:
            keys.add(statement.key)
    if len(keys) > 1:
        raise UnusableError("it would run under two different keys: keep one")
    key = keys.pop() if keys else f"sha256:{digest}"
    if problem := key_problem(key):
        raise UnusableError(problem)
    if key.encode(errors="replace").decode() != key:
        raise UnusableError("the key is not UTF-8 text")
    return key


def _is_wrapped(statements: tuple[Statement, ...]) -> bool:
    return (
        len(statements) >= 2
        and statements[0].control is Control.BEGIN
        and statements[-1].control is Control.COMMIT
        and not statements[-1].chain
    )


def _obstacle(statement: Statement) -> str:
    if statement.control in (
        Control.BEGIN,
        Control.COMMIT,
        Control.ROLLBACK,
        Control.PREPARE_TRANSACTION,
    ):
        return (
            f"its {statement.command} would open or end a transaction, and the file must be one"
            " whole: only a BEGIN at its start with a COMMIT at its end may stay"
        )
    if statement.standalone:
        return f"{statement.redacted[:60]} cannot run inside a transaction: send it by itself"
    if statement.copies_in or (statement.command == "COPY" and statement.kind is Kind.READ):
        return COPY
    return ""
