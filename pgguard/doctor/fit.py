"""Where a profile and a real database disagree."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import psycopg

from pgguard.doctor.findings import (
    FUNCTIONS,
    IS_TABLE,
    REACH,
    READABLE,
    RELATIONS,
    USER_SCHEMA,
    WRITABLE,
    Ailment,
    Connection,
    Finding,
    Grade,
    column,
)
from pgguard.doctor.journal import unsummable
from pgguard.policy.decide.name_rules import NameRules
from pgguard.policy.decide.own_path import OWN_PATH_QUERY, hidden_schemas, line_to_write, own_path
from pgguard.policy.file.model import Profile
from pgguard.policy.file.patterns import QualifiedGlobs, denying
from pgguard.sql.facts import Name

OBSERVING = Ailment(
    Grade.WARNING,
    "observe_mode",
    "The profile only observes, so none of its rules holds.",
    'Set mode = "enforce" once the observed refusals look right.',
)
CHECK_TABLE_MISSING = Ailment(
    Grade.CRITICAL,
    "check_table_missing",
    "A check lists something that is not a local table of this database, so it guards nothing.",
    "Correct the name in the check's tables. For a view, list the tables behind it.",
)
CHECK_QUERY_BROKEN = Ailment(
    Grade.CRITICAL,
    "check_query_broken",
    "These checks cannot run as this role, so the writes that they guard will all fail.",
    "Correct the query, or GRANT SELECT on its tables TO {role}.",
)
CONSERVES_BROKEN = Ailment(
    Grade.CRITICAL,
    "conserves_broken",
    "These checks cannot add up their column as this role, so changes to these tables will fail.",
    "Correct the column, run `pgguard journal watch`, or GRANT SELECT on the column TO {role}.",
)
COUNTS_OFF = Ailment(
    Grade.CRITICAL,
    "track_counts_off",
    "Checks, caps and approvals rely on the server's counts of changed rows, which are off.",
    "ALTER ROLE {role} SET track_counts = on.",
)
MATCHES_NOTHING = Ailment(
    Grade.WARNING,
    "matches_nothing",
    "These entries match nothing in this database. A misspelt denial protects nothing.",
    "Correct or remove each, unless it is meant for another database or a future object.",
)
SCHEMA_UNUSABLE = Ailment(
    Grade.WARNING,
    "search_path_unusable",
    "These schemas of search_path do not exist, or the role may not use them. Postgres skips them.",
    "Correct each name, or GRANT USAGE on the schema TO {role}.",
)
NO_TEMPORARY = Ailment(
    Grade.WARNING,
    "temporary_not_granted",
    "The profile admits temporary objects, but the role may not create them in this database.",
    "GRANT TEMPORARY on the database TO {role}.",
)
SETS_OFF_MORE = Ailment(
    Grade.WARNING,
    "autocommit_table_reaches_further",
    "A lone write to these autocommit_tables can change other tables, by a view, rule, trigger or "
    "cascade.",
    "Narrow autocommit_tables to the framework's own tables.",
)
POLICY_ONLY = Ailment(
    Grade.WARNING,
    "guarded_by_policy_only",
    "The profile forbids using or changing these tables, but the role's privileges permit it. A "
    "function, a trigger or a direct connection gets past the profile.",
    "REVOKE those privileges FROM PUBLIC, {role}.",
)
EXPOSED = Ailment(
    Grade.CRITICAL,
    "denied_table_exposed",
    "The profile permits a view, partition or parent through which a denied table can be read.",
    "Add each to deny_tables, or REVOKE ALL on it FROM {role}.",
)

RELATION_QUERY = f"""
    {REACH} SELECT c.oid, n.nspname, c.relname, c.relkind, {USER_SCHEMA} AND {IS_TABLE},
        {READABLE}, {WRITABLE}
    FROM {RELATIONS} WHERE {IS_TABLE} OR c.relkind = 'S'
"""
# Pairs of relations in which the second shows rows of the first.
VIEW_QUERY = """
    SELECT d.refobjid, r.ev_class FROM pg_depend d JOIN pg_rewrite r ON r.oid = d.objid
    WHERE d.classid = 'pg_rewrite'::regclass AND d.refclassid = 'pg_class'::regclass
"""
INHERITANCE_QUERY = "SELECT inhparent, inhrelid FROM pg_inherits"
# Each relation whose change sets off more, with the table that a foreign key cascades to, or 0.
ONWARD_QUERY = """
    SELECT confrelid, conrelid FROM pg_constraint
    WHERE contype = 'f' AND (confdeltype IN ('c', 'n', 'd') OR confupdtype IN ('c', 'n', 'd'))
    UNION SELECT tgrelid, 0 FROM pg_trigger WHERE NOT tgisinternal AND tgname NOT LIKE 'pgguard%'
    UNION SELECT ev_class, 0 FROM pg_rewrite
