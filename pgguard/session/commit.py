"""What must be established before a commit may be sent."""

from pgguard.ledger import survey
from pgguard.policy.decide import wording
from pgguard.policy.decide.standing import Phase, Wrapper, Writing
from pgguard.session import checks, keys
from pgguard.session.failures import caught_writing, refuse
from pgguard.session.state import State, Steps
from pgguard.session.upstream import ask, send_own, settle


def certify(s: State) -> Steps:
    standing = s.standing
    attempt = s.attempt
    if standing.writing is Writing.BLOCKED or s.rules.read_only:
        # READ ONLY lets some writes through, and a function can lift it.
        answer = yield from ask(s, survey.HAS_WRITTEN)
        if answer.value() != b"f":
            yield from refuse(s, caught_writing(s), None)
    if s.rules.interrupts or standing.wrapper is not Wrapper.READ_ONLY:
        yield from settle(s)
    evidence = s.evidence()
    wrote = attempt.write_count > 0
    if evidence.surveyed:
        changed = yield from checks.verify(s)
        wrote = wrote or changed
    if wrote and standing.writing is Writing.POSSIBLE and not evidence.claimed:
        answer = yield from ask(s, survey.HAS_WRITTEN)
        if answer.value() == b"f":
            wrote = attempt.writing = False
            attempt.keep_writes(0, 0)
    if not wrote:
        return
    key = standing.active_key()
    if not key and s.rules.require_key:
        yield from refuse(s, wording.key_required(), None)
    if key and not evidence.claimed:
        yield from keys.claim_key(s, key, standing.digest)
    yield from keys.seal(s)


def commit_wrapper(s: State) -> Steps:
    """Leaves the COMMIT in flight. If what it follows has failed, it rolls back instead."""
    assert s.standing.phase is Phase.IDLE
    yield from certify(s)
    send_own(s, b"COMMIT", (), True)
    s.standing.wrapper = Wrapper.NONE
