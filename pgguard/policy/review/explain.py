"""The proxy's verdicts on a text, worked out with no database."""

from dataclasses import dataclass, replace
from typing import Final

from pgguard.policy.decide import wording
from pgguard.policy.decide.block import Block, Wrapper
from pgguard.policy.decide.plan import Plan, QueryNames, QueryPlan
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Rules
from pgguard.policy.file.model import Policy, Profile
from pgguard.policy.file.patterns import denying
from pgguard.policy.review.overlap import TooIntricateError, cases
from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Control, Dialect, Kind, Statement

WRAPPED: Final = {
    Wrapper.NONE: "",
    Wrapper.READ_ONLY: "It runs in a read-only transaction, and is refused if it tries to write.",
    Wrapper.READ_WRITE: "It runs in a transaction that pgguard opens and commits.",
}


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
    has_created = False
    for statement, plan in zip(statements, query.plans, strict=True):
        verdict = _verdict(statement, plan, rules)
        if plan.refusal is None:
            verdict = _at_commit(verdict, statement, rules, has_created)
        verdicts.append(verdict)
        has_created = has_created or statement.command.startswith(("CREATE", "SELECT INTO"))
    return verdicts


def _at_commit(verdict: Verdict, statement: Statement, rules: Rules, has_created: bool) -> Verdict:
    """Adds what the text foretells of the rules that go by the server's evidence."""
    profile = rules.profile
    notes = [verdict.reason]
    spared = "update" if rules.is_exempt(statement) else ""
    sweeps = [f"{s.verb}s every row of {s.table}" for s in statement.sweeps if s.verb != spared]
    loss = " and ".join(filter(None, [statement.destroys, *sweeps]))
    if loss and profile.destructive != "allow":
        fate = "needs approval" if profile.destructive == "approve" else "is refused"
        notes.append(f"It {loss}, which {fate} unless that is temporary or the transaction's own.")
        if profile.destructive == "refuse" and not has_created:
            return replace(verdict, verdict="refused", rule=Rule.DESTRUCTIVE.value, reason=notes[1])
    held = denying(profile.approve_tables)
    tables = [t for t in statement.targets if held.possibly(t.schema.lower(), t.name.lower())]
    if tables:
        proviso = "" if tables[0].schema else ", if approve_tables covers its schema"
        notes.append(f"A change to {tables[0]} needs approval{proviso}.")
    elif statement.kind is Kind.WRITE:
        if rows := profile.approve_above_rows:
            notes.append(f"It needs approval if its transaction changes more than {rows} rows.")
        if rows := profile.approve_above_rows_per_hour:
            notes.append(f"It needs approval past {rows} unapproved rows in an hour.")
    return replace(verdict, reason=" ".join(filter(None, notes)))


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
