"""A model's arguments, checked and turned into a job. Each error says what to send instead."""

import hashlib
import json
from typing import Annotated, Any, Final, TypeVar

import msgspec
from msgspec import Meta, Struct

from pgguard.client.job import Job, Parameter, Statement
from pgguard.sql import facts
from pgguard.sql.analysis import analyze_shallow
from pgguard.sql.facts import NEWEST_VERSION, OLDEST_VERSION, Control, Dialect, Kind
from pgguard.sql.keys import key_problem

MAX_ARGUMENT_BYTES: Final = 1024 * 1024
MAX_STATEMENTS: Final = 1000
MAX_PARAMETERS: Final = 65_535
MAX_WAIT_SECONDS: Final = 50  # clients commonly give up on a call after 60

Name = Annotated[str, Meta(min_length=1, max_length=200, pattern=r"^[^\x00-\x1f]*\Z")]
Params = Annotated[list[Any], Meta(max_length=MAX_PARAMETERS)]


class BadCallError(Exception):
    """The call was not carried out. The message is for the model."""


class Arguments(Struct, forbid_unknown_fields=True):
    pass


class SchemaArguments(Arguments):
    pattern: Name = "*"


class Sql(Arguments):
    sql: str
    params: Params = []


class PreviewArguments(Arguments):
    statements: Annotated[list[str | Sql], Meta(min_length=1, max_length=MAX_STATEMENTS)]


class CommitArguments(PreviewArguments):
    key: str
    reason: str = ""


class WithdrawArguments(Arguments):
    request: Name


class StatusArguments(Arguments):
    key: Name | None = None
    request: Name | None = None
    wait_seconds: Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS)] = 0


Form = TypeVar("Form", bound=Arguments)


def read_arguments(given: dict[str, Any], form: type[Form]) -> Form:
    # Models often spell out an optional argument that they have no use for.
    given = {name: value for name, value in given.items() if value is not None and value != ""}
    try:
        if len(json.dumps(given, ensure_ascii=False).encode()) > MAX_ARGUMENT_BYTES:
            raise BadCallError(
                f"The arguments are over {MAX_ARGUMENT_BYTES:,} bytes. Let SQL compute the values,"
                " or ask the user to run the job as a file with pgguard run."
            )
        return msgspec.convert(given, form)
    except (msgspec.ValidationError, UnicodeError) as error:
        fields = ", ".join(form.__struct_fields__)
        raise BadCallError(f"Bad arguments: {str(error)[:300]}. It takes: {fields}.") from None


def job_of(given: list[str | Sql], key: str | None = None, reason: str = "") -> Job:
    """The digest covers every statement and value, so other work under the key is refused."""
    if key is not None and (problem := key_problem(key)):
        raise BadCallError(f"Bad arguments: {problem}.")
    items = [Sql(each) if isinstance(each, str) else each for each in given]
    for number, item in enumerate(items, 1):
        found = _parse(item.sql, f"Statement {number}")
        if item.params and len(found) > 1:
            raise BadCallError(f"Statement {number} has params, so it can hold only one statement.")
        for statement in found:
            if obstacle := _obstacle(statement):
                raise BadCallError(f"Statement {number}: {obstacle}")
    texts = [[each.sql.strip(), *map(_as_text, each.params)] for each in items]
    digest = hashlib.sha256(json.dumps(texts).encode()).hexdigest()
    try:
        return Job(tuple(map(_statement, items)), key or "", digest, reason)
    except ValueError as error:
        raise BadCallError(f"Bad arguments: {error}.") from None


def read_of(given: Sql) -> tuple[Statement, facts.Statement]:
    found = _parse(given.sql, "The SQL")
    if len(found) > 1:
        raise BadCallError("query runs one statement. Send each read in a call of its own.")
    if found[0].kind is not Kind.READ and found[0].command != "SHOW":
        raise BadCallError(
            f"query only reads, and this is {found[0].command}. Send changes to preview or commit."
        )
    if escape := found[0].escapes_read_only:
        raise BadCallError(f"query only reads, and this uses {escape}. Send it to commit.")
    return job_of([given]).statements[0], found[0]


def _parse(sql: str, label: str) -> tuple[facts.Statement, ...]:
    """The server's version is not known yet, and newer ones reserve more words."""
    problems = []
    for version in NEWEST_VERSION, OLDEST_VERSION:
        script = analyze_shallow(sql.encode(), Dialect(version=version), None)
        if script is None:
            raise BadCallError(f"{label} is nested too deeply. Simplify it.")
        if script.problem is None:
            if not script.statements:
                raise BadCallError(f"{label} is empty.")
            return script.statements
        problems.append(script.problem)
    place = f", at character {problems[0].position}" if problems[0].position else ""
    raise BadCallError(f"{label} cannot be read: {problems[0].detail[:300]}{place}.")


def _obstacle(statement: facts.Statement) -> str:
    if statement.control is not Control.NONE or statement.two_phase:
        return f"leave out {statement.command}. The call is already one whole transaction."
    if statement.key or statement.key_problem:
        return "leave out the pgguard comment or setting. commit takes key and reason as arguments."
    if statement.shows:
        return f"leave out SHOW pgguard.{statement.shows}. Use the tools preview and status."
    if statement.standalone:
        return f"this {statement.command} cannot run in a transaction. Ask the user to run it."
    if statement.copies_in or (statement.command == "COPY" and statement.kind is Kind.READ):
        return "COPY has no stream here. Use INSERT or SELECT."
    if statement.changes_dialect and {"client_encoding", "?"} & set(statement.settings):
        return "client_encoding must stay UTF8, so name each setting that you change."
    return ""


def _statement(given: Sql) -> Statement:
    texts = map(_as_text, given.params)
    return Statement(given.sql, tuple(Parameter(t if t is None else t.encode()) for t in texts))


def _as_text(value: object) -> str | None:
    """As Postgres reads a value: a list is an array, and an object is JSON."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list):
        return "{" + ",".join(map(_as_element, value)) + "}"
    return json.dumps(value, ensure_ascii=False)


def _as_element(value: object) -> str:
    text = _as_text(value)
    if text is None or isinstance(value, list):
        return text or "NULL"
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


def array_of(texts: list[str]) -> str:
    return _as_element(texts)
