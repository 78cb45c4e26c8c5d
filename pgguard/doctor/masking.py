"""What undoes a profile's `mask`, and the columns that it may have missed."""

import re
from dataclasses import replace
from typing import Final

from pgguard.doctor import mask_setup
from pgguard.doctor.findings import (
    CALLABLE,
    FUNCTIONS,
    IS_TABLE,
    REACH,
    RELATIONS,
    USER_SCHEMA,
    Ailment,
    Connection,
    Finding,
    Grade,
)
from pgguard.doctor.mask_setup import Masking, MaskingError
from pgguard.masking.patterns import patterns_of
from pgguard.policy.file.model import Profile

_RUN_GRANTS: Final = "Run what `pgguard policy grants --user {role}` prints."
READABLE: Final = Ailment(
    Grade.CRITICAL,
    "masked_column_readable",
    "The role can read these masked columns, so pgguard refuses its logins.",
    _RUN_GRANTS,
)
VIEW_LEAKS: Final = Ailment(
    Grade.CRITICAL,
    "masked_column_in_view",
    "These views read a masked column with their owner's privileges, and the role can use them, "
    "so pgguard refuses its logins.",
    "REVOKE ALL ON each FROM {role}, or give it a view that leaves the masked columns out.",
)
FUNCTION_LEAKS: Final = Ailment(
    Grade.CRITICAL,
    "masked_column_in_function",
    "These functions name a table with masked columns, and run as an owner who can read them.",
    "Unless one returns no masked value, REVOKE EXECUTE ON FUNCTION ... FROM PUBLIC, {role}.",
)
TRIGGER_COPIES: Final = Ailment(
    Grade.WARNING,
    "masked_column_in_trigger",
    "These triggers are handed real rows, and use a masked column or the whole row.",
    "Mask the columns that each copies a value to, and see that none puts one in a message.",
)
OUTDATED: Final = Ailment(
    Grade.CRITICAL,
    "masking_outdated",
    "The functions that masking installs do not match the profile and the tables.",
    _RUN_GRANTS,
)
MATCHES_NOTHING: Final = Ailment(
    Grade.WARNING, "mask_matches_nothing", mask_setup.MATCHES_NOTHING, "Correct or remove each."
)
MASKS_KEY: Final = Ailment(
    Grade.WARNING,
    "masked_primary_key",
    mask_setup.MASKS_KEY,
    "Take each out of mask, or give its table a key that is no secret.",
)
NO_KEY: Final = Ailment(
    Grade.NOTE, "masked_without_key", mask_setup.NO_KEY, "For tokens and lookups, give each a key."
)
NO_LOOKUP: Final = Ailment(
    Grade.WARNING, "lookup_impossible", mask_setup.NO_LOOKUP, "Take each out of mask_lookup."
)
SUGGESTED: Final = Ailment(
    Grade.NOTE,
    "mask_suggested",
    "By their names and types, these readable columns may hold personal data or secrets.",
    "Add to the profile's mask each that the agent does not need. " + _RUN_GRANTS,
)

