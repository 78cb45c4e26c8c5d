"""How one policy differs from another, for each login. What is not surely tighter is looser."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from math import inf
from typing import Any, Final

from pgguard.policy.file.model import CHECK_FORMS, Check, Policy, Profile, file_key
from pgguard.policy.file.patterns import spelled_names
from pgguard.policy.file.values import spell
from pgguard.policy.review.overlap import ExampleLogin, TooIntricateError, logins, reaching_beyond


class Direction(StrEnum):
    LOOSER = "looser"
    TIGHTER = "tighter"
    NEUTRAL = "neutral"


@dataclass(frozen=True)
class Change:
    direction: Direction
    key: str
    detail: str


@dataclass(frozen=True)
class Difference:
    """What changes for the logins that had one profile and now have another; None is no profile."""

    old_profile: str | None
    new_profile: str | None
    example: ExampleLogin | None
    changes: list[Change]


Findings = Iterator[tuple[Direction, str]]
Comparison = Callable[[Any, Any], Findings]
UNSURE: Final = "the patterns overlap in too many ways to compare, so this counts as looser"


def compare(old: Policy, new: Policy) -> list[Difference]:
    profiles = [*old.profiles, *new.profiles]
    try:
        kinds = logins(profiles)
    except TooIntricateError:
        if (old.profiles, old.issuers) == (new.profiles, new.issuers):
            return []
        return [Difference(None, None, None, [Change(Direction.LOOSER, "login", UNSURE)])]

    boundary, nobody = len(old.profiles), len(profiles)
    moves: dict[tuple[int, int], ExampleLogin] = {}
    for login, matched in kinds:
        before = next((index for index in matched if index < boundary), nobody)
        after = next((index for index in matched if index >= boundary), nobody)
        moves.setdefault((after, before), login)

    differences = []
    for (after, before), login in sorted(moves.items()):
        was, now = (None if index == nobody else profiles[index] for index in (before, after))
        if changes := [*_changes(was, now), *_issuer_changes(old, was, new, now)]:
            names = (was.name if was else None, now.name if now else None)
            differences.append(Difference(*names, login, changes))
    return differences


def loosens(differences: list[Difference]) -> bool:
    return any(c.direction is Direction.LOOSER for each in differences for c in each.changes)


def _changes(old: Profile | None, new: Profile | None) -> list[Change]:
    if old is None:
        return [Change(Direction.LOOSER, "login", "was refused, is now admitted")] if new else []
    if new is None:
        return [Change(Direction.TIGHTER, "login", "was admitted, is now refused")]
    changes = []
    for attribute in Profile.model_fields:
        before, after = getattr(old, attribute), getattr(new, attribute)
        if before == after or attribute in ("users", "databases"):
            continue
        try:
            found = list(COMPARISONS[attribute](before, after))
        except TooIntricateError:
            found = [(Direction.LOOSER, UNSURE)]
        changes += [Change(direction, file_key(attribute), detail) for direction, detail in found]
    return changes


def _issuer_changes(
    old: Policy, was: Profile | None, new: Policy, now: Profile | None
) -> Iterator[Change]:
    """Any change lets some other token in."""
    before, after = was and old.issuer_of(was), now and new.issuer_of(now)
    if before and after:
        for key in ("url", "keys", "audience"):
            if (values := (getattr(before, key), getattr(after, key)))[0] != values[1]:
                yield Change(Direction.LOOSER, f"issuer.{key}", " -> ".join(map(spell, values)))


def _scalar(tighter: Callable[[Any, Any], bool]) -> Comparison:
    def comparison(old: Any, new: Any) -> Findings:
        direction = Direction.TIGHTER if tighter(old, new) else Direction.LOOSER
        yield direction, f"{spell(old)} -> {spell(new)}"

    return comparison


def _ranked(*tightest_first: object) -> Comparison:
    return _scalar(lambda old, new: tightest_first.index(new) < tightest_first.index(old))


def _name(old: str, new: str) -> Findings:
    yield Direction.NEUTRAL, f"{spell(old)} -> {spell(new)}"


def _kinds(old: tuple[str, ...], new: tuple[str, ...]) -> Findings:
    if added := [kind for kind in new if kind not in old]:
        yield Direction.LOOSER, f"adds {spell(added)}"
    if removed := [kind for kind in old if kind not in new]:
        yield Direction.TIGHTER, f"drops {spell(removed)}"


def _permitted(old: tuple[str, ...] | None, new: tuple[str, ...] | None) -> Findings:
    if old is None or new is None:
        yield from _scalar(lambda old, _: old is None)(old, new)
        return
    if added := reaching_beyond(new, old):
        yield Direction.LOOSER, f"covers more, by {spell(added)}"
    if removed := reaching_beyond(old, new):
        yield Direction.TIGHTER, f"no longer covers all of {spell(removed)}"


def _denied(old: tuple[str, ...], new: tuple[str, ...], verb: str = "denies") -> Findings:
    before, after = ([pattern.lower() for pattern in patterns] for patterns in (old, new))
    if removed := reaching_beyond(before, after):
        yield Direction.LOOSER, f"no longer {verb} all of {spell(removed)}"
    if added := reaching_beyond(after, before):
        yield Direction.TIGHTER, f"{verb} more, by {spell(added)}"


def _held(old: tuple[str, ...], new: tuple[str, ...]) -> Findings:
    return _denied(old, new, "covers")


def _denied_functions(old: tuple[str, ...], new: tuple[str, ...]) -> Findings:
    findings = list(_denied(old, new))
    yield from findings
    lost = reaching_beyond(spelled_names(old), spelled_names(new))
    if lost and all(direction is not Direction.LOOSER for direction, _ in findings):
        yield Direction.LOOSER, f"no longer catches {spell(lost)} in the notation x.f; name each"


def _demands(old: dict[str, object] | None, new: dict[str, object] | None) -> Findings:
    before, after = old or {}, new or {}
    for name in {**before, **after}:
        if before.get(name) != after.get(name):
            direction = Direction.LOOSER if name in before else Direction.TIGHTER
            yield direction, f"{name}: {spell(before.get(name))} -> {spell(after.get(name))}"


def _claims(old: dict[str, object] | None, new: dict[str, object] | None) -> Findings:
    by_role: dict[str, object] = {"role": "(the login's)"}
    return _demands(old or by_role, new or by_role)


def _implies(stronger: Check, weaker: Check) -> bool:
    same = all(getattr(stronger, form) == getattr(weaker, form) for form in CHECK_FORMS)
    return same and set(stronger.tables) >= set(weaker.tables)


def _checks(old: tuple[Check, ...], new: tuple[Check, ...]) -> Findings:
    lost = [was.name for was in old if not any(_implies(now, was) for now in new)]
    old_names, new_names = ({check.name for check in checks} for checks in (old, new))
    for name in lost:
        fate = "has another condition or loses a table" if name in new_names else "is removed"
        yield Direction.LOOSER, f"{spell(name)} {fate}"
    for now in new:
        if now.name in lost:
            continue
        if not any(_implies(was, now) for was in old):
            fate = "covers more" if now.name in old_names else "is added"
            yield Direction.TIGHTER, f"{spell(now.name)} {fate}"
        elif now.name not in old_names:
            yield Direction.NEUTRAL, f"{spell(now.name)} is a new name for an existing check"


_CEILING: Final = _scalar(lambda old, new: (new or inf) < (old or inf))
_FLOOR: Final = _scalar(lambda old, new: (new or 0) > (old or 0))
_SAFEGUARD: Final = _ranked(True, False)

COMPARISONS: Final[dict[str, Comparison]] = {
    "name": _name,
    "mode": _ranked("enforce", "observe"),
    # Another server holds other data, and other options may verify it less.
    "upstream": _scalar(lambda _old, _new: False),
    # Tokens and passwords each admit someone whom the other does not.
    "issuer": _scalar(lambda _old, _new: False),
    "claims": _claims,
    "settings": _demands,
    "audit_settings": lambda old, new: _denied(old, new, "records"),
    "autocommit_writes": _ranked("refuse", "single", "allow"),
    "routines": _permitted,
    "autocommit_tables": _permitted,
    "phantom_transactions": _ranked("refuse", "allow"),
    # Each of the other two lets through something that the other stops.
    "recovery": _scalar(lambda _, new: new == "rollback"),
    "savepoint_grace": _CEILING,
    "failed_commit": _ranked("error", "silent"),
    "annotate_errors": _SAFEGUARD,
    "require_key": _SAFEGUARD,
    "duplicate_window": _FLOOR,
    # With more settings in it, less work counts as a repeat.
    "scope_settings": _permitted,
    "isolation": _ranked("serializable", "repeatable read", None),
    "journal": _SAFEGUARD,
    "max_rows_changed": _CEILING,
    "destructive": _ranked("refuse", "approve", "allow"),
    "irreversible": _ranked("refuse", "approve", "allow"),
    "keep_destroyed": _FLOOR,
    "approve_above_rows": _CEILING,
    "approve_above_rows_per_hour": _CEILING,
    "approve_additions": _SAFEGUARD,
    "approve_tables": _held,
    "approval_expires": _CEILING,
    "approval_ignores": _permitted,
    "apply_approved": _ranked(False, True),
    "allow": _kinds,
    "temporary_objects": _ranked(False, True),
    # Any change lets some bare name pass, or stand for another table.
    "search_path": _scalar(lambda _old, _new: False),
    "tables": _permitted,
    "write_tables": _permitted,
    "deny_tables": _denied,
    "deny_functions": _denied_functions,
    "mask": lambda old, new: _denied(old, new, "masks"),
    "mask_lookup": _permitted,
    "require_where": _SAFEGUARD,
    "max_rows_returned": _CEILING,
    "max_bytes_returned": _CEILING,
    "lock_timeout": _CEILING,
    "statement_timeout": _CEILING,
    "idle_in_transaction_timeout": _CEILING,
    "transaction_timeout": _CEILING,
    "retry_attempts": _CEILING,
    "retry_elapsed": _CEILING,
    "retry_cooldown": _FLOOR,
    "retry_scope": _ranked("agent", "session"),
    "checks": _checks,
}
