"""What a role could drop or truncate that pgguard could not copy first."""

from typing import Final

from pgguard.doctor.findings import (
    REACH,
    RELATIONS,
    USER_SCHEMA,
    Ailment,
    Connection,
    Finding,
    Grade,
    column,
)
from pgguard.policy.file.model import Profile

TOO_LARGE = Ailment(
    Grade.NOTE,
    "too_large_to_keep",
    "The role can drop or truncate these tables, and they take more space than keep_destroyed. "
    "With no copy, that would be irreversible.",
    'Raise keep_destroyed, or have irreversible = "approve" or "refuse".',
)
ISOLATED = Ailment(
    Grade.NOTE,
    "isolation_prevents_copies",
    "The profile sets isolation, and a copy needs READ COMMITTED. So every drop, truncation and "
    "change of type is irreversible.",
    "Give migrations a profile of their own, without isolation.",
)
LARGER: Final = f"""
    {REACH} SELECT c.oid::regclass::text FROM {RELATIONS}
    WHERE {USER_SCHEMA} AND c.relkind = 'r' AND EXISTS (
        SELECT FROM me WHERE me.oid = c.relowner OR has_table_privilege(me.oid, c.oid, 'TRUNCATE'))
        -- By the statistics, since to ask for a table's size would wait for its lock.
        AND (c.relpages + coalesce((SELECT relpages FROM pg_class WHERE oid = c.reltoastrelid), 0))
            * current_setting('block_size')::int8 > %s
"""


def examine_copies(connection: Connection, role: str, profile: Profile) -> list[Finding]:
    if not profile.journal or "ddl" not in profile.allow:
        return []
    if profile.isolation:
        return ISOLATED.among([profile.name], role)
    return TOO_LARGE.among(column(connection, LARGER, int(profile.keep_destroyed)), role)
