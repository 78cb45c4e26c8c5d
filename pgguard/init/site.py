"""Finds the roles and the profile, and examines the agent once all is done."""

from pathlib import Path
from typing import Any

from psycopg import Connection

from pgguard.doctor.findings import EXAMINED_ROLE, Finding, Grade
from pgguard.doctor.journal import examine_journal
from pgguard.doctor.role import examine_role
from pgguard.init import policy_file
from pgguard.init.plan import Site, quoted
from pgguard.schema.admin import LedgerError, transaction


def open_site(
    connection: Connection[Any], agent: str, approver: str, shipped: str, folder: Path
) -> Site:
    """Raises LedgerError or PolicyError."""
    if connection.info.parameter_status("pgguard.version"):
        raise LedgerError("--dsn leads to a pgguard proxy: connect straight to Postgres")
    connection.execute(
        "SET search_path = pg_catalog, pg_temp; SET quote_all_identifiers = off;"
        "SET lock_timeout = '30s'; SET jit = off"
    )
    query = "SELECT FROM pg_roles WHERE rolname::text = %s"
    missing = [
        f"There is no role {quoted(role)}. Write its name as Postgres stores it, or create it:"
        f" CREATE ROLE {quoted(role)} LOGIN PASSWORD '...';"
        for role in dict.fromkeys([agent, approver])
        if not connection.execute(query, [role]).rowcount
    ]
    if missing:
        raise LedgerError("\n".join(missing))
    file = folder / policy_file.NAME
    profile, addition = policy_file.choose_profile(file, shipped, agent, connection.info.dbname)
    return Site(connection, agent, approver, profile, file, addition)


def examine_agent(site: Site) -> list[Finding]:
    """The part of `doctor` that needs no login as the agent."""
    connection, role = site.connection, quoted(site.agent)
    with transaction(connection):
        connection.execute("SELECT set_config(%s, %s, true)", [EXAMINED_ROLE, site.agent])
        findings = examine_role(connection, role)
        findings += examine_journal(connection, role, connection.info.dbname, site.profile.journal)
    return sorted(findings, key=lambda finding: list(Grade).index(finding.grade))
