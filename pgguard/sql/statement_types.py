"""Every type of statement that the parser has, with its usual kind and its command."""

from typing import Final

from pgguard.sql.facts import Kind
from pgguard.sql.parser import Node

# In a command, {} stands for the type of object that the statement names.
_COMMANDS: Final = {
    Kind.READ: {
        "CopyStmt": "COPY",
        "DeclareCursorStmt": "DECLARE CURSOR",
        "ExplainStmt": "EXPLAIN",
        "FetchStmt": "FETCH",
        "LockStmt": "LOCK TABLE",
        "SelectStmt": "SELECT",
        "VariableShowStmt": "SHOW",
    },
    Kind.WRITE: {
        "CallStmt": "CALL",
        "DeleteStmt": "DELETE",
        "DoStmt": "DO",
        "ExecuteStmt": "EXECUTE",
        "InsertStmt": "INSERT",
        "MergeStmt": "MERGE",
        "NotifyStmt": "NOTIFY",
        "UpdateStmt": "UPDATE",
    },
    Kind.TRANSACTION: {"TransactionStmt": "BEGIN"},
    Kind.SESSION: {
        "ClosePortalStmt": "CLOSE",
        "ConstraintsSetStmt": "SET CONSTRAINTS",
        "DeallocateStmt": "DEALLOCATE",
        "DiscardStmt": "DISCARD",
        "ListenStmt": "LISTEN",
        "PrepareStmt": "PREPARE",
        "UnlistenStmt": "UNLISTEN",
        "VariableSetStmt": "SET",
    },
    Kind.MAINTENANCE: {
        "CreateTableSpaceStmt": "CREATE TABLESPACE",
        "CreatedbStmt": "CREATE DATABASE",
        "DropTableSpaceStmt": "DROP TABLESPACE",
        "DropdbStmt": "DROP DATABASE",
    },
    Kind.DDL: {
        "AlterCollationStmt": "ALTER COLLATION",
        "AlterDomainStmt": "ALTER DOMAIN",
        "AlterEnumStmt": "ALTER TYPE",
        "AlterExtensionContentsStmt": "ALTER EXTENSION",
        "AlterExtensionStmt": "ALTER EXTENSION",
        "AlterFunctionStmt": "ALTER {}",
        "AlterObjectDependsStmt": "ALTER {}",
        "AlterObjectSchemaStmt": "ALTER {}",
        "AlterOpFamilyStmt": "ALTER OPERATOR FAMILY",
        "AlterOperatorStmt": "ALTER OPERATOR",
        "AlterSeqStmt": "ALTER SEQUENCE",
        "AlterStatsStmt": "ALTER STATISTICS",
        "AlterTSConfigurationStmt": "ALTER TEXT SEARCH CONFIGURATION",
        "AlterTSDictionaryStmt": "ALTER TEXT SEARCH DICTIONARY",
        "AlterTableMoveAllStmt": "ALTER {} ALL IN TABLESPACE",
        "AlterTableStmt": "ALTER {}",
        "AlterTypeStmt": "ALTER TYPE",
        "ClusterStmt": "CLUSTER",
        "CommentStmt": "COMMENT",
        "CompositeTypeStmt": "CREATE TYPE",
        "CreateAmStmt": "CREATE ACCESS METHOD",
        "CreateCastStmt": "CREATE CAST",
        "CreateConversionStmt": "CREATE CONVERSION",
        "CreateDomainStmt": "CREATE DOMAIN",
        "CreateEnumStmt": "CREATE TYPE",
        "CreateExtensionStmt": "CREATE EXTENSION",
        "CreateForeignTableStmt": "CREATE FOREIGN TABLE",
        "CreateFunctionStmt": "CREATE FUNCTION",
        "CreateOpClassStmt": "CREATE OPERATOR CLASS",
        "CreateOpFamilyStmt": "CREATE OPERATOR FAMILY",
        "CreateRangeStmt": "CREATE TYPE",
        "CreateSchemaStmt": "CREATE SCHEMA",
        "CreateSeqStmt": "CREATE SEQUENCE",
        "CreateStatsStmt": "CREATE STATISTICS",
        "CreateStmt": "CREATE TABLE",
        "CreateTableAsStmt": "CREATE {} AS",
        "CreateTransformStmt": "CREATE TRANSFORM",
        "CreateTrigStmt": "CREATE TRIGGER",
        "DefineStmt": "CREATE {}",
        "DropStmt": "DROP {}",
        "ImportForeignSchemaStmt": "IMPORT FOREIGN SCHEMA",
        "IndexStmt": "CREATE INDEX",
        "RefreshMatViewStmt": "REFRESH MATERIALIZED VIEW",
        "ReindexStmt": "REINDEX",
        "RenameStmt": "ALTER {}",
        "RuleStmt": "CREATE RULE",
        "TruncateStmt": "TRUNCATE",
        "VacuumStmt": "ANALYZE",
        "ViewStmt": "CREATE VIEW",
    },
    Kind.ADMIN: {
        "AlterDatabaseRefreshCollStmt": "ALTER DATABASE",
        "AlterDatabaseSetStmt": "ALTER DATABASE",
        "AlterDatabaseStmt": "ALTER DATABASE",
        "AlterDefaultPrivilegesStmt": "ALTER DEFAULT PRIVILEGES",
        "AlterEventTrigStmt": "ALTER EVENT TRIGGER",
        "AlterFdwStmt": "ALTER FOREIGN DATA WRAPPER",
        "AlterForeignServerStmt": "ALTER SERVER",
        "AlterOwnerStmt": "ALTER {}",
        "AlterPolicyStmt": "ALTER POLICY",
        "AlterPublicationStmt": "ALTER PUBLICATION",
        "AlterRoleSetStmt": "ALTER ROLE",
        "AlterRoleStmt": "ALTER ROLE",
        "AlterSubscriptionStmt": "ALTER SUBSCRIPTION",
        "AlterSystemStmt": "ALTER SYSTEM",
        "AlterTableSpaceOptionsStmt": "ALTER TABLESPACE",
        "AlterUserMappingStmt": "ALTER USER MAPPING",
        "CheckPointStmt": "CHECKPOINT",
        "CreateEventTrigStmt": "CREATE EVENT TRIGGER",
        "CreateFdwStmt": "CREATE FOREIGN DATA WRAPPER",
        "CreateForeignServerStmt": "CREATE SERVER",
        "CreatePLangStmt": "CREATE LANGUAGE",
        "CreatePolicyStmt": "CREATE POLICY",
        "CreatePublicationStmt": "CREATE PUBLICATION",
        "CreateRoleStmt": "CREATE ROLE",
        "CreateSubscriptionStmt": "CREATE SUBSCRIPTION",
        "CreateUserMappingStmt": "CREATE USER MAPPING",
        "DropOwnedStmt": "DROP OWNED",
        "DropRoleStmt": "DROP ROLE",
        "DropSubscriptionStmt": "DROP SUBSCRIPTION",
        "DropUserMappingStmt": "DROP USER MAPPING",
        "GrantRoleStmt": "GRANT",
        "GrantStmt": "GRANT",
        "LoadStmt": "LOAD",
        "ReassignOwnedStmt": "REASSIGN OWNED",
        "SecLabelStmt": "SECURITY LABEL",
    },
}
STATEMENT_TYPES: Final = {
    node_type: (kind, command)
    for kind, commands in _COMMANDS.items()
    for node_type, command in commands.items()
}