"""
USABLE_SCHEMAS = "SELECT nspname FROM pg_namespace WHERE has_schema_privilege(oid, 'USAGE')"
WITHOUT_TEMPORARY = (
    "SELECT current_database() WHERE NOT has_database_privilege(current_database(), 'TEMPORARY')"
)


@dataclass(frozen=True)
class Relation:
    name: Name
    kind: str
    of_user: bool
    readable: bool
    writable: bool


def examine_fit(connection: Connection, role: str, profile: Profile) -> list[Finding]:
    relations = {
        oid: Relation(Name(schema, name), *facts)
        for oid, schema, name, *facts in connection.execute(RELATION_QUERY)
    }
    tables = {str(each.name) for each in relations.values() if each.kind in "rp"}
    listed = {table for check in profile.checks for table in check.tables}
    uncounted = column(
        connection, "SELECT 'track_counts' WHERE current_setting('track_counts') = 'off'"
    )
    evidence: dict[Ailment, Iterable[str]] = {
        OBSERVING: [profile.name] if profile.mode == "observe" else [],
        CHECK_TABLE_MISSING: listed - tables,
        CHECK_QUERY_BROKEN: _broken_checks(connection, profile),
        CONSERVES_BROKEN: unsummable(connection, profile),
        COUNTS_OFF: uncounted if profile.checks or profile.max_rows_changed or profile.asks else [],
        MATCHES_NOTHING: _unmatched(connection, profile, [r.name for r in relations.values()]),
        SCHEMA_UNUSABLE: set(profile.search_path or ()) - set(column(connection, USABLE_SCHEMAS)),
        NO_TEMPORARY: column(connection, WITHOUT_TEMPORARY) if profile.temporary_objects else [],
        SETS_OFF_MORE: _reaching_further(connection, profile, relations),
        POLICY_ONLY: _privileged_past(profile, relations.values()),
        EXPOSED: _exposing(connection, profile, relations),
    }
    findings = [found for each, names in evidence.items() for found in each.among(names, role)]
    return findings + _hiding(connection, profile.search_path or ())


def _hiding(connection: Connection, pinned: tuple[str, ...]) -> list[Finding]:
    with connection.transaction(force_rollback=True):  # the query resets search_path
        own = own_path([each.encode() for each in column(connection, OWN_PATH_QUERY)])
    if not pinned or not (hidden := hidden_schemas(pinned, own)):
        return []
    problem = (
        "The profile's search_path hides these schemas of the login's own path, so pgguard "
        "refuses the login wherever it enforces the profile."
    )
    fix = f"Remove that key, or write: {line_to_write(pinned, own)}"
    return [Finding(Grade.CRITICAL, "search_path_hides", problem, hidden, fix)]


def _broken_checks(connection: Connection, profile: Profile) -> Iterator[str]:
    """Plans each query without running it."""
    for check in profile.checks:
        if not (query := check.unchanged or check.before or check.after):
            continue
        test = "IS NULL" if check.unchanged else "IS TRUE"
        try:
            with connection.transaction(force_rollback=True):
                connection.execute("SET LOCAL search_path = pg_catalog, public")  # as checks run
                connection.execute(f"EXPLAIN SELECT ({query}) {test}")
        except (psycopg.ProgrammingError, psycopg.DataError) as error:
            yield f"{check.name}: {error.diag.message_primary}"


def _unmatched(connection: Connection, profile: Profile, tables: list[Name]) -> Iterator[str]:
    rows = connection.execute(f"SELECT DISTINCT n.nspname, p.proname FROM {FUNCTIONS}")
    functions = [Name(*row) for row in rows]
    for key, names in (
        ("tables", tables),
        ("write_tables", tables),
        ("autocommit_tables", tables),
        ("deny_tables", tables),
        ("approve_tables", tables),
        ("routines", functions),
        ("deny_functions", functions),
    ):
        denial = key.startswith(("deny", "approve"))
        fold: Callable[[str], str] = str.lower if denial else str
        for pattern in getattr(profile, key) or ():
            globs = QualifiedGlobs([fold(pattern)])
            if not any(globs.surely(fold(name.schema), fold(name.name)) for name in names):
                yield f"{key}: {pattern}"


def _privileged_past(profile: Profile, relations: Iterable[Relation]) -> Iterator[str]:
    rules = NameRules(profile)
    for each in relations:
        forbidden = not rules.permits_table(each.name, changed=False)
        reads_past = each.readable and forbidden
        may_write = "write" in profile.allow and rules.permits_table(each.name, changed=True)
        writes_past = each.writable and not may_write
        if each.of_user and (reads_past or writes_past):
            yield str(each.name)


def _reaching_further(
    connection: Connection, profile: Profile, relations: dict[int, Relation]
) -> set[str]:
    globs = QualifiedGlobs(profile.autocommit_tables)
    exempt = {
        oid for oid, each in relations.items() if globs.surely(each.name.schema, each.name.name)
    }
    onward = connection.execute(ONWARD_QUERY)
    return {str(relations[oid].name) for oid, to in onward if oid in exempt and to not in exempt}


def _exposing(
    connection: Connection, profile: Profile, relations: dict[int, Relation]
) -> Iterator[str]:
    rules, denied = NameRules(profile), denying(profile.deny_tables)
    children: dict[int, set[int]] = defaultdict(set)
    shown_by: dict[int, set[int]] = defaultdict(set)
    for parent, child in connection.execute(INHERITANCE_QUERY):
        children[parent].add(child)
        shown_by[child].add(parent)
    for table, view in connection.execute(VIEW_QUERY):
        shown_by[table].add(view)
    secret = {
        oid
        for oid, each in relations.items()
        if denied.surely(each.name.schema.lower(), each.name.name.lower())
    }
    for oid in _closure(_closure(secret, children), shown_by) & relations.keys():
        each = relations[oid]
        if each.of_user and each.readable and rules.permits_table(each.name, changed=False):
            yield str(each.name)


def _closure(start: set[int], edges: dict[int, set[int]]) -> set[int]:
    reached, frontier = set(start), start
    while frontier := {end for node in frontier for end in edges[node]} - reached:
        reached |= frontier
    return reached
