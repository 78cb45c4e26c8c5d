"""The first phase of a commit: asks the server what the transaction did, and makes the evidence.

The usual transaction needs one round trip. One that changed the catalog needs another.
"""

from collections.abc import Generator
from typing import Final

from pgguard.evidence import answers, probes
from pgguard.evidence.answers import Families
from pgguard.evidence.catalog import Catalog
from pgguard.evidence.definitions import (
    add_catalog,
    add_families,
    add_large_objects,
    count_foreign_rows,
)
from pgguard.evidence.from_server import Account
from pgguard.evidence.model import Evidence
from pgguard.policy.commit.undoing import why_not_undoable
from pgguard.policy.decide.block import Writing
from pgguard.schema import calls
from pgguard.session.guards import journal, ledger, modes, repeats
from pgguard.session.guards.counting import ask_account, read_account
from pgguard.session.guards.guard_set import GuardSet
from pgguard.session.guards.keeping import Kept
from pgguard.session.guards.reshaping import ask_contents, read_contents
from pgguard.session.guards.work import WAIT, Refused, Work
from pgguard.session.state.internal import InternalQuery

_FIRE_DEFERRED: Final = b"SET CONSTRAINTS ALL IMMEDIATE"


class Gathered:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence = evidence
        self.was_asked = False  # the server gave its account
        self.is_read_only = False
        self.has_requests = False  # the role has some that have not expired
        self.earlier_run: InternalQuery | None = None
        self.follow_ddl: InternalQuery | None = None  # watches the tables that it made


def gather(guards: GuardSet, in_detail: bool) -> Generator[list[InternalQuery], None, Gathered]:
    """`in_detail` is for a preview, which wants an account under any profile, and column names."""
    work = guards.work
    rules, block = work.rules, work.block
    wants_account = work.has_run_a_query and (rules.guards_all or block.has_written())
    wants_account = in_detail or (wants_account and rules.gathers)
    if wants_account and work.has_run_a_query and rules.journals and not ledger.is_checked(work):
        yield WAIT
    batch = modes.stop_if_written(work)
    if wants_account or (rules.times_statements and work.has_run_a_query and block.has_written()):
        # So that checks see what they do, and a timeout can stop them with no COMMIT queued.
        batch.append(
            InternalQuery(_FIRE_DEFERRED, awaited=rules.times_statements, shows_notices=True)
        )
    isolation = modes.ask_isolation(work)
    written = _ask_whether_written(work)
    account = _ask_account(work, in_detail) if wants_account else None
    names_tables = wants_account and (rules.has_checks or bool(work.profile.approve_tables))
    families = work.probe(probes.FAMILIES) if names_tables else None
    earlier_run = _look_for_earlier_run(guards) if wants_account else None
    for own in (isolation, written, account, families, earlier_run):
        if own is not None:
            batch.append(own)
    if in_detail and not rules.gathers and work.dialect.current.version >= probes.FIRST_TO_FLUSH:
        batch.append(InternalQuery(b"SELECT " + probes.FLUSH_WHEN_IDLE))
    if batch:
        yield batch
    if block.active_key() or rules.require_key:
        yield WAIT  # for the tags, which tell whether it wrote, and go into the receipt
    if isolation is not None:
        modes.require_isolation(work, isolation)
    gathered = Gathered(Evidence([], []))
    if account is not None:
        gathered = yield from _read(guards, account, families)
        gathered.earlier_run = earlier_run
    if written is not None:
        _enter_whether_written(work, written)
    if account is not None and rules.gathers and work.wrote():
        _require_ledger_fit(work, account)
    return gathered


def _ask_whether_written(work: Work) -> InternalQuery | None:
    block = work.block
    holds_marker = bool(block.active_key()) and not block.began_read_only()
    if block.writing is not Writing.POSSIBLE or holds_marker:
        return None
    has_asked = work.attempt.may_have_asked_for_xid()
    return InternalQuery(probes.HAS_WRITTEN_BEYOND_XID if has_asked else probes.HAS_WRITTEN)


def _enter_whether_written(work: Work, written: InternalQuery) -> None:
    attempt = work.attempt
    attempt.note_transaction_id(work.dialect.decode(written.row(2)[1]))
    if written.value() == b"f" and attempt.write_count and not attempt.changed_rows:
        attempt.wrote_nothing()


def _ask_account(work: Work, in_detail: bool) -> InternalQuery:
    if ledger.is_current(work):
        return InternalQuery(calls.gather(work.rules.journals, work.rules.asks, in_detail))
    return ask_account(work, True)