_OBJECT_FIELDS: Final = ("removeType", "renameType", "objectType", "objtype", "kind")
_OBJECT_WORDS: Final = {
    "ATTRIBUTE": "TYPE",
    "COLUMN": "TABLE",
    "DOMCONSTRAINT": "DOMAIN",
    "FDW": "FOREIGN DATA WRAPPER",
    "FOREIGN_SERVER": "SERVER",
    "LARGEOBJECT": "LARGE OBJECT",
    "MATVIEW": "MATERIALIZED VIEW",
    "OPCLASS": "OPERATOR CLASS",
    "OPFAMILY": "OPERATOR FAMILY",
    "STATISTIC_EXT": "STATISTICS",
    "TABCONSTRAINT": "TABLE",
    "TSCONFIGURATION": "TEXT SEARCH CONFIGURATION",
    "TSDICTIONARY": "TEXT SEARCH DICTIONARY",
    "TSPARSER": "TEXT SEARCH PARSER",
    "TSTEMPLATE": "TEXT SEARCH TEMPLATE",
}


def object_type(node: Node) -> str:
    """The parser's name for the type of object that a statement is about, such as MATVIEW."""
    for field in _OBJECT_FIELDS:
        value = node.get(field)
        if isinstance(value, str) and value.startswith("OBJECT_"):
            return value.removeprefix("OBJECT_")
    return ""


def kind_and_command(node_type: str, node: Node) -> tuple[Kind, str]:
    kind, command = STATEMENT_TYPES.get(node_type, (Kind.ADMIN, "UNKNOWN"))
    if "{}" in command:
        about = object_type(node)
        command = command.replace("{}", _OBJECT_WORDS.get(about, about.replace("_", " ")))
    return kind, command
