"""The facts of statements that define or administer things: ddl, admin and maintenance."""

from typing import Final

from pgguard.sql.copying import replace
from pgguard.sql.destruction import destroys, recomputes, restructures, truncations
from pgguard.sql.doom import doom
from pgguard.sql.facts import Kind, Name, Statement
from pgguard.sql.parser import Node, is_on, options, qualified, relation_name, unwrap, words
from pgguard.sql.statement_types import object_type

_RELATIONS: Final = frozenset(("TABLE", "VIEW", "MATVIEW", "FOREIGN_TABLE", "SEQUENCE", "INDEX"))
# Their dotted names are a table's name and one more part.
_TABLE_PARTS: Final = frozenset(("COLUMN", "TABCONSTRAINT", "TRIGGER", "RULE", "POLICY"))
_ROUTINES: Final = frozenset(("FUNCTION", "PROCEDURE", "ROUTINE", "AGGREGATE"))
# To drop or rename one of these is `admin`, as it is to create one.
_ADMIN_OBJECTS: Final = frozenset(
    (
        "DATABASE",
        "EVENT_TRIGGER",
        "FDW",
        "FOREIGN_SERVER",
        "LANGUAGE",
        "POLICY",
        "PUBLICATION",
        "ROLE",
        "SUBSCRIPTION",
        "TABLESPACE",
    )
)
_ADMIN_TABLE_CHANGES: Final = frozenset(
    (
        "AT_ChangeOwner",
        "AT_DisableRowSecurity",
        "AT_EnableRowSecurity",
        "AT_ForceRowSecurity",
        "AT_NoForceRowSecurity",
    )
)
# They hold code, give a function or table another name, or reach tables that they do not name.
_ALWAYS_HIDING: Final = frozenset(
    (
        "AlterExtensionStmt",
        "AlterOpFamilyStmt",
        "AlterSubscriptionStmt",
        "AlterTableMoveAllStmt",
        "CreateCastStmt",
        "CreateEventTrigStmt",
        "CreateExtensionStmt",
        "CreateForeignTableStmt",
        "CreateFunctionStmt",
        "CreateOpClassStmt",
        "CreatePLangStmt",
        "CreateSubscriptionStmt",
        "CreateTransformStmt",
        "CreateTrigStmt",
        "CreatedbStmt",
        "DropOwnedStmt",
        "DropdbStmt",
        "ImportForeignSchemaStmt",
        "LoadStmt",
        "ReassignOwnedStmt",
        "RuleStmt",
    )
)


def describe_definition(statement: Statement, node_type: str, node: Node) -> Statement:
    standalone = statement.kind is Kind.MAINTENANCE or _is_standalone(node_type, node)
    command = _command(statement.command, node_type, node)
    targets = _targets(node_type, node)
    return replace(
        statement,
        kind=_kind(statement.kind, node_type, node, standalone),
        command=command,
        standalone=standalone,
        truncates=node_type == "TruncateStmt",
        restructures=restructures(node_type, node),
        destroys=destroys(node_type, node),
        doom=doom(node_type, node),
        recomputes=recomputes(node_type, node),
        sweeps=truncations(node) if node_type == "TruncateStmt" else statement.sweeps,
        hides_sql=_hides_sql(command, node_type, node) or statement.hides_sql,
        tables=tuple(dict.fromkeys((*targets, *statement.tables, *_other_tables(node_type, node)))),
        targets=tuple(dict.fromkeys((*targets, *statement.targets))),
    )


def _table_changes(node: Node) -> list[Node]:
    return [change["AlterTableCmd"] for change in node.get("cmds", [])]


def _kind(usual: Kind, node_type: str, node: Node, standalone: bool) -> Kind:
    if standalone:
        return usual if usual is Kind.ADMIN and "dbname" not in node else Kind.MAINTENANCE
    if node_type in ("DropStmt", "RenameStmt") and object_type(node) in _ADMIN_OBJECTS:
        return Kind.ADMIN
    if any(change["subtype"] in _ADMIN_TABLE_CHANGES for change in _table_changes(node)):
        return Kind.ADMIN
    if any("GrantStmt" in element for element in node.get("schemaElts", [])):
        return Kind.ADMIN
    return usual


def _command(usual: str, node_type: str, node: Node) -> str:
    if node.get("is_vacuumcmd"):
        return "VACUUM"
    if node.get("is_procedure"):
        return "CREATE PROCEDURE"
    if node_type in ("GrantStmt", "GrantRoleStmt") and not node.get("is_grant"):
        return "REVOKE"
    return usual


