"""What is valid in a policy and still deserves a reviewer's second look."""

from collections.abc import Iterator
from dataclasses import dataclass

from pgguard.policy.decide.name_rules import NameRules
from pgguard.policy.file.model import Policy, Profile
from pgguard.policy.file.patterns import QualifiedGlobs, is_exact, split
from pgguard.policy.review.overlap import TooIntricateError, logins
from pgguard.sql.facts import Name


@dataclass(frozen=True)
class PolicyWarning:
    profile: str
    key: str
    message: str


def find_warnings(policy: Policy) -> list[PolicyWarning]:
    found = list(_shadowed(policy))
    for profile in policy.profiles:
        pairs = [*_loosened(profile), *_gaps(profile), *_out_of_reach(profile), *_idle(profile)]
        found += [PolicyWarning(profile.name, key, message) for key, message in pairs]
    return found


def _shadowed(policy: Policy) -> Iterator[PolicyWarning]:
    profiles = policy.profiles
    try:
        matches = [matched for _, matched in logins(profiles) if matched]
    except TooIntricateError:
        message = "The patterns overlap in too many ways to tell whether a profile is shadowed."
        yield PolicyWarning(profiles[0].name, "users", message)
        return
    reached = {matched[0] for matched in matches}
    for index, profile in enumerate(profiles):
        if index not in reached:
            winners = sorted({matched[0] for matched in matches if index in matched})
            names = " or ".join(f'"{profiles[winner].name}"' for winner in winners)
            message = f"It never applies: every login that it matches goes to {names} first."
            yield PolicyWarning(profile.name, "users", message)


def _loosened(profile: Profile) -> Iterator[tuple[str, str]]:
    if profile.mode == "observe":
        yield "mode", "It only observes: nothing is refused, rolled back or deduplicated."
    if profile.autocommit_writes != "refuse" and not profile.read_only:
        yield "autocommit_writes", "A job sent as separate statements can commit in part."
    if any(not split(routine)[1].strip("*") for routine in profile.routines):
        yield "routines", "Every function in a schema counts as a whole unit, future ones too."
    if any(not split(table)[1].strip("*") for table in profile.autocommit_tables):
        yield "autocommit_tables", "Every table in a schema takes lone writes, future ones too."
    if profile.phantom_transactions == "allow" and not profile.read_only:
        yield "phantom_transactions", "An agent can take its tool's commits for one transaction."
    if profile.recovery == "off":
        yield "recovery", "An agent can stay stuck in a failed transaction."
    if profile.failed_commit == "silent":
        yield "failed_commit", "An agent can take a COMMIT that kept nothing for a success."
    if any(not split(column)[1].strip("*") for column in profile.approval_ignores):
        yield "approval_ignores", "Approved work may store any values in such a table."
    if not profile.annotate_errors:
        yield "annotate_errors", "An error does not tell the agent what stays committed."


def _gaps(profile: Profile) -> Iterator[tuple[str, str]]:
    if "write" in profile.allow and "ddl" not in profile.allow and not NameRules(profile).active:
        yield "allow", "DO counts as a write and can hold DDL. Any table or function rule stops it."
    if "maintenance" in profile.allow and "ddl" not in profile.allow:
        yield "allow", "Maintenance includes creating and dropping indexes and databases."
    if profile.claims and not all(map(is_exact, profile.users)):
        yield "claims", "Such a token can log in as any role that users matches and --passfile has."
    if profile.isolation == "repeatable read":
        yield (
            "isolation",
            "Code that takes a lock and then reads will see data from before the lock.",
        )
    for key in ("search_path", "tables", "write_tables", "autocommit_tables"):
        for name in getattr(profile, key) or ():
            if name != name.lower():
                yield key, f"{name} matches only a name created in quotes with those capitals."


def _out_of_reach(profile: Profile) -> Iterator[tuple[str, str]]:
    """Entries that another key keeps from doing what they seem to."""
    rules = NameRules(profile)
    for key in ("write_tables", "autocommit_tables"):
        for entry in getattr(profile, key) or ():
            schema, name = split(entry)
            if is_exact(entry) and not rules.permits_table(Name(schema, name), changed=True):
                yield key, f"{entry} cannot be written: tables or write_tables leaves it out."
    path = profile.search_path or ()
    globs = QualifiedGlobs(profile.autocommit_tables)
    for schema, name in globs.parts:
        if schema in path and not all(globs.surely(each, name) for each in path):
            yield (
                "autocommit_tables",
                f"{schema}.{name} does not cover a name with no schema, which could be in any "
                "of search_path's. List it for each of them.",
            )


def _idle(profile: Profile) -> Iterator[tuple[str, str]]:
    budget = profile.retry_attempts or profile.retry_elapsed
    for key, is_idle, reason in (
        ("routines", profile.autocommit_writes != "refuse", "lone writes run anyway"),
        ("savepoint_grace", profile.recovery == "off", "recovery is off"),
        ("approval_expires", not profile.asks, "nothing needs approval"),
        ("approval_ignores", not profile.asks, "nothing needs approval"),
        ("apply_approved", not profile.asks, "nothing needs approval"),
        (
            "approve_above_rows",
            0 < (profile.max_rows_changed or 0) <= (profile.approve_above_rows or 0),
            "max_rows_changed refuses such work first, and no approval lifts that",
        ),
        ("retry_cooldown", not budget, "there is no retry_attempts or retry_elapsed"),
        ("retry_scope", not budget, "there is no retry_attempts or retry_elapsed"),
    ):
        if is_idle and getattr(profile, key) != getattr(Profile(name="defaults"), key):
            yield key, f"It has no effect: {reason}."
    for key in ("lock_timeout", "statement_timeout", "idle_in_transaction_timeout"):
        if (
            profile.transaction_timeout
            and (getattr(profile, key) or 0) > profile.transaction_timeout
        ):
            yield key, "It has no effect: transaction_timeout is shorter."
