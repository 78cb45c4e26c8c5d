"""A profile in plain sentences, defaults included, for someone who has to sign it."""

from collections.abc import Iterable, Iterator
from typing import Final

from pgguard.policy.decide.name_rules import NameRules
from pgguard.policy.file.model import ALL_KINDS, Check, Issuer, Profile
from pgguard.policy.file.values import format_duration, format_size, spell

KINDS: Final = {
    "read": "read",
    "write": "change data",
    "ddl": "change the schema",
    "admin": "administer (roles, grants, server settings and files)",
    "maintenance": "run maintenance (VACUUM, concurrent index builds, CREATE and DROP DATABASE)",
}
AUTOCOMMIT: Final = {
    "refuse": "A write outside BEGIN and COMMIT is refused, unless it carries a key",
    "single": "A lone write outside BEGIN commits at once; two in one request are refused",
    "allow": "Writes outside BEGIN commit at once, however many there are",
}
DESTRUCTIVE: Final = {
    "allow": "is treated like any other",
    "approve": "needs approval",
    "refuse": "is refused",
}
RECOVERY: Final = {
    "rollback": "A failed transaction is rolled back. Reads then recover; writes need a ROLLBACK.",
    "savepoint": "A failed plain read is undone alone, and its transaction goes on. Any other "
    "failure rolls the transaction back.",
    "off": "A failed transaction is left to the client.",
}


def describe(profile: Profile, *, with_sql: bool = True) -> dict[str, list[str]]:
    """Sentences under their headings. The checks' SQL is optional because it may hold literals."""
    return {
        "Applies to": list(_scope(profile)),
        "Permissions": list(_permissions(profile)),
        "Writes": list(_writes(profile, with_sql)),
        "Approval": list(_approval(profile)),
        "Failures": list(_failures(profile)),
        "Limits": list(_limits(profile)),
    }


def _series(items: Iterable[str], conjunction: str = "and") -> str:
    *rest, last = items
    return f"{', '.join(rest)} {conjunction} {last}" if rest else last


def _scope(profile: Profile) -> Iterator[str]:
    users, databases = (
        f"any {noun}" if "*" in patterns else f"the {noun} {_series(patterns, 'or')}"
        for noun, patterns in (("user", profile.users), ("database", profile.databases))
    )
    yield f"Logins as {users} to {databases}, unless an earlier profile matches."
    if profile.upstream:
        yield f"They go to the server at {profile.upstream}"
    yield from _identity(profile)
    if profile.mode == "enforce":
        yield "The rules below are enforced."
    else:
        yield "NOTHING BELOW IS ENFORCED: what would be refused is only counted and logged."


def _identity(profile: Profile) -> Iterator[str]:
    if profile.issuer:
        claims = [f"{name} holds {spell(value)}" for name, value in (profile.claims or {}).items()]
        yield (
            f'The password must be a token from "{profile.issuer}" whose '
            f"{_series(claims) if claims else 'role is the login role'}."
        )
    for name, value in (profile.settings or {}).items():
        yield f"{name} is {spell(value)}. The client cannot change that."
    if profile.audit_settings:
        yield f"What the client sets {_series(profile.audit_settings)} to is recorded."


def describe_issuer(issuer: Issuer) -> str:
    keys = f"in the file {issuer.keys}" if issuer.keys else "that its OpenID discovery lists"
    return (
        f"Its tokens have the iss {spell(issuer.iss)} and the aud {spell(issuer.audience)}, and "
        f"are signed by a key {keys}."
    )