def _look_for_earlier_run(guards: GuardSet) -> InternalQuery | None:
    """Now if it can be, to spare the claim a round trip."""
    work, digest, scopes = guards.work, guards.digest, guards.scopes
    if digest is None or scopes is None or not (scopes.is_known() and ledger.is_current(work)):
        return None
    if work.block.active_key() or work.is_exempt() or not work.block.has_written():
        return None
    return repeats.look_up(work, digest.in_scope(scopes.digest(work)), True)


def _require_ledger_fit(work: Work, account: InternalQuery) -> None:
    ledger.require_fit_for_writes(work)
    if account.sql != probes.RUN and work.rules.asks and account.row(5)[4] == b"t":
        raise Refused(ledger.can_be_changed())


def _read(
    guards: GuardSet, answered: InternalQuery, families: InternalQuery | None
) -> Generator[list[InternalQuery], None, Gathered]:
    work, counting = guards.work, guards.counting
    account = read_account(work, answered)
    catalog: Catalog | None = None
    if counting is not None and counting.has_begun():
        is_level = (
            account.catalog_counters == counting.catalog_counters(work) and account.is_counted
        )
        if guards.reshaping is not None and not is_level:
            catalog = yield from guards.reshaping.conclude(work, counting)
    baseline = {} if counting is None else counting.baseline()
    altered = [] if catalog is None else catalog.altered()
    kept = None if guards.keeping is None else Kept(work, guards.keeping, baseline)
    if kept is not None and catalog is not None and not guards.definition:
        altered = yield from kept.journal_truncations(account, catalog)
    evidence = account.evidence(baseline, altered)
    attempt = work.attempt
    if catalog is not None and counting is not None:
        outlasted = yield from _outlasting(work, catalog, account)
        add_catalog(evidence, catalog, outlasted, attempt.runs())
    if kept is not None:
        yield from kept.add_to(evidence)
    if catalog is not None and counting is not None:
        add_large_objects(evidence, counting.catalog_counters(work), account.catalog_counters)
    if families is not None:
        add_families(evidence, answers.read(work.text_of(families) or "[]", Families), catalog)
    if evidence.has_foreign_table() and attempt.write_count == len(attempt.writes):
        count_foreign_rows(evidence, attempt.runs())
    if guards.sweeps is not None:
        guards.sweeps.add_to(work, evidence, catalog)
    if guards.definition and not evidence.unrecorded:
        evidence.note_unrecorded(f"it ran {guards.definition}")

    gathered = Gathered(evidence)
    gathered.was_asked = True
    if catalog is not None and ledger.is_current(work) and not account.is_read_only:
        gathered.follow_ddl = journal.follow_ddl(catalog)
    gathered.is_read_only = account.is_read_only
    is_from_ledger = answered.sql != probes.RUN
    gathered.has_requests = not is_from_ledger or answered.row(4)[3] == b"t"
    if counting is not None:
        _enter_in_receipt(work, evidence)
    if is_from_ledger and work.rules.journals and evidence.transaction_id:
        if account.silenced or answered.row(3)[2] != b"t":
            raise Refused(journal.unrecorded("switched the journal off"))
    return gathered


def _outlasting(
    work: Work, catalog: Catalog, account: Account
) -> Generator[list[InternalQuery], None, set[int]]:
    """A truncation sets the counters back, so it leaves no more rows than they call inserted."""
    tally = account.tally()
    inserted = {oid: tally[oid][0] if oid in tally else 0 for oid in catalog.suspects()}
    if not inserted:
        return set()
    contents = ask_contents(work, inserted)
    yield [contents]
    return {each.oid for each in read_contents(work, contents) if each.has_more}


def _enter_in_receipt(work: Work, evidence: Evidence) -> None:
    attempt = work.attempt
    attempt.note_transaction_id(evidence.transaction_id)
    if work.rules.journals:
        why_not = why_not_undoable(evidence)
        if why_not and any(loss.subject and not loss.why_lost for loss in evidence.losses):
            why_not += " (`pgguard restore` brings back what it destroyed)"
        attempt.note_undoable(why_not)
        attempt.note_unwatched(journal.unwatched(evidence))
    if any(table.is_written for table in evidence.tables):
        attempt.note_writing()
    if evidence.is_counted or work.rules.journals:
        attempt.note_changes({table.name: table.rows for table in evidence.changed()})
