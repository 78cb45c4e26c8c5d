"""Resolves references to columns and rows, and replaces those that are masked."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from pgguard.sql.facts import Name
from pgguard.sql.masking.scopes import SYSTEM_COLUMNS, UNKNOWN, Item, Scope, Value, first_hidden
from pgguard.sql.masking.tables import Table, quote
from pgguard.sql.masking.text import Span, Text
from pgguard.sql.parser import Node, words

_UNCLEAR = "told apart from the other names here; give each table an alias, and write alias.column"


@dataclass
class Job:
    """One statement that is being rewritten."""

    text: Text
    tables: Mapping[Name, Table | None]
    # The result would differ if a table had gained a column.
    needs_fresh_tables: bool = False
    counts_columns: bool = False  # see `Relation.every_column`
    # Another number in the text, as in ORDER BY 2, could give another result.
    reads_numbers: bool = False


def is_star(reference: Node) -> bool:
    return "A_Star" in reference["fields"][-1]


def span_of(job: Job, reference: Node) -> Span:
    first = job.text.at(reference["location"])
    return job.text.span(first, job.text.past_name(first))


def resolve(job: Job, reference: Node, scope: Scope) -> Value | Item:
    """The column, or the item whose whole row it is. An unknown name is left to Postgres."""
    names = tuple(words(reference["fields"]))
    if is_star(reference):
        job.needs_fresh_tables = True
        return scope.item(names) or UNKNOWN
    if len(names) == 1:
        return _bare(job, names[0], scope, reference["location"])
    item = scope.item(names[:-1])
    if item is None:
        return UNKNOWN
    if found := [each for each in item.values if each.name == names[-1]]:
        return _only(found, reference["location"])
    if item.relation is not None:
        job.needs_fresh_tables |= names[-1] not in SYSTEM_COLUMNS
    elif hidden := first_hidden(item.values):  # t.f can be a call of f(t)
        raise hidden.refuse(f"read through {'.'.join(names)}, which is no known column")
    return UNKNOWN


def _bare(job: Job, name: str, scope: Scope, offset: int) -> Value | Item:
    passed: list[Value] = []
    for level in scope.levels():
        values = level.values()
        if found := [each for each in values if each.name == name]:
            value = _only(found, offset)
            if value.hidden and UNKNOWN in passed:
                raise value.hidden.refuse(_UNCLEAR, offset)
            job.needs_fresh_tables |= bool(value.hidden and passed)
            return value
        passed += values
    job.needs_fresh_tables |= name not in SYSTEM_COLUMNS
    item = scope.item((name,))
    if item is not None and UNKNOWN in passed and (hidden := first_hidden(item.values)):
        raise hidden.refuse(_UNCLEAR, offset)
    return item or UNKNOWN


def _only(found: list[Value], offset: int) -> Value:
    if len(found) > 1 and (hidden := first_hidden(found)):
        raise hidden.refuse(_UNCLEAR, offset)
    return found[0]


def show(job: Job, reference: Node, scope: Scope) -> tuple[Value, bool]:
    """A reference in a place where a mask may stand. True if its text was replaced."""
    found = resolve(job, reference, scope)
    name = words(reference["fields"])[-1]
    relation = found.relation
    if isinstance(found, Item):
        hidden = first_hidden(found.values)
        value = Value(name, hidden and replace(hidden, family=""))
    else:
        value = replace(found, name=name)
    if value.hidden is None or relation is None:
        return value, False
    if not scope.reaches(relation):
        raise value.hidden.refuse(_UNCLEAR, reference["location"])
    sql = relation.whole_row() if value.column is None else relation.value(value.column)
    job.text.replace(span_of(job, reference), f" {sql} ")
    return value, True


def expand_star(job: Job, reference: Node, scope: Scope) -> tuple[list[Value], str]:
    """The columns of `*` or `t.*`, and the select list that must replace it, if one must."""
    job.needs_fresh_tables = True
    qualifier = tuple(words(reference["fields"]))
    item = scope.item(qualifier) if qualifier else None
    if qualifier and item is None:
        return [UNKNOWN], ""
    items = [item] if item else scope.items
    values = [value for each in items for value in each.values]
    hidden = first_hidden(each for each in values if each.relation)
    if hidden is None:
        return values, ""
    spelled = [sql for each in items for sql in _spell(each, scope)]
    if not all(spelled):
        raise hidden.refuse(
            "read by * from this FROM clause; name the columns", reference["location"]
        )
    job.counts_columns |= any(each.relation and each.relation.table.is_masked for each in items)
    return values, f" {', '.join(spelled)} "


def _spell(item: Item, scope: Scope) -> Iterator[str]:
    """An empty text stands for a column that cannot be named."""
    if item.relation is not None and item.relation.table.is_masked:
        yield from item.relation.every_column() if scope.reaches(item.relation) else [""]
    elif item.sides and not item.merges:
        for side in item.sides:
            yield from _spell(side, scope)
    elif item.name and not item.sides and not any(e.hidden and e.relation for e in item.values):
        yield f"{item.relation.prefix if item.relation else quote(item.name)}.*"
    else:
        for each in item.values:
            if each.hidden and each.relation and each.column and scope.reaches(each.relation):
                yield f"{each.relation.value(each.column)} AS {quote(each.name)}"
            elif each.hidden and each.relation:
                yield ""
            elif each.name and [v for v in scope.values() if v.name == each.name] == [each]:
                yield quote(each.name)
            else:
                yield each.sql and f"{each.sql} AS {quote(each.name)}"