def _permissions(profile: Profile) -> Iterator[str]:
    if may := [KINDS[kind] for kind in ALL_KINDS if kind in profile.allow]:
        yield f"May {_series(may)}."
    if may_not := [KINDS[kind] for kind in ALL_KINDS if kind not in profile.allow]:
        yield f"May not {_series(may_not, 'or')}."
    if profile.temporary_objects:
        yield "May create, change and drop temporary tables, views and functions."
    if profile.search_path:
        yield (
            f"Names with no schema are looked up in {_series(profile.search_path)}. The client "
            "cannot change that."
        )
    if profile.tables:
        yield (
            f"May name only the tables {_series(profile.tables)}, and read the catalogs that "
            "describe the schema."
        )
    elif not profile.deny_tables:
        yield "May name any table that the role's privileges reach."
    if profile.write_tables:
        yield f"May write only to the tables {_series(profile.write_tables)}."
    elif profile.write_tables is not None:
        yield "May write to no table, but through a function."
    if profile.deny_tables:
        yield f"May not name the tables {_series(profile.deny_tables, 'or')}."
    if profile.mask:
        yield f"Sees only masks in place of the columns {_series(profile.mask)}."
    if profile.mask_lookup:
        yield f"May search {_series(profile.mask_lookup)} for an exact value, so can test a guess."
    if profile.deny_functions:
        yield f"May not call {_series(profile.deny_functions, 'or')}."
    else:
        yield "May call any function that the role's privileges reach."
    if NameRules(profile).active:
        yield (
            "What could hide a name (DO, new functions and triggers, CASCADE) is refused. What "
            "existing views, triggers and functions do inside is left to role privileges."
        )


def _writes(profile: Profile, with_sql: bool) -> Iterator[str]:
    if profile.read_only:
        yield "None: transactions are also read-only on the server."
        return
    routines = ""
    if profile.routines and profile.autocommit_writes == "refuse":
        routines = f" or only calls {_series(profile.routines, 'or')}"
    yield f"{AUTOCOMMIT[profile.autocommit_writes]}{routines}."
    if profile.autocommit_tables:
        yield (
            f"A statement that names only {_series(profile.autocommit_tables, 'or')} needs no "
            "BEGIN or key, is never taken for a repeat, and is outside the retry budget."
        )
    if profile.phantom_transactions == "refuse":
        yield "A COMMIT right after a second BEGIN is refused: the tool commits each call alone."
    else:
        yield "BEGIN may be repeated, so a tool that commits each call alone goes unnoticed."
    yield f"UPDATE and DELETE {'need a' if profile.require_where else 'may run with no'} WHERE."
    if profile.max_rows_changed:
        drop = "; DROP TABLE is not counted" if "ddl" in profile.allow else ""
        yield (
            f"A transaction may change at most {profile.max_rows_changed} rows, triggers and "
            f"cascades included. TRUNCATE is refused{drop}."
        )
    else:
        yield "A transaction may change any number of rows."
    if profile.require_key:
        yield "Every writing transaction needs a key, and is applied at most once under it."
    else:
        yield "A key is optional. Work that has one is applied at most once."
    if profile.duplicate_window:
        window = format_duration(profile.duplicate_window)
        yield f"Work that repeats a commit of the past {window} is refused, unless newly keyed."
    elif not profile.require_key:
        yield "Work with no key is applied as often as it is sent."
    settings = [f"a setting that matches {each}" for each in profile.scope_settings]
    scope = _series(["search_path", "role", *settings], "or")
    yield f"The same SQL is other work when it differs in {scope}."
    if profile.isolation:
        yield f"Transactions run at {profile.isolation.upper()} or above."
    else:
        yield "Transactions keep the isolation level that the client chose."
    if profile.journal:
        yield "Rows changed in watched tables are recorded, so that a person can undo the work."
    else:
        yield "Changed rows are not recorded, so work cannot be undone."
    for check in profile.checks:
        yield _check(check, with_sql)
    if any(check.unchanged for check in profile.checks) and not profile.isolation:
        yield (
            "At READ COMMITTED, another session's commit can fail an unchanged check falsely, or "
            "hide a change by cancelling it exactly. For a sum, conserves has neither fault."
        )
    if not profile.checks:
        yield "No check guards the data."


