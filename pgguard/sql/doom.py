"""What a DROP, TRUNCATE or ALTER TABLE names to be destroyed, so that it can be copied first."""

from typing import Final

from pgguard.sql.facts import Doom, Doomed
from pgguard.sql.parser import Node, constant, unwrap, words
from pgguard.sql.statement_types import object_type

_KINDS: Final = {
    **dict.fromkeys(("TABLE", "VIEW", "MATVIEW", "SEQUENCE", "INDEX", "FOREIGN_TABLE"), "relation"),
    **dict.fromkeys(("FUNCTION", "PROCEDURE", "ROUTINE", "AGGREGATE"), "routine"),
    **dict.fromkeys(("TYPE", "DOMAIN"), "type"),
    "SCHEMA": "schema",
    "EXTENSION": "extension",
    "COLLATION": "collation",
}


def doom(node_type: str, node: Node) -> Doom | None:
    parts = [node]
    doomed: list[Doomed] = []
    if node_type == "TruncateStmt":
        tables = [each["RangeVar"] for each in node["relations"]]
        doomed = [Doomed("truncate", "relation", _relation(t), "", "inh" in t) for t in tables]
    elif node_type == "DropOwnedStmt":
        roles = [each["RoleSpec"].get("rolename", "") for each in node["roles"]]
        doomed = [Doomed("drop", "role", _quoted([role]) if role else "") for role in roles]
    elif node_type == "DropStmt" and object_type(node) in _KINDS and "concurrent" not in node:
        doomed = [_dropped(_KINDS[object_type(node)], each) for each in node["objects"]]
    elif node_type == "AlterTableStmt" and object_type(node) == "TABLE":
        parts = [each["AlterTableCmd"] for each in node["cmds"]]
        doomed = [each for part in parts if (each := _altered(node["relation"], part))]
    if not doomed:
        return None
    cascades = any(part.get("behavior") == "DROP_CASCADE" for part in parts)
    return Doom(tuple(doomed), cascades, "restart_seqs" in node)


def _dropped(kind: str, wrapped: Node) -> Doomed:
    form, named = unwrap(wrapped)
    parts = words([wrapped] if form == "String" else named[_NAME_FIELDS[form]])
    if kind in ("routine", "extension"):
        return Doomed("drop", kind, parts[-2] if len(parts) > 1 else "", parts[-1])
    return Doomed("drop", kind, _quoted(parts))


_NAME_FIELDS: Final = {"List": "items", "TypeName": "names", "ObjectWithArgs": "objname"}


def _altered(table: Node, change: Node) -> Doomed | None:
    name, descends = _relation(table), "inh" in table
    if change["subtype"] == "AT_DropConstraint":
        return Doomed("drop", "constraint", name, change["name"])
    if change["subtype"] == "AT_DropColumn":
        return Doomed("drop", "column", name, change["name"], descends)
    if change["subtype"] != "AT_AlterColumnType":
        return None
    column = change["def"]["ColumnDef"]
    new = column["typeName"]
    modifiers = [constant(each) or "" for each in new.get("typmods", [])]
    is_simple = all(each.isascii() and each.isdigit() and len(each) < 10 for each in modifiers)
    if "arrayBounds" in new or not is_simple or not _only_casts(column, change["name"]):
        return Doomed("retype", "column", name, change["name"], descends)
    target, numbers = _quoted(words(new["names"])), tuple([int(each) for each in modifiers])
    return Doomed("retype", "column", name, change["name"], descends, target, numbers)


def _only_casts(column: Node, name: str) -> bool:
    """With no USING, or with Django's, which casts the column to its new type."""
    if "raw_default" not in column:
        return True
    cast = column["raw_default"].get("TypeCast", {})
    fields = cast.get("arg", {}).get("ColumnRef", {}).get("fields", [])
    if words(fields) != [name]:
        return False
    casts_to, new = cast["typeName"], column["typeName"]
    is_plain = not {"typmods", "arrayBounds"} & {*casts_to, *new}
    return is_plain and words(casts_to["names"]) == words(new["names"])


def _relation(table: Node) -> str:
    return _quoted([table[part] for part in ("schemaname", "relname") if part in table])


def _quoted(parts: list[str]) -> str:
    return ".".join(['"' + part.replace('"', '""') + '"' for part in parts[-2:]])
