"""The proxy's verdicts on a text, worked out with no database."""

from dataclasses import dataclass, replace
from typing import Final

from pgguard.evidence.definitions import Tagged
from pgguard.evidence.from_text import CREATES
from pgguard.policy.commit.verdict import Breach, foresee
from pgguard.policy.decide import wording
from pgguard.policy.decide.block import Block, Wrapper, ends_transaction
from pgguard.policy.decide.plan import Plan, QueryNames, QueryPlan
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Rules
from pgguard.policy.file.model import Policy, Profile
from pgguard.policy.file.patterns import denying
from pgguard.policy.file.values import format_size
from pgguard.policy.review.overlap import TooIntricateError, cases
from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Control, Dialect, Kind, Statement

WRAPPED: Final = {
    Wrapper.NONE: "",
    Wrapper.READ_ONLY: "It runs in a read-only transaction, and is refused if it tries to write.",
    Wrapper.READ_WRITE: "It runs in a transaction that pgguard opens and commits.",
}
_PROVISO: Final = (
    "Only the server can tell if it finds nothing lasting to change, and then it commits."
)
_DOUBT: Final = (
    "Only the server can tell: if no value changes, as for a longer varchar, it commits."
)


class LoginError(Exception):
    """The login has no one profile. The message is for the user."""


@dataclass(frozen=True)
class Verdict:
    statement: str
    kind: str | None
    verdict: str
    rule: str | None
    reason: str


def profile_for(policy: Policy, user: str, database: str | None) -> Profile:
    """With no database, the only profile that the user can get."""
    try:
        databases = (
            [database] if database else cases([p.databases for p in policy.profiles]).values()
        )
    except TooIntricateError as error:
        raise LoginError("the profile may depend on the database: add --database") from error
    matches = {p.name: p for name in databases if (p := policy.match(user, name))}
    if not matches:
        place = f" on the database {database!r}" if database else ""
        raise LoginError(f"no profile matches the user {user!r}{place}, so its login is refused")
    if len(matches) > 1:
        names = " or ".join(map(repr, matches))
        raise LoginError(f"the profile is {names}, depending on the database: add --database")
    return matches.popitem()[1]


def explain_text(rules: Rules, text: bytes, in_transaction: bool = False) -> list[Verdict]:
    """The verdicts on a text sent as one Query on a new session."""
    script = analyze(text, Dialect())
    if script.problem is not None:
        return [_refused("(the whole text)", None, wording.unreadable(script.problem))]
    names = QueryNames()
    statements = tuple(names.resolve(statement) for statement in script.statements)
    block = Block()
    if in_transaction:
        block.assume_open()
    query = QueryPlan(rules, block, statements, False)
    while query.advance():
        pass
    verdicts = []
    earlier: list[Tagged] = []  # what the transaction has defined so far
    for statement, plan in zip(statements, query.plans, strict=True):
        verdict = _verdict(statement, plan, rules)
        if plan.refusal is None:
            breaches = foresee(rules, [*earlier, (statement, -1)])
            own = [breach for breach in breaches if breach.statement is statement]
            verdict = _at_commit(verdict, statement, rules.profile, own)
        verdicts.append(verdict)
        if ends_transaction(statement):
            earlier = []
        elif statement.command.startswith(CREATES):
            earlier.append((statement, -1))
    return verdicts


def _at_commit(
    verdict: Verdict, statement: Statement, profile: Profile, breaches: list[Breach]
) -> Verdict:
    """Adds what the text foretells of the rules that go by the server's evidence."""
    notes = [verdict.reason]
    if breaches:
        first = breaches[0]
        notes += [breach.refusal.happened for breach in breaches]
        notes.append(_DOUBT if first.is_doubtful else _PROVISO)
        if first.is_doubtful:
            verdict = replace(verdict, verdict="unknown", rule=first.refusal.rule.value)
        elif first.refusal.rule is not Rule.APPROVAL_REQUIRED:
            verdict = replace(verdict, verdict="refused", rule=first.refusal.rule.value)
    elif statement.hides_sql and profile.destructive != "allow" and not profile.read_only:
        notes.append("Only the server can tell whether it destroys anything.")
    if profile.irreversible != "allow" and verdict.verdict == "allowed":
        notes.append(_irreversible_if(statement, profile))
    notes += _of_masks(statement, profile)
    is_counted = profile.approve_additions or statement.command not in ("INSERT", "COPY")
    if statement.kind is Kind.WRITE and is_counted and verdict.verdict == "allowed":
        if rows := profile.approve_above_rows:
            notes.append(f"It needs approval if its transaction changes more than {rows} rows.")
        if rows := profile.approve_above_rows_per_hour:
            notes.append(f"It needs approval past {rows} unapproved rows in an hour.")
    if profile.apply_approved and any("needs approval" in note for note in notes):
        notes.append("Once approved, it is run by pgguard, if --passfile has the role's login.")
    return replace(verdict, reason=" ".join(filter(None, notes)))


def _irreversible_if(statement: Statement, profile: Profile) -> str:
    fate = "It needs approval" if profile.irreversible == "approve" else "It is refused"
    if statement.doom is not None and (statement.destroys or statement.doom.cascades):
        most = format_size(profile.keep_destroyed)
        return f"What it destroys is copied first. {fate} if that fails, or takes over {most}."
    if statement.destroys or statement.hides_sql:
        return f"{fate} if it destroys data, since pgguard can make no copy ahead of it."
    if statement.kind is Kind.WRITE and statement.command not in ("INSERT", "COPY"):
        return f"{fate} if a table is not watched, or its transaction also runs DDL."
    return ""


def _of_masks(statement: Statement, profile: Profile) -> list[str]:
    masked = denying([each.rpartition(".")[0] for each in profile.mask])
    return [
        f"It reads masks for the masked columns of {table}, and gets masked_column if it needs "
        "their values."
        for table in statement.tables
        if masked.possibly(table.schema.lower(), table.name.lower())
    ][:1]


def _verdict(statement: Statement, plan: Plan, rules: Rules) -> Verdict:
    text = statement.redacted or statement.command
    if plan.refusal is not None:
        return _refused(text, statement.kind.value, plan.refusal)
    begins = statement.control is Control.BEGIN
    reason = WRAPPED[plan.wrapper] if rules.enforcing and not begins else ""
    return Verdict(text, statement.kind.value, "allowed", None, reason)


def _refused(text: str, kind: str | None, refusal: Refusal) -> Verdict:
    reason = f"{refusal.happened} {refusal.advice}"
    return Verdict(text, kind, "refused", refusal.rule.value, reason)