def _check(check: Check, with_sql: bool) -> str:
    if check.together:
        demand = "must change all of them"
    elif check.conserves:
        demand = f"must leave the sum of {check.conserves} over these tables as it was"
    elif check.unchanged:
        demand = "must leave the value of a query unchanged"
    else:
        moment = "the first write" if check.before else "COMMIT"
        demand = f"needs a query to be true before {moment}"
    if with_sql and (query := check.unchanged or check.before or check.after):
        # Line breaks stay visible: they decide where a -- comment ends.
        demand += ": " + " \\n ".join(line.strip() for line in query.splitlines())
    return f'Check "{check.name}": a change to {_series(check.tables, "or")} {demand}.'


def _approval(profile: Profile) -> Iterator[str]:
    if not profile.read_only:
        yield (
            "Destructive work (a drop, a truncation, a change of type, UPDATE or DELETE with no "
            f"WHERE) {DESTRUCTIVE[profile.destructive]}."
        )
    if profile.journal:
        yield (
            "Ahead of a drop, a truncation or a change of type, up to "
            f"{format_size(profile.keep_destroyed)} of data is copied, so that it can be restored."
        )
        yield (
            "Irreversible work (it overwrites or removes data that pgguard has not kept) "
            f"{DESTRUCTIVE[profile.irreversible]}."
        )
    if "maintenance" in profile.allow and {profile.destructive, profile.irreversible} != {"allow"}:
        yield "DROP DATABASE is refused."
    if not profile.asks:
        yield "Nothing waits for a person's approval."
        return
    if most := profile.approve_above_rows:
        yield f"A transaction that changes more than {most} rows needs approval."
    if most := profile.approve_above_rows_per_hour:
        yield f"Work that takes a role past {most} unapproved rows in an hour needs approval."
    if not profile.approve_additions:
        yield "Inserts, and updates that fill a new column, do not count towards approval."
    if profile.approve_tables:
        yield f"Any change to {_series(profile.approve_tables, 'or')} needs approval."
    yield f"A request, and its approval, last for {format_duration(profile.approval_expires)}."
    if profile.approval_ignores:
        columns = _series(profile.approval_ignores)
        yield f"Approved work may be sent with other values for the columns {columns}."
    if profile.apply_approved:
        yield "pgguard runs approved work itself, where its --passfile has the role's login."


def _failures(profile: Profile) -> Iterator[str]:
    yield RECOVERY[profile.recovery]
    if profile.recovery != "off":
        grace = format_duration(profile.savepoint_grace)
        yield f"A client with a savepoint open has {grace} to recover by itself."
    if profile.failed_commit == "error":
        yield "COMMIT of a failed writing transaction is an error."
    else:
        yield "COMMIT of a failed transaction looks like success to most drivers."
    if profile.annotate_errors:
        yield "Errors from Postgres also say what was kept and what to do next."
    else:
        yield "Errors from Postgres are passed on as they are."
    budget = []
    if profile.retry_attempts:
        budget.append(f"{profile.retry_attempts} times in a row")
    if profile.retry_elapsed:
        budget.append(f"for {format_duration(profile.retry_elapsed)}")
    if budget:
        cooldown = format_duration(profile.retry_cooldown)
        who = "An agent" if profile.retry_scope == "agent" else "A connection"
        pause = f"may not write for {cooldown}, nor read if its reads failed"
        yield f"{who} that fails {' or '.join(budget)} {pause}."
    else:
        yield "An agent may retry without limit."


def _limits(profile: Profile) -> Iterator[str]:
    if profile.max_rows_returned:
        yield f"A result of more than {profile.max_rows_returned} rows is an error."
    else:
        yield "A result may have any number of rows."
    if profile.max_bytes_returned:
        yield f"A result of more than {format_size(profile.max_bytes_returned)} is an error."
    for subject, seconds in (
        ("A statement may wait for a lock", profile.lock_timeout),
        ("A statement may run", profile.statement_timeout),
        ("A transaction may sit idle", profile.idle_in_transaction_timeout),
        ("A transaction may stay open", profile.transaction_timeout),
    ):
        yield f"{subject} for {format_duration(seconds) if seconds else 'any time'}."
