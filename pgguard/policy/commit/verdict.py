"""The rules that need nothing but the evidence: the row cap, destruction, loss and approval."""

from typing import Final

from pgguard.evidence.definitions import Tagged
from pgguard.evidence.from_text import estimate
from pgguard.evidence.model import Evidence, Loss, Precision, TableEffect
from pgguard.policy.commit.losses import Item, account_of_losses
from pgguard.policy.decide import wording
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.decide.rules import Rules
from pgguard.policy.decide.wording import count_of, first_few
from pgguard.policy.file.model import Profile
from pgguard.policy.file.patterns import denying
from pgguard.sql.facts import Statement

_ASK_AN_OPERATOR: Final = (
    "Check the WHERE clause and what cascades from it. If so large a change is really meant, stop "
    "and ask an operator."
)


class Breach:
    """A rule in the way of a commit. For approval, `happened` is a clause about "it"."""

    def __init__(self, refusal: Refusal, cause: Loss | TableEffect | None, label: str = "") -> None:
        self.refusal = refusal
        self.label = label  # the same in a few words
        # These two are for an estimate.
        self.statement: Statement | None = None if cause is None else cause.statement
        self.is_doubtful = isinstance(cause, Loss) and cause.is_doubtful


class Verdict:
    def __init__(self) -> None:
        self.refusals: list[Breach] = []  # which no approval lifts
        self.reasons: list[Breach] = []  # to ask a person
        self.destroyed: list[str] = []  # what an approval must list
        self.losses: list[Item] = []  # how much data goes, and what brings it back

    def ask(self, label: str, reason: str, cause: Loss | TableEffect | None = None) -> None:
        self.reasons.append(Breach(Refusal(Rule.APPROVAL_REQUIRED, reason, ""), cause, label))

    def list_losses(self, losses: list[Loss]) -> None:
        self.destroyed += [loss.words for loss in losses if loss.words not in self.destroyed]


def judge(profile: Profile, evidence: Evidence) -> Verdict:
    verdict = Verdict()
    needs_counts = profile.max_rows_changed or profile.checks or profile.asks
    if needs_counts and not evidence.is_counted:
        verdict.refusals.append(Breach(wording.unverifiable("track_counts is off"), None))
    if profile.max_rows_changed:
        _cap_rows(verdict, profile.max_rows_changed, evidence)
    if evidence.losses and profile.destructive != "allow":
        _weigh_losses(verdict, profile.destructive, evidence.losses)
    verdict.losses = account_of_losses(profile, evidence)
    if verdict.losses and profile.irreversible != "allow":
        _weigh_irreversible(verdict, profile.irreversible)
    if profile.approve_tables:
        _hold_tables(verdict, profile.approve_tables, evidence)
    if profile.approve_above_rows or profile.approve_above_rows_per_hour:
        _weigh_rows(verdict, profile, evidence)
    return verdict


def foresee(rules: Rules, runs: list[Tagged]) -> list[Breach]:
    """What a commit would meet, as far as its statements and their tags tell."""
    verdict = judge(rules.profile, estimate(runs, rules.is_exempt))
    for breach in verdict.reasons:
        breach.refusal.happened = f"This needs approval, because {breach.refusal.happened}."
    return verdict.refusals + verdict.reasons


def rows_towards_approval(profile: Profile, evidence: Evidence) -> int:
    if profile.approve_additions:
        return evidence.rows()
    return sum([t.updated - t.filled + t.deleted for t in evidence.tables if not t.is_new])


def _largest(evidence: Evidence) -> list[TableEffect]:
    return sorted(evidence.tables, key=lambda table: -table.rows)[:3]


def _uncounted(evidence: Evidence) -> list[TableEffect]:
    return [t for t in evidence.tables if t.is_foreign and t.precision is Precision.UNKNOWN]


def _cap_rows(verdict: Verdict, cap: int, evidence: Evidence) -> None:
    total = evidence.rows()
    if causes := [table for table in evidence.tables if table.emptied]:
        happened = f"truncated or rewrote {causes[0].name}"
    elif causes := _uncounted(evidence):
        happened = f"wrote to the foreign table {causes[0].name}, where rows cannot be counted"
    elif total > cap:
        causes = _largest(evidence)
        tables = ", ".join([f"{table.rows} in {table.name}" for table in causes])
        happened = f"changed {count_of(total, 'row')}, triggers and cascades included ({tables})"
    else:
        return
    happened = f"This transaction {happened}, and may change at most {count_of(cap, 'row')}."
    refusal = Refusal(Rule.TOO_MANY_ROWS, happened, _ASK_AN_OPERATOR)
    verdict.refusals.append(Breach(refusal, causes[0]))


def _weigh_losses(verdict: Verdict, destructive: str, losses: list[Loss]) -> None:
    words = [loss.words for loss in losses]
    surest = min(losses, key=lambda loss: loss.is_doubtful)
    if destructive == "refuse":
        verdict.refusals.append(Breach(wording.destructive(words), surest))
    else:
        verdict.ask("destructive", f"it is destructive: it would {first_few(words)}", surest)
        verdict.list_losses(losses)


def _weigh_irreversible(verdict: Verdict, irreversible: str) -> None:
    lost = [item for item in verdict.losses if item.is_irreversible]
    if not lost:
        return
    subjects = first_few([item.subject for item in lost])
    loss = f"lose {subjects} for good ({lost[0].why_not})"
    if irreversible == "refuse":
        verdict.refusals.append(Breach(wording.irreversible(loss), lost[0].cause))
    else:
        verdict.ask("irreversible", f"it is irreversible: it would {loss}", lost[0].cause)
        # So that an approval of what could be brought back does not cover its loss.
        verdict.list_losses([Loss(f"lose {item.subject} for good") for item in lost])


def _hold_tables(verdict: Verdict, patterns: tuple[str, ...], evidence: Evidence) -> None:
    listed = denying(patterns)
    held = [
        table
        for table in evidence.tables
        if table.is_redefined or table.rows or table in _uncounted(evidence)
        if any(listed.possibly(each.schema.lower(), each.name.lower()) for each in table.family)
    ]
    if held:
        names = first_few([table.name for table in held])
        verdict.ask("a protected table", f"any change to {names} needs approval", held[0])
        oids = {table.oid for table in held}
        verdict.list_losses([loss for loss in evidence.losses if loss.oid in oids])


def _weigh_rows(verdict: Verdict, profile: Profile, evidence: Evidence) -> None:
    truncations = [loss for loss in evidence.losses if loss.is_truncation and not loss.is_journaled]
    if truncations and profile.destructive == "allow":
        verdict.ask("TRUNCATE", "TRUNCATE removes rows that cannot be counted", truncations[0])
        verdict.list_losses(truncations)
    if uncounted := _uncounted(evidence):
        names = first_few([table.name for table in uncounted])
        verdict.ask("uncounted rows", f"its rows in the foreign table {names} cannot be counted")
        verdict.list_losses([Loss(f"change any rows of {table.name}") for table in uncounted])
    rows, most = rows_towards_approval(profile, evidence), profile.approve_above_rows
    if most and rows > most:
        reason = f"it changes {wording.rows(rows)}, and more than {most:,} need approval"
        verdict.ask(f"more than {wording.rows(most)}", reason, _largest(evidence)[0])
