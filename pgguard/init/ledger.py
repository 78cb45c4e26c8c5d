"""The steps that install the ledger and watch the tables. The admin becomes the ledger's owner."""

from collections.abc import Iterator
from typing import Any, Final, Self

import psycopg

from pgguard.init.plan import Caveat, Change, Item, Obstacle, Site, count_of, quoted, some
from pgguard.init.tables import application_tables
from pgguard.schema import admin, watching

_OWNER: Final = """
    SELECT nspowner::regrole::text, pg_has_role(nspowner, 'USAGE')
    FROM pg_namespace WHERE nspname = 'pgguard'
"""
_SCHEMAS: Final = """
    SELECT nspname FROM pg_namespace WHERE nspname = 'public'
        OR oid IN (SELECT relnamespace FROM pg_class WHERE oid = ANY (%s::oid[]))
"""


def is_current(site: Site) -> bool:
    """Whether there is a ledger of this format, which the admin can change."""
    if not any(is_ours for _, is_ours in site.rows(_OWNER)):
        return False
    try:
        with admin.transaction(site.connection):
            admin.require_current(site.connection)
    except admin.LedgerError:
        return False
    return True


def install(site: Site) -> Iterator[Item]:
    me, database = quoted(site.admin), quoted(site.connection.info.dbname)
    owners = site.rows(_OWNER)
    if owners and not owners[0][1]:
        owner = owners[0][0]
        yield Obstacle(f"The ledger belongs to {owner}. Connect as it, or: GRANT {owner} TO {me};")
    elif not owners and not site.holds("has_database_privilege(current_database(), 'CREATE')"):
        yield Obstacle(f"The ledger needs a schema: GRANT CREATE ON DATABASE {database} TO {me};")
    elif not is_current(site):
        summary = "Upgrade the ledger." if owners else f"Install the ledger, owned by {me}."
        yield Change(summary, lambda: _install(site), lambda: _install_script(site))
    else:
        yield from _agent_as_reader(site)


def _install(site: Site) -> list[Caveat]:
    notices: list[str] = []
    try:
        admin.install(site.connection, tell=notices.append)
    except admin.LedgerError as error:
        advice = "Any such flag is for `pgguard ledger install`: run that, and then init again."
        raise admin.LedgerError(f"{error}\n{advice}" if " --" in str(error) else error) from None
    return [*map(Caveat, notices), *_agent_as_reader(site)]


def _agent_as_reader(site: Site) -> Iterator[Caveat]:
    if site.holds("has_table_privilege(%(agent)s, 'pgguard.markers', 'SELECT')"):
        yield Caveat(
            f"{quoted(site.agent)} can read every table as a backup role does, and so it can read"
            " the ledger too, which holds other roles' keys and deleted rows."
        )


def _install_script(site: Site) -> list[str]:
    """The install decides what to send by what it finds, so it is run, and overheard."""
    sent: list[str] = []

    class Recorder(psycopg.ClientCursor[Any]):
        def execute(self, query: Any, params: Any = None, **options: Any) -> Self:
            super().execute(query, params, **options)
            if self.description is None:
                sent.append(self.mogrify(query, params))
            return self

    usual, site.connection.cursor_factory = site.connection.cursor_factory, Recorder
    try:
        admin.install(site.connection)
    finally:
        site.connection.cursor_factory = usual
    return ["BEGIN", *sent, "COMMIT"]


def watch_tables(site: Site) -> Iterator[Item]:
    if site.profile.read_only:
        return
    tables = application_tables(site)
    yield from _store_patterns(site, {table.oid for table in tables if table.is_managed})
    if is_current(site):
        pending = {each.oid for each in watching.status(site.connection)[0] if each.to_watch()}
        tables = [table for table in tables if table.oid in pending]

    me = quoted(site.admin)
    needed = [table for table in tables if not table.is_managed and table.agent_writes]
    for grant in sorted(
        {f"USAGE ON SCHEMA {each.schema}" if each.is_owned else each.owner for each in needed}
    ):
        names = [e.name for e in needed if grant in (e.owner, f"USAGE ON SCHEMA {e.schema}")]
        yield Obstacle(
            f"The agent can change {some(names)}, which {me} cannot watch: GRANT {grant} TO {me};"
        )
    if others := [each.name for each in tables if not each.is_managed and not each.agent_writes]:
        yield Caveat(
            f"{me} cannot watch {some(others)}, having no owner's rights there. The agent has no"
            " privilege to change them, but a cascade or trigger that does cannot be undone."
        )

    if chosen := {table.oid: table for table in tables if table.is_managed}:
        schemas = some(sorted({table.schema for table in chosen.values()}))
        count = count_of(sum(table.holds_rows for table in chosen.values()), "table")

        def pending_tables() -> list[watching.Table]:
            return [each for each in watching.status(site.connection)[0] if each.oid in chosen]

        yield Change(
            f"Watch {count} in {schemas}, so that work can be undone.",
            lambda: _watch(site, pending_tables()),
            lambda: [line for each in pending_tables() for line in each.to_watch()],
        )


def _store_patterns(site: Site, managed: set[int]) -> Iterator[Change]:
    schemas = site.connection.execute(_SCHEMAS, [list(managed)]).fetchall()
    stored = watching.stored_patterns(site.connection) if is_current(site) else []
    patterns = sorted({f"{name}.*" for (name,) in schemas} - {each.pattern for each in stored})
    statements = [watching.to_store(watching.Action.WATCH, each) for each in patterns]

    def store() -> Iterator[Obstacle]:
        if problem := watching.change(site.connection, statements):
            yield Obstacle(f"New tables will not be watched: {problem}.")

    if patterns:
        yield Change(f"Watch later tables that match {some(patterns)}.", store, lambda: statements)


def _watch(site: Site, tables: list[watching.Table]) -> Iterator[Obstacle]:
    barred = watching.exposures(site.connection, tables)
    for table in tables:
        if problem := barred.get(table.oid) or watching.change(site.connection, table.to_watch()):
            yield Obstacle(f"{table.name} is not watched: {problem}.")
