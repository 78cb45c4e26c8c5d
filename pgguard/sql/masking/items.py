"""Makes the items of a FROM clause from their parts."""

from dataclasses import replace

from pgguard.sql.masking.references import Job
from pgguard.sql.masking.relations import Relation
from pgguard.sql.masking.scopes import (
    UNKNOWN,
    Hidden,
    Item,
    Value,
    first_hidden,
    require_positions,
)
from pgguard.sql.masking.tables import as_regclass, quote
from pgguard.sql.parser import Node, relation_name, words

_OPTIONAL_SIDES = {"JOIN_LEFT": (1,), "JOIN_RIGHT": (0,), "JOIN_FULL": (0, 1)}


def renamed(job: Job, values: list[Value], aliases: list[Node]) -> list[Value]:
    names = words(aliases)
    if not names:
        return values
    job.needs_fresh_tables |= any(each.relation for each in values)
    require_positions(values)
    if UNKNOWN in values:
        return [*map(Value, names), UNKNOWN]
    given = [replace(value, name=name) for value, name in zip(values, names, strict=False)]
    return given + values[len(given) :]


def derived(job: Job, values: list[Value], alias: Node, name: str = "") -> Item:
    """A subquery, a CTE or a function."""
    name = alias.get("aliasname", name)
    columns = [
        Value(each.name, each.hidden, f"{quote(name)}.{quote(each.name)}" if name else "")
        if each.name
        else UNKNOWN
        for each in renamed(job, values, alias.get("colnames", []))
    ]
    return Item(name, columns)


def table_item(job: Job, node: Node) -> Item:
    name = relation_name(node)
    alias = node.get("alias", {})
    table = job.tables.get(name)
    if table is None:
        job.needs_fresh_tables = True
        return derived(job, [UNKNOWN], alias, name.name)
    own = [each.name for each in table.columns]
    aliases = words(alias.get("colnames", []))
    job.needs_fresh_tables |= bool(aliases)
    parts = (name.schema, name.name) if name.schema else (name.name,)
    relation = Relation(
        table,
        as_regclass(name.schema, name.name),
        (alias["aliasname"],) if alias else parts,
        dict(zip(own, aliases + own[len(aliases) :], strict=False)),
    )
    values = [
        Value(relation.names[c.name], Hidden.of(table, c), relation.column(c.name), relation, c)
        for c in table.columns
    ]
    return Item(relation.qualifier[-1], values, relation)


def joined(job: Job, join: Node, left: Item, right: Item) -> Item:
    """Before its alias, under which its ON clause is not read."""
    sides = [left, right]
    for index in _OPTIONAL_SIDES.get(join["jointype"], ()):
        for each in sides[index].named():
            if each.relation is not None:
                each.relation.is_optional = True
    both = left.values + right.values
    common = words(join.get("usingClause", []))
    if join.get("isNatural"):
        job.needs_fresh_tables = True
        if UNKNOWN in both and (hidden := first_hidden(both)):
            raise hidden.refuse("in a NATURAL JOIN with a function; use ON")
        on_right = {each.name for each in right.values}
        common = [each.name for each in left.values if each.name and each.name in on_right]
    if hidden := first_hidden(each for each in both if each.name in common):
        raise hidden.refuse("joined on")
    merged = [_merged(name, join["jointype"], sides) for name in common]
    rest = [each for each in both if each.name not in common]
    item = Item("", merged + rest, sides=sides, merges=bool(common))
    if alias := join.get("join_using_alias"):
        item.sides.append(Item(alias["aliasname"], merged))
    return item


def _merged(name: str, join_type: str, sides: list[Item]) -> Value:
    """COALESCE also gives it the type that the two sides have in common."""
    spelled = [next((e.sql for e in side.values if e.name == name), "") for side in sides]
    if join_type == "JOIN_RIGHT":
        spelled.reverse()
    return Value(name, sql=f"COALESCE({', '.join(spelled)})" if all(spelled) else "")


def under_alias(job: Job, join: Item, alias: Node) -> Item:
    """A masked column keeps its table, which the alias puts out of reach."""
    name = alias["aliasname"]
    values = [
        replace(each, sql=f"{quote(name)}.{quote(each.name)}") if each.name else UNKNOWN
        for each in renamed(job, join.values, alias.get("colnames", []))
    ]
    return Item(name, values)
