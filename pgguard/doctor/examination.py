"""One examination of a login, in one read-only transaction."""

from dataclasses import dataclass

from pgguard.doctor.approvals import examine_approvals
from pgguard.doctor.copies import examine_copies
from pgguard.doctor.findings import Ailment, Connection, Finding, Grade, column
from pgguard.doctor.fit import examine_fit
from pgguard.doctor.journal import examine_journal
from pgguard.doctor.masking import examine_masking
from pgguard.doctor.role import examine_role
from pgguard.doctor.tenants import examine_tenants
from pgguard.policy.file.model import Policy, Profile

NO_PROFILE = Ailment(
    Grade.CRITICAL,
    "no_profile",
    "No profile matches this login, so pgguard would refuse it.",
    "Add {role} and this database to a profile's users and databases.",
)
LEDGER_QUERY = """
    SELECT has_schema_privilege(pronamespace, 'USAGE') AND has_function_privilege(oid, 'EXECUTE')
    FROM pg_proc WHERE pronamespace = to_regnamespace('pgguard') AND proname = 'outcome'
"""


@dataclass(frozen=True)
class Report:
    user: str
    database: str
    profile: str | None
    grade: Grade | None  # of the worst finding
    findings: list[Finding]


def examine(connection: Connection, policy: Policy | None) -> Report:
    connection.read_only = True
    connection.execute(
        "SET LOCAL search_path = pg_catalog, pg_temp;"
        "SET LOCAL statement_timeout = '60s';"
        "SET LOCAL jit = off"
    )
    [(user, role, database)] = connection.execute(
        "SELECT session_user, quote_ident(session_user), current_database()"
    )
    # The proxy sees only the startup packet, whose names a pooler may map to others.
    asked = connection.info
    profile = policy.match(asked.user, asked.dbname) if policy else None
    findings = examine_role(connection, role)
    if not any(column(connection, LEDGER_QUERY)):
        findings += _no_ledger(profile).among([database], role)
    findings += examine_journal(connection, role, database, profile.journal if profile else None)
    if profile:
        findings += examine_fit(connection, role, profile)
        findings += examine_copies(connection, role, profile)
        findings += examine_tenants(connection, user, role, profile)
        findings += examine_masking(connection, user, role, profile)
        findings += examine_approvals(connection, role, database, profile)
    elif policy:
        findings += NO_PROFILE.among([user], role)
    findings.sort(key=lambda finding: list(Grade).index(finding.grade))
    worst = findings[0].grade if findings else None
    return Report(user, database, profile.name if profile else None, worst, findings)


def _no_ledger(profile: Profile | None) -> Ailment:
    if profile and (profile.require_key or profile.duplicate_window):
        grade, effect = Grade.CRITICAL, "the profile needs one for every write"
    elif profile and profile.read_only:
        grade, effect = Grade.NOTE, "a read-only profile needs none"
    else:
        grade, effect = Grade.WARNING, "work that carries a key will be refused"
    return Ailment(
        grade,
        "ledger_missing",
        f"The database has no ledger that this role can use; {effect}.",
        "Run `pgguard ledger install --dsn DSN` as a role that agents cannot become.",
    )
