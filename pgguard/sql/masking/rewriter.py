"""From one statement's text to the text that is sent in its place."""

from collections.abc import Mapping
from typing import Final

from pgguard.sql.facts import NEWEST_VERSION, Name
from pgguard.sql.masking import items
from pgguard.sql.masking.queries import STORED, Queries
from pgguard.sql.masking.references import Job
from pgguard.sql.masking.rewritten import Rewrite, Rewritten
from pgguard.sql.masking.scopes import Scope, first_hidden
from pgguard.sql.masking.tables import MaskedError, Table, quote
from pgguard.sql.masking.text import Span, Text
from pgguard.sql.masking.writes import rewrite_write
from pgguard.sql.parser import Node, UnreadableError, parse, unwrap, words
from pgguard.sql.versions import Respelling, respell

MAX_BYTES: Final = 256 * 1024  # the event loop waits
_QUERIES: Final = ("SelectStmt", "InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt")
_HOLDS_A_QUERY: Final = ("ExplainStmt", "DeclareCursorStmt", "PrepareStmt", "CopyStmt")
_UNKNOWN_FORM: Final = (
    "The statement uses a table with masked columns in a form that pgguard cannot mask."
)


def rewrite(
    utf8: bytes, tables: Mapping[Name, Table | None], version: int = NEWEST_VERSION
) -> Rewrite:
    """`tables` has each that the text names; None for one that is missing. Raises MaskedError."""
    if len(utf8) > MAX_BYTES:
        raise MaskedError(
            f"The statement is {len(utf8):,} bytes long, and the limit for one that uses a table "
            f"with masked columns is {MAX_BYTES:,}. Send it in smaller batches."
        )
    job = Job(Text(utf8), tables)
    try:
        for tree in _parse(utf8, version):
            _statement(Queries(job, rewrite_write), tree["stmt"])
        done = Rewrite(
            utf8,
            job.text.parts(),
            needs_fresh_tables=job.needs_fresh_tables,
            counts_columns=job.counts_columns,
            reads_numbers=job.reads_numbers,
        )
        if done.pieces:
            _parse(Rewritten(utf8, done).text(), version)
    except (UnreadableError, RecursionError, LookupError):
        raise MaskedError(_UNKNOWN_FORM) from None
    return done


def _parse(utf8: bytes, version: int) -> list[Node]:
    respelling = respell(utf8, version)
    if respelling is None:
        return parse(utf8.decode(), False)
    trees = parse(respelling.text.decode(), False)
    _relocate(trees, respelling)
    return trees


def _relocate(node: object, respelling: Respelling) -> None:
    if isinstance(node, dict):
        if node.get("location", -1) > 0:
            node["location"] = respelling.original(node["location"])
        node = list(node.values())
    if isinstance(node, list):
        for each in node:
            _relocate(each, respelling)


def _statement(queries: Queries, wrapped: Node) -> None:
    """Any other kind of statement meets only the role's privileges."""
    node_type, node = unwrap(wrapped)
    if node_type in _QUERIES:
        queries.query(wrapped, Scope())
    elif node_type in _HOLDS_A_QUERY and "query" in node:
        _statement(queries, node["query"])
    elif node_type == "CopyStmt":
        _copy(queries.job, node)
    elif node_type == "CreateTableAsStmt":
        if "ExecuteStmt" in node["query"]:
            raise MaskedError(_UNKNOWN_FORM)
        if hidden := first_hidden(queries.query(node["query"], Scope())):
            raise hidden.refuse(STORED)


def _copy(job: Job, node: Node) -> None:
    relation = items.table_item(job, node["relation"]).relation
    if relation is None or not relation.table.is_masked:
        return
    table, text = relation.table, job.text
    by_name = {each.name: each for each in table.columns}
    listed = words(node.get("attlist", []))
    job.needs_fresh_tables = True
    if node.get("is_from") or not by_name.keys() >= set(listed):
        return
    columns = [by_name[each] for each in listed] or [c for c in table.columns if not c.generated]
    first = text.at(node["relation"]["location"])
    past = text.past_name(first)
    name = text.span(first, past)
    values = ", ".join([f"{relation.value(each)} AS {quote(each.name)}" for each in columns])
    only = "ONLY " * (table.kind != "p")
    whole = Span(name.start, text.span(first, text.past_brackets(past) if listed else past).end)
    text.replace(whole, f"(SELECT {values} FROM {only}", name, ") ")