def _is_standalone(node_type: str, node: Node) -> bool:
    """Whether the server calls PreventInTransactionBlock, as far as the text tells."""
    if node_type in ("IndexStmt", "DropStmt"):
        return "concurrent" in node
    if node_type == "VacuumStmt":
        return "is_vacuumcmd" in node
    if node_type == "ClusterStmt":
        return "relation" not in node
    if node_type == "ReindexStmt":
        return "relation" not in node or is_on(node.get("params", []), "concurrently")
    if node_type == "AlterTableStmt":
        definitions = [change.get("def", {}) for change in _table_changes(node)]
        return any("concurrent" in each.get("PartitionCmd", {}) for each in definitions)
    chosen = node.get("options", [])
    if node_type == "AlterDatabaseStmt":
        return "tablespace" in options(chosen)
    if node_type == "CreateSubscriptionStmt":
        return is_on(chosen, "create_slot", is_on(chosen, "connect", True))
    if node_type == "AlterSubscriptionStmt":
        if node["kind"].endswith(("_PUBLICATION", "_REFRESH")):
            return is_on(chosen, "refresh", True)
        return "failover" in options(chosen) or not is_on(chosen, "two_phase", True)
    return node_type in ("AlterSystemStmt", "DropSubscriptionStmt")


def _hides_sql(command: str, node_type: str, node: Node) -> str:
    about = object_type(node)
    if node_type in _ALWAYS_HIDING:
        return command
    if node_type in ("DropStmt", "TruncateStmt") and node["behavior"] == "DROP_CASCADE":
        return f"{command} ... CASCADE"
    if node_type == "GrantStmt" and node["targtype"] == "ACL_TARGET_ALL_IN_SCHEMA":
        return f"{command} ... IN SCHEMA"
    if node_type == "DropStmt":
        hides = about in ("SCHEMA", "EXTENSION")
    elif node_type in ("RenameStmt", "AlterObjectSchemaStmt"):
        hides = about in ("SCHEMA", "EXTENSION") or about in _ROUTINES
    elif node_type == "DefineStmt":
        hides = about != "COLLATION"
    elif node_type == "VacuumStmt":
        hides = "rels" not in node
    elif node_type in ("ClusterStmt", "ReindexStmt"):
        hides = "relation" not in node
    elif node_type == "AlterTableStmt":
        hides = any(change["subtype"] == "AT_GenericOptions" for change in _table_changes(node))
    else:
        published = [each["PublicationObjSpec"] for each in node.get("pubobjects", [])]
        hides = (
            "for_all_tables" in node
            or "schemaElts" in node
            or any("pubtable" not in each for each in published)
        )
    return command if hides else ""


def _targets(node_type: str, node: Node) -> list[Name]:
    """The relations that the statement is about."""
    holder: Node = node.get("base") or node.get("into") or node
    fields = ("relation", "rel", "view", "sequence", "table")
    relations = [holder[field] for field in fields if field in holder]
    if node_type == "TruncateStmt":
        relations += [each["RangeVar"] for each in node["relations"]]
    relations += [each["VacuumRelation"]["relation"] for each in node.get("rels", [])]
    names = [relation_name(relation) for relation in relations]
    about = object_type(node)
    if about in _RELATIONS or about in _TABLE_PARTS:
        for each in node.get("objects", [node.get("object", {})]):
            form, named = unwrap(each)
            if form == "RangeVar":
                names.append(relation_name(named))
            elif form == "List":
                parts = words(named["items"])
                names += _table_of(parts) if about in _TABLE_PARTS else [qualified(parts)]
    return names


def _table_of(column: list[str]) -> list[Name]:
    return [qualified(column[:-1])] if len(column) > 1 else []


def _other_tables(node_type: str, node: Node) -> list[Name]:
    """Names that the tree holds as bare words: a relation's new name, and a sequence's owner."""
    if "relation" in node and object_type(node) in _RELATIONS:
        old = relation_name(node["relation"])
        return [Name(node.get("newschema", old.schema), node.get("newname", old.name))]
    if node_type in ("CreateSeqStmt", "AlterSeqStmt"):
        for option in node.get("options", []):
            if option["DefElem"]["defname"] == "owned_by":
                return _table_of(words(option["DefElem"]["arg"]["List"]["items"]))
    return []
