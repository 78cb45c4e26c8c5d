"""What the SQL of a check must be, so that no client's session can change its meaning."""

from typing import Final

from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Dialect, Kind, Setting

MAX_QUERY_CHARACTERS: Final = 10_000


def one_query(text: str) -> str:
    """The query, in a form that can stand between parentheses."""
    if len(text) > MAX_QUERY_CHARACTERS or "\0" in text:
        raise ValueError(f"the query has a NUL or is over {MAX_QUERY_CHARACTERS} characters long")
    query = text.strip().rstrip("; \t\r\n")
    if "--" in query.rpartition("\n")[2]:
        query += "\n"

    script = analyze(query.encode(), Dialect())
    if script.problem:
        raise ValueError(f"the query cannot be parsed: {script.problem.detail}")
    if len(script.statements) != 1:
        raise ValueError(f"a check is one SELECT, and this is {len(script.statements)} statements")
    statement = script.statements[0]
    if statement.kind is not Kind.READ or statement.setting is not Setting.NONE:
        raise ValueError("a check must only read, and this changes data or settings")
    if analyze(f"SELECT ({query})".encode(), Dialect()).problem:
        raise ValueError("a check is one SELECT, with nothing after its semicolon")
    for table in statement.tables:
        if not table.schema:
            raise ValueError(
                f"the table {table.name!r} has no schema, so a client's search_path could "
                f"redirect the check; write it like public.{table.name}"
            )
    return query
