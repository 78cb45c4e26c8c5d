"""What a definition destroys, and whether it can reshape more than it names."""

import re
from typing import Final

from pgguard.sql.facts import ANY_COLUMN, Sweep
from pgguard.sql.parser import Node, is_on, options, qualified, relation_name, words
from pgguard.sql.statement_types import object_type

_NAMES_SHOWN: Final = 3
_RESTRUCTURING_WORD: Final = re.compile(
    r"\b(?:alter|cluster|drop|execute|refresh|truncate)\b|\bcreate\b[^;]{0,200}\breplace\b",
    re.IGNORECASE,
)
_TRUNCATING_WORD: Final = re.compile(r"\b(?:truncate|execute|perform|call)\b", re.IGNORECASE)
_RECOMPUTING_WORD: Final = re.compile(r"\b(?:using|execute|perform|call)\b", re.IGNORECASE)
_RECOMPUTING: Final = re.compile(
    r"\balter\s+(?:column\s+)?(\w{1,63})\s+(?:set\s+data\s+)?type\s"
    r"[\w .]{1,99}(?:\([\d, ]+\))?\s*\busing\b",
    re.IGNORECASE | re.ASCII,
)
_JOURNAL_TRIGGER: Final = re.compile("pgguard_journal(_[0-9a-f]{13})?")
_ALWAYS_RESTRUCTURING: Final = frozenset(
    (
        "AlterExtensionStmt",
        "AlterFunctionStmt",
        "AlterOperatorStmt",
        "AlterTableMoveAllStmt",
        "DropOwnedStmt",
        "DropdbStmt",
    )
)
# To drop, rename or move one of these changes what the names in other statements stand for.
_NAMED_BY_OTHERS: Final = frozenset(
    ("AGGREGATE", "CAST", "EXTENSION", "FUNCTION", "OPERATOR", "PROCEDURE", "ROUTINE", "SCHEMA")
)
_COLUMN_LOSSES: Final = {
    "AT_DropColumn": "drops column",
    "AT_AlterColumnType": "changes the type of column",
}
_PROTECTION_LOSSES: Final = {
    "AT_DisableRowSecurity": "disables row security on",
    "AT_NoForceRowSecurity": "stops forcing row security on",
}
_DROPPED: Final = {"TABLE": "drops table", "MATVIEW": "drops materialized view"}


def destroys(node_type: str, node: Node) -> str:
    """Such as "drops table orders"; empty when the text shows no loss."""
    if node_type == "TruncateStmt":
        tables = [str(relation_name(each["RangeVar"])) for each in node["relations"]]
        return _listed("truncates table", tables)
    if node_type == "DropdbStmt":
        return f"drops database {node['dbname']}"
    if node_type == "DropOwnedStmt":
        return "drops all that a role owns"
    about = object_type(node)
    if node_type == "DropStmt" and about == "SCHEMA":
        return _listed("drops schema", words(node["objects"]))
    if node_type == "DropStmt" and about == "TRIGGER":
        *table, trigger = words(node["objects"][0]["List"]["items"])
        is_ours = _JOURNAL_TRIGGER.fullmatch(trigger) is not None
        return f"stops the journal of {qualified(table)}" if is_ours else ""
    if node_type == "DropStmt" and about in _DROPPED:
        tables = [str(qualified(words(each["List"]["items"]))) for each in node["objects"]]
        return _listed(_DROPPED[about], tables)
    # A composite type's attribute is a column of every value of that type.
    if node_type == "AlterTableStmt" and about in ("TABLE", "TYPE"):
        return _lost_columns(node)
    return ""


def _lost_columns(node: Node) -> str:
    table = relation_name(node["relation"])
    lost: dict[str, list[str]] = {}
    for each in node["cmds"]:
        change = each["AlterTableCmd"]
        if verb := _COLUMN_LOSSES.get(change["subtype"]):
            lost.setdefault(verb, []).append(f"{table}.{change['name']}")
        elif verb := _PROTECTION_LOSSES.get(change["subtype"]):
            lost[verb] = [str(table)]
    return " and ".join([_listed(verb, columns) for verb, columns in lost.items()])


def _listed(verb: str, names: list[str]) -> str:
    plural = "s" if len(names) > 1 else ""
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return f"{verb}{plural} {', '.join(names[:_NAMES_SHOWN])}{more}"


def truncations(node: Node) -> tuple[Sweep, ...]:
    tables = [each["RangeVar"] for each in node["relations"]]
    return tuple([Sweep("truncate", relation_name(each), (), "inh" in each) for each in tables])


def may_truncate(node_type: str, node: Node) -> bool:
    return node_type == "DoStmt" and _may_say(node, _TRUNCATING_WORD)


def recomputes(node_type: str, node: Node) -> tuple[str, ...]:
    if node_type == "DoStmt":
        return _recomputed_in(node) if _may_say(node, _RECOMPUTING_WORD) else ()
    changes = [each["AlterTableCmd"] for each in node.get("cmds", [])]
    retypings = [each for each in changes if each["subtype"] == "AT_AlterColumnType"]
    return tuple([each["name"] for each in retypings if "raw_default" in each["def"]["ColumnDef"]])


def _recomputed_in(do: Node) -> tuple[str, ...]:
    """Their names, if each USING in the block plainly belongs to a change of type."""
    body = options(do["args"]).get("as", "")
    names = [name.lower() for name in _RECOMPUTING.findall(body)]
    is_plain = names and len(names) == len(_RECOMPUTING_WORD.findall(body))
    return tuple(names) if is_plain else (ANY_COLUMN,)


def _may_say(do: Node, word: re.Pattern[str]) -> bool:
    block = options(do["args"])
    return block.get("language", "plpgsql") != "plpgsql" or bool(word.search(block.get("as", "")))


def restructures(node_type: str, node: Node) -> bool:
    if node_type in _ALWAYS_RESTRUCTURING:
        return True
    if node_type == "DoStmt":
        return _may_say(node, _RESTRUCTURING_WORD)
    if node_type in ("CreateFunctionStmt", "DefineStmt"):
        return "replace" in node
    if node_type == "AlterEnumStmt":
        return "oldVal" in node  # RENAME VALUE changes what every row with that value holds
    if node_type == "VacuumStmt":
        return "rels" not in node and is_on(node.get("options", []), "full")
    if node_type == "ClusterStmt":
        return "relation" not in node
    if node_type == "AlterTableStmt":
        return any(_cascades(each["AlterTableCmd"]) for each in node["cmds"])
    if node_type in ("DropStmt", "RenameStmt", "AlterObjectSchemaStmt", "TruncateStmt"):
        return _cascades(node) or object_type(node) in _NAMED_BY_OTHERS
    return False


def _cascades(node: Node) -> bool:
    return node.get("behavior") == "DROP_CASCADE"
