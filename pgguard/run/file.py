"""Reads the file for `pgguard run`, and makes sure that it can be one transaction."""

import hashlib
from dataclasses import dataclass
from itertools import pairwise
from typing import IO, Final

from pgguard.client import job
from pgguard.run.batches import batches_of
from pgguard.run.dumps import as_dumped, without_psql_lines
from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Control, Dialect, Kind, Problem, Statement
from pgguard.sql.keys import key_problem
from pgguard.sql.limits import MAX_SQL_BYTES

COPY: Final = (
    "COPY FROM STDIN and COPY TO STDOUT need a client such as psql; give pg_dump --inserts"
)


class UnusableError(Exception):
    """The message names the cause."""


@dataclass(frozen=True)
class Part:
    """What is sent in one request."""

    sql: str
    first_line: int  # the file's line on which it starts

    def line_at(self, position: int) -> int:
        """The file's line for a position in `sql`, in characters from 1."""
        return self.first_line + self.sql.count("\n", 0, position - 1)


@dataclass(frozen=True)
class Unit:
    key: str
    digest: str
    modes: str
    parts: tuple[Part, ...]
    is_named: bool  # the key was given, and is not the file's hash

    @property
    def job(self) -> job.Job:
        statements = tuple(job.Statement(part.sql) for part in self.parts)
        return job.Job(statements, self.key, self.digest, modes=self.modes)


def read_unit(file: IO[bytes], key: str | None) -> Unit:
    content = file.read(MAX_SQL_BYTES + 1)
    if len(content) > MAX_SQL_BYTES:
        raise UnusableError(f"it is larger than {MAX_SQL_BYTES:,} bytes")
    try:
        saved = content.decode("utf-8-sig").encode()
    except UnicodeError:
        if content.startswith(b"PGDMP"):
            raise UnusableError("it is an archive: pg_restore --file turns it into SQL") from None
        raise UnusableError("it is not UTF-8 text: save it as UTF-8") from None
    plain = saved.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    utf8 = without_psql_lines(as_dumped(saved) or plain)
    statements: tuple[Statement, ...] = ()
    ends: list[int] = []  # of the statements
    cuts: list[int] = []  # the ends of the batches
    for batch in batches_of(utf8):
        if batch.script.problem:
            raise UnusableError(_describe(batch.script.problem, utf8, batch.start))
        if any(statement.copies_in for statement in batch.script.statements):
            raise UnusableError(COPY)
        if batch.script.statements:
            statements += batch.script.statements
            ends += [batch.start + end for end in batch.script.ends] or [batch.end]
            cuts.append(batch.end)

    digest = hashlib.sha256(without_psql_lines(plain).strip()).hexdigest()
    is_named = key is not None or any(statement.key for statement in statements)
    key = _choose_key(statements, key, digest)
    start, end, modes = 0, len(utf8), ""
    if _is_wrapped(statements):
        start, end, modes = ends[0], ends[-2], statements[0].modes
        statements = statements[1:-1]
    if not statements:
        raise UnusableError("it holds no statement to run")
    for statement in statements:
        if obstacle := _obstacle(statement):
            raise UnusableError(obstacle)

    edges = [start, *[cut for cut in cuts if start < cut < end], end]
    parts = [Part(utf8[a:b].decode(), 1 + utf8.count(b"\n", 0, a)) for a, b in pairwise(edges)]
    return Unit(key, digest, modes, tuple(parts), is_named)


def _describe(problem: Problem, utf8: bytes, start: int) -> str:
    """`start` is that of the batch with the problem."""
    if not problem.position:
        return problem.detail
    text = utf8[start:].decode()
    before, rest = text[: problem.position - 1], text[problem.position - 1 :]
    line = utf8.count(b"\n", 0, start) + before.count("\n") + 1
    earlier = analyze(before.rpartition(";")[0].encode(), Dialect())
    if any(statement.copies_in for statement in earlier.statements):
        return COPY  # what does not parse is its data
    if rest.startswith("\\"):
        return f"line {line}: {rest.split()[0][:30]} is a psql command, not SQL"
    if "\N{NO-BREAK SPACE}" in problem.detail:
        return f"line {line}: {problem.detail}, which has a no-break space in it"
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
    if statement.command == "COPY" and statement.kind is Kind.READ:
        return COPY
    return ""
