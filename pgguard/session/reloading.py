"""When a session takes a reloaded policy: at each new transaction, and each fenced request."""

from pgguard.policy.decide.block import Phase, Wrapper
from pgguard.policy.decide.pins import other_search_path
from pgguard.policy.decide.rules import Rules
from pgguard.session import closing
from pgguard.session.context import Context
from pgguard.session.state.masks import enforced_masks
from pgguard.sql.facts import Control


def is_stale(s: Context) -> bool:
    return s.generation != s.services.generation


def follow_policy(s: Context, mid_query: bool) -> None:
    is_fenced = s.block.phase is Phase.FENCED
    if s.request.failure is not None or s.server.queue.head is not None:
        return
    if s.dismissal is not None:
        is_between = s.transaction.attempt.statement_count == 0 and s.block.wrapper is Wrapper.NONE
        if is_between:
            raise closing.dismissed(s)
        return
    if s.request.started > 0 if is_fenced else _has_begun(s):
        return
    rules = s.services.rules_for(s.record.vitals.login)
    if rules is None:
        raise closing.no_profile(s)
    if rules.enforcing and _contradicts(s, rules.profile.search_path):
        raise closing.path_pinned(s)
    if not set(enforced_masks(rules)) <= set(enforced_masks(s.rules)):
        raise closing.masks_more(s)
    # Observing would let the rest of a failed unit, or of a Query in pieces, commit by itself.
    if rules.enforcing or not (is_fenced or mid_query):
        pinned = _pin_of(rules)
        if pinned != _pin_of(s.rules):
            s.settings.set_pin_unchecked(pinned is not None and _chosen_path(s) is None)
        s.adopt(rules)


def _pin_of(rules: Rules) -> tuple[str, ...] | None:
    return rules.profile.search_path if rules.enforcing else None


def _chosen_path(s: Context) -> str | None:
    chosen = s.settings.search_path
    return s.record.vitals.login.search_path if chosen is None else chosen


def _contradicts(s: Context, pinned: tuple[str, ...] | None) -> bool:
    """Whether bare names would silently stop meaning what the client asked for."""
    chosen = _chosen_path(s)
    return bool(pinned and chosen is not None and other_search_path(pinned, (chosen,)))


def _has_begun(s: Context) -> bool:
    transaction = s.transaction
    if transaction.guards is not None or s.block.wrapper is not Wrapper.NONE:
        return True
    if s.portals.any_unstarted():
        return True  # it was bound for the old policy's guards
    attempt = transaction.attempt
    if attempt.statement_count == 1 and attempt.statements[0].control is Control.BEGIN:
        return transaction.follows_generation != s.services.generation
    return attempt.statement_count > 0
