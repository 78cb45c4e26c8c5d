"""What a role's privileges let it do, whatever the policy says."""

from pgguard.doctor.children import CHILD_MORE_OPEN, CHILD_QUERY
from pgguard.doctor.findings import (
    CALLABLE,
    FUNCTIONS,
    IS_TABLE,
    REACH,
    RELATIONS,
    USER_SCHEMA,
    WRITABLE,
    Ailment,
    Connection,
    Finding,
    Grade,
    column,
)

SIGNATURE = "p.oid::regprocedure::text"

SUPERUSER = Ailment(
    Grade.CRITICAL,
    "superuser",
    "The role is, or can become, a superuser. It can run programs on the server and get round "
    "every rule, so its other privileges are not listed.",
    "Give the agent a role of its own: CREATE ROLE ... LOGIN, with only the grants that it needs.",
)

# Each query lists the objects that have the ailment.
EXAMINATIONS = {
    Ailment(
        Grade.CRITICAL,
        "server_files",
        "The role can read or write the server's files, or run programs there. No rollback undoes "
        "that.",
        "REVOKE each role, or EXECUTE on each function, FROM {role}.",
    ): f"""
        SELECT rolname FROM me WHERE rolname IN
            ('pg_read_server_files', 'pg_write_server_files', 'pg_execute_server_program')
        UNION ALL
        SELECT {SIGNATURE} FROM {FUNCTIONS} WHERE n.nspname = 'pg_catalog' AND p.proname IN
            ('pg_read_file', 'pg_read_binary_file', 'pg_file_write', 'lo_import', 'lo_export')
            AND {CALLABLE}
    """,
    Ailment(
        Grade.CRITICAL,
        "dblink",
        "dblink runs SQL on a connection of its own, which pgguard does not see and which commits "
        "by itself.",
        "DROP EXTENSION dblink, or move it to a schema on which {role} has no USAGE.",
    ): f"""
        SELECT format('%I.%I', n.nspname, p.proname) FROM {FUNCTIONS}
        WHERE p.probin ~ 'dblink$' AND p.prosrc IN ('dblink_exec', 'dblink_record') AND {CALLABLE}
    """,
    Ailment(
        Grade.CRITICAL,
        "bypassrls",
        "The role ignores row-level security, and pgguard has no rules about rows.",
        "ALTER ROLE ... NOBYPASSRLS, or revoke the membership from {role}.",
    ): "SELECT quote_ident(rolname) FROM me WHERE rolbypassrls",
    Ailment(
        Grade.CRITICAL,
        "createrole",
        "The role can create logins, which may get another profile. Before Postgres 16 it can also "
        "grant itself any role but a superuser.",
        "ALTER ROLE ... NOCREATEROLE, or revoke the membership from {role}.",
    ): "SELECT quote_ident(rolname) FROM me WHERE rolcreaterole",
    Ailment(
        Grade.CRITICAL,
        "ledger_writable",
        "The role can change the ledger directly, so it can erase or forge the record of a key.",
        "Run `pgguard ledger install` as a role that agents cannot become, and leave {role} no "
        "privilege on the ledger's tables (pg_write_all_data gives one).",
    ): f"""
        SELECT c.oid::regclass::text FROM {RELATIONS} WHERE n.nspname = 'pgguard' AND {IS_TABLE}
            AND ({WRITABLE} OR EXISTS (SELECT FROM me WHERE me.oid IN (c.relowner, n.nspowner)))
    """,
    CHILD_MORE_OPEN: CHILD_QUERY,
    Ailment(
        Grade.WARNING,
        "replication",
        "The role can read every change in the database through a replication slot.",
        "ALTER ROLE ... NOREPLICATION, or revoke the membership from {role}.",
    ): "SELECT quote_ident(rolname) FROM me WHERE rolreplication",
    Ailment(
        Grade.WARNING,
        "broad_roles",
        "The role belongs to built-in roles that reach every table, or other roles' sessions.",
        "REVOKE each FROM {role}, and grant the tables that it needs one by one.",
    ): """
        SELECT rolname FROM me WHERE rolname IN
            ('pg_read_all_data', 'pg_write_all_data', 'pg_signal_backend', 'pg_read_all_stats')
    """,
    Ailment(
        Grade.WARNING,
        "ownership",
        "An owner can drop or alter an object, disable its triggers and ignore its row-level "
        "security. Only a migration runner needs that.",
        "REASSIGN OWNED BY {role} TO another role, then GRANT what the agent needs.",
    ): f"""
        SELECT c.oid::regclass::text FROM {RELATIONS}
        WHERE {USER_SCHEMA} AND {IS_TABLE} AND c.relowner IN (SELECT oid FROM me)
        UNION ALL
        SELECT format('schema %I', n.nspname) FROM pg_namespace n
        WHERE {USER_SCHEMA} AND n.nspowner IN (SELECT oid FROM me)
        UNION ALL
        SELECT format('database %I', datname) FROM pg_database
        WHERE datname = current_database() AND datdba IN (SELECT oid FROM me)
    """,
    Ailment(
        Grade.WARNING,
        "security_definer",
        "These functions run with their owner's privileges, and pgguard does not see inside them.",
        "Review each, or REVOKE EXECUTE ON FUNCTION ... FROM PUBLIC, {role}.",
    ): f"""
        SELECT {SIGNATURE} FROM {FUNCTIONS} WHERE {USER_SCHEMA} AND p.prosecdef AND {CALLABLE}
            AND p.prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype)
    """,
    Ailment(
        Grade.WARNING,
        "foreign_writes",
        "A write to a foreign table commits on another server, and not atomically with this one.",
        "REVOKE INSERT, UPDATE, DELETE, TRUNCATE ON each FROM {role}.",
    ): f"SELECT c.oid::regclass::text FROM {RELATIONS} WHERE c.relkind = 'f' AND {WRITABLE}",
    Ailment(
        Grade.WARNING,
        "shadowed_builtin",
        "These volatile functions have the name of a built-in. pgguard may take a call with no "
        "schema for the harmless built-in, and miss a write.",
        "Rename each, or mark it STABLE if it changes nothing.",
    ): f"""
        SELECT {SIGNATURE} FROM {FUNCTIONS} WHERE {USER_SCHEMA} AND p.provolatile = 'v'
            AND p.proname IN
                (SELECT proname FROM pg_proc WHERE pronamespace = 'pg_catalog'::regnamespace)
            AND p.prolang NOT IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal'))
            AND {CALLABLE}
    """,
    Ailment(
        Grade.NOTE,
        "can_create",
        "The role can create functions and views here, and pgguard does not see inside those.",
        'REVOKE CREATE ON SCHEMA ... FROM PUBLIC, {role}, or leave "ddl" out of allow.',
    ): f"""
        SELECT quote_ident(n.nspname) FROM pg_namespace n WHERE {USER_SCHEMA}
            AND EXISTS (SELECT FROM me WHERE has_schema_privilege(me.oid, n.oid, 'CREATE'))
    """,
    Ailment(
        Grade.NOTE,
        "writable_tables",
        "The role's privileges let it change these tables.",
        "REVOKE INSERT, UPDATE, DELETE, TRUNCATE FROM {role} on those that it need not change.",
    ): f"""
        SELECT c.oid::regclass::text FROM {RELATIONS}
        WHERE {USER_SCHEMA} AND {IS_TABLE} AND {WRITABLE}
    """,
}


def examine_role(connection: Connection, role: str) -> list[Finding]:
    superusers = column(connection, f"{REACH} SELECT quote_ident(rolname) FROM me WHERE rolsuper")
    if superusers:
        return SUPERUSER.among(superusers, role)
    return [
        finding
        for ailment, query in EXAMINATIONS.items()
        for finding in ailment.among(column(connection, f"{REACH} {query}"), role)
    ]
