"""Whether a profile's pinned settings keep one tenant from another's rows."""

import re
from typing import Final

from pgguard.doctor.findings import (
    REACH,
    READABLE,
    RELATIONS,
    WRITABLE,
    Ailment,
    Connection,
    Finding,
    Grade,
    column,
)
from pgguard.doctor.row_policies import RowSecurity
from pgguard.policy.file.model import Profile

BARE_SETTING: Final = Ailment(
    Grade.CRITICAL,
    "bare_setting_trusted",
    "These row policies trust a pinned setting as current_setting() gives it. Any function can "
    "change that, and so reach another tenant's rows.",
    "Run what `pgguard policy grants` prints for {role}: restrictive policies that use "
    "pgguard.setting().",
)
BYPASSED: Final = Ailment(
    Grade.CRITICAL,
    "row_policy_bypassed",
    "The role reaches these past the row policies that use a pinned setting.",
    "ENABLE ROW LEVEL SECURITY on a table, give it an owner that {role} cannot become, and revoke "
    "TRUNCATE. Make a view security_invoker, or revoke it.",
)
STALE: Final = Ailment(
    Grade.WARNING,
    "row_policy_outdated",
    "The row policies of these tables have changed since `pgguard policy grants` copied them.",
    "Run what `pgguard policy grants` now prints for {role}.",
)
UNPINNED: Final = Ailment(
    Grade.WARNING,
    "setting_not_pinned",
    "Row policies go by these custom settings, which the client can set as it likes.",
    "Add each to the profile's settings, and run what `pgguard policy grants` prints.",
)
UNUSED: Final = Ailment(
    Grade.WARNING,
    "settings_unused",
    "No row policy that applies to the role reads these pinned settings, so they hide no rows.",
    "Give each table that tenants share a policy that compares its column with "
    "(SELECT pgguard.setting('NAME')).",
)
TOKEN_ONLY: Final = Ailment(
    Grade.NOTE,
    "token_login",
    "Through pgguard this role logs in only with a token. Its password still works directly.",
    "Keep that password in the proxy's --passfile alone, and let pg_hba.conf admit {role} only "
    "from the proxy's address.",
)
_BYPASSES: Final = f"""
    {REACH}, over (oid) AS (
        SELECT unnest(%s::oid[])
        UNION
        SELECT ev_class FROM over JOIN pg_depend AS d ON d.refobjid = over.oid
        JOIN pg_rewrite AS r ON (r.tableoid, r.oid) = (d.classid, d.objid) AND ev_type = '1'
    )
    SELECT c.oid::regclass::text FROM {RELATIONS} JOIN over ON over.oid = c.oid
    WHERE ({READABLE} OR {WRITABLE}) AND CASE WHEN c.relkind IN ('v', 'm')
        THEN NOT coalesce((
            SELECT option_value::boolean FROM pg_options_to_table(c.reloptions)
            WHERE option_name = 'security_invoker'
        ), false)
        ELSE NOT c.relrowsecurity OR EXISTS (
            SELECT FROM me
            WHERE me.oid = c.relowner OR has_table_privilege(me.oid, c.oid, 'TRUNCATE')
        )
    END
"""
_CUSTOM_SETTING: Final = re.compile(r"current_setting\('([\w$]+\.[\w$.]+)'")


def examine_tenants(
    connection: Connection, user: str, role: str, profile: Profile
) -> list[Finding]:
    findings = TOKEN_ONLY.among([role] if profile.issuer else [], role)
    if not profile.settings:
        return findings
    security = RowSecurity(connection, user, profile.settings)
    trusting = [f"{policy.name} on {policy.table}" for policy in security.trusting()]
    text = " ".join(policy.text() for policy in security.policies).lower()
    used = security.readers.trusted_by(text) | {n for n in profile.settings if f"'{n}'" in text}
    return [
        *findings,
        *BARE_SETTING.among(trusting, role),
        *BYPASSED.among(column(connection, _BYPASSES, security.tenant_tables()), role),
        *STALE.among(security.changes().outdated, role),
        *UNPINNED.among({*_CUSTOM_SETTING.findall(text)} - {*profile.settings}, role),
        *UNUSED.among({*profile.settings} - used, role),
    ]
