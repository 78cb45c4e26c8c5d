"""Whether the work that a profile holds could be approved, and only by someone else."""

from typing import Final

from pgguard.doctor.findings import RELATIONS, Ailment, Connection, Finding, Grade, column
from pgguard.policy.file.model import Profile
from pgguard.policy.file.patterns import Globs

APPROVALS_MISSING = Ailment(
    Grade.CRITICAL,
    "approvals_missing",
    "The profile asks for approvals, but the database's ledger cannot hold requests, so that work "
    "will be refused.",
    "Run `pgguard ledger install --dsn DSN`, then `pgguard approvers add --dsn DSN ROLE`.",
)
IS_APPROVER = Ailment(
    Grade.CRITICAL,
    "agent_is_approver",
    "The role may decide other agents' requests, undo work and stop agents.",
    "Run `pgguard approvers remove`, or REVOKE the approver's role FROM {role}.",
)
IGNORES_NOTHING = Ailment(
    Grade.NOTE,
    "ignores_nothing",
    "These entries of approval_ignores match no column here. If one is misspelt, work that stamps "
    "that column asks again each time it is sent.",
    "Correct or remove each, unless it is meant for another database or a future table.",
)
FEW_CONNECTIONS = Ailment(
    Grade.NOTE,
    "too_few_connections",
    "Under apply_approved, each replica connects as the role to look for approved work, and twice "
    "to run it. With so low a CONNECTION LIMIT, it and the agent can shut each other out.",
    "Raise it, as with ALTER ROLE {role} CONNECTION LIMIT 10.",
)
LIMITED: Final = """
    SELECT rolname FROM pg_roles WHERE rolname = session_user AND rolconnlimit BETWEEN 0 AND 4
"""
INSTALLED: Final = """
    SELECT has_schema_privilege(pronamespace, 'USAGE') AND has_function_privilege(oid, 'EXECUTE')
    FROM pg_proc WHERE pronamespace = to_regnamespace('pgguard') AND proname = 'ask_approval'
"""
COLUMNS: Final = f"""
    SELECT c.relname || '.' || attname FROM {RELATIONS} JOIN pg_attribute ON attrelid = c.oid
    WHERE c.relkind IN ('r', 'p', 'v', 'f') AND attnum > 0 AND NOT attisdropped
"""


def examine_approvals(
    connection: Connection, role: str, database: str, profile: Profile
) -> list[Finding]:
    if not profile.asks:
        return []
    columns = column(connection, COLUMNS) if profile.approval_ignores else []
    idle = [each for each in profile.approval_ignores if not any(map(Globs([each]).match, columns))]
    findings = IGNORES_NOTHING.among(idle, role)
    if profile.apply_approved:
        findings += FEW_CONNECTIONS.among(column(connection, LIMITED), role)
    if not any(column(connection, INSTALLED)):
        return findings + APPROVALS_MISSING.among([database], role)
    approving = column(connection, "SELECT session_user WHERE pgguard.is_approver()")
    return findings + IS_APPROVER.among(approving, role)