_SENSITIVE: Final = re.compile(
    r"(^|_)(e_?mail(_address)?|(tele|cell_?)?phone|mobile|ssn|social_security|passport|national_id"
    r"|tax_id|iban|(card|cc|account|routing)_(number|num|no)|credit_card|cvv|cvc|password|passwd"
    r"|secret|token|api_key|private_key|dob|birth_?(date|day)|date_of_birth|salary|street|address"
    r"|(drivers?_)licen[cs]e)(_(number|no|hash|digest|line_?\d|\d))?$"
)
_COLUMNS: Final = f"""
    SELECT n.nspname, c.relname, attname FROM {RELATIONS} JOIN pg_attribute ON attrelid = c.oid
    JOIN pg_type t ON t.oid = atttypid
    WHERE {USER_SCHEMA} AND {IS_TABLE} AND NOT c.relispartition AND attnum > 0 AND NOT attisdropped
        AND typcategory NOT IN ('B', 'E') AND has_schema_privilege(n.oid, 'USAGE')
        AND has_column_privilege(c.oid, attnum, 'SELECT')
        AND NOT EXISTS (SELECT FROM pg_constraint
            WHERE conrelid = c.oid AND contype IN ('p', 'f') AND attnum = ANY (conkey))
"""
_SOURCE: Final = "concat(p.prosrc, pg_get_function_sqlbody(p.oid))"
_DEFINERS: Final = f"""
    {REACH} SELECT p.oid::regprocedure::text, {_SOURCE}, ARRAY(
        SELECT name FROM unnest(%s::text[], %s::oid[]) masked (name, oid)
        WHERE has_any_column_privilege(p.proowner, masked.oid, 'SELECT'))
    FROM {FUNCTIONS} WHERE {USER_SCHEMA} AND p.prosecdef AND {CALLABLE}
        AND p.proowner NOT IN (SELECT oid FROM me)
        AND p.prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype)
"""
_OIDS: Final = f"""
    SELECT format('%%I.%%I', n.nspname, c.relname), c.oid FROM {RELATIONS}
    WHERE format('%%I.%%I', n.nspname, c.relname) = ANY (%s)
"""
_TRIGGERS: Final = f"""
    SELECT tgrelid, format('%%I on %%s', tgname, tgrelid::regclass), {_SOURCE}
    FROM pg_trigger JOIN {FUNCTIONS} ON p.oid = tgfoid
    WHERE tgrelid = ANY (%s::oid[]) AND NOT tgisinternal AND tgparentid = 0 AND {USER_SCHEMA}
"""
_WHOLE_ROW: Final = re.compile(r"[(,]\s*(new|old)\s*[,)]|\b(new|old)(\.\*|::)", re.IGNORECASE)


def examine_masking(
    connection: Connection, user: str, role: str, profile: Profile
) -> list[Finding]:
    findings = SUGGESTED.among(_suggestions(connection, profile), role)
    if not profile.mask:
        return findings
    masking = Masking(connection, user, profile)
    exposed = masking.exposure.exposed()
    remedy = " ".join(masking.exposure.remedy())
    for each in READABLE.among([str(h) for h in exposed if not h.is_view_of_masked], role):
        findings.append(replace(each, fix=f"{each.fix} At the least: {remedy}"))
    oids: dict[str, int] = dict(connection.execute(_OIDS, [list(masking.holders)]).fetchall())
    for ailment, objects in (
        (VIEW_LEAKS, [each.sql_name for each in exposed if each.is_view_of_masked]),
        (FUNCTION_LEAKS, _definers(connection, masking, oids)),
        (TRIGGER_COPIES, _triggers(connection, masking, oids)),
        (OUTDATED, [role] * _is_outdated(masking)),
        (MATCHES_NOTHING, masking.unmatched()),
        (MASKS_KEY, masking.masked_keys()),
        (NO_KEY, masking.keyless()),
        (NO_LOOKUP, masking.unsearchable()),
    ):
        findings += ailment.among(objects, role)
    return findings


def _suggestions(connection: Connection, profile: Profile) -> list[str]:
    patterns = patterns_of(profile.mask)
    return [
        ".".join(name)
        for name in connection.execute(_COLUMNS)
        if _SENSITIVE.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name[2]).lower())
        and not patterns.masks(*name)
    ]


def _is_outdated(masking: Masking) -> bool:
    readable = {n for n, facts in masking.tables.items() if any(c.readable for c in facts.columns)}
    try:
        return bool(masking.statements(readable))
    except MaskingError:
        return True


def _names(source: str, name: str) -> bool:
    word = re.escape(name.strip('"'))
    return re.search(rf"(?<!\w){word}(?!\w)", source, re.IGNORECASE) is not None


def _definers(connection: Connection, masking: Masking, oids: dict[str, int]) -> list[str]:
    return [
        function
        for function, source, tables in connection.execute(_DEFINERS, [[*oids], [*oids.values()]])
        if any(_names(source, masking.holders[each].name) for each in tables)
    ]


def _triggers(connection: Connection, masking: Masking, oids: dict[str, int]) -> list[str]:
    masked = {oid: masking.holders[name].masked for name, oid in oids.items()}
    return [
        trigger
        for table, trigger, source in connection.execute(_TRIGGERS, [list(masked)])
        if _WHOLE_ROW.search(source) or any(_names(source, each) for each in masked[table])
    ]
