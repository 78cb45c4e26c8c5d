"""The keys of a profile that an agent can plan its work by."""

import json
from typing import Final

from pgguard.policy.file.model import ALL_KINDS, Profile
from pgguard.policy.file.values import format_duration

LIMITS_STATUS: Final = "pgguard.limits"
_KEYS: Final = {
    *("tables", "write_tables", "deny_tables", "mask", "mask_lookup", "require_where", "journal"),
    *("max_rows_changed", "destructive", "irreversible", "apply_approved", "approve_tables"),
    *("approve_above_rows", "approve_above_rows_per_hour"),
}


def limits_of(profile: Profile) -> str:
    """As a JSON object in ASCII, without the keys that limit nothing. Empty if none does."""
    given = profile.model_dump(include=_KEYS)
    limits = {
        key: value
        for key, value in given.items()
        if (value and value != "allow") or (key == "write_tables" and value is not None)
    }
    if profile.statement_timeout:
        limits["statement_timeout"] = format_duration(profile.statement_timeout)
    if profile.checks:
        limits["checks"] = [check.name for check in profile.checks]
    if not limits and profile.allow == ALL_KINDS:
        return ""
    return json.dumps({"allow": profile.allow, **limits})
