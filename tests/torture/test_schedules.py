"""Concurrent sessions that break no rule end as they do on Postgres alone."""

import itertools
import random
from collections import Counter, defaultdict
from contextlib import ExitStack, contextmanager

import pytest
from torture import chores, lockers, scale, shipped
from torture.findings import Findings
from torture.lockers import LEVELS, Locker
from torture.policies import deal
from torture.schedules import WAITS, Schedule
from torture.units import require

from support.journal import watch
from support.proxy import policy_toml
from support.wire import connect

SESSIONS = 4
SCHEDULES_PER_PROFILE = 8
CONFLICT = "40001"
CANCELLED = "57014"
GAVE_UP = ("55P03", CANCELLED)
END_SESSIONS = """
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE datname = current_database() AND usename = 'agent'
"""


def check(form, table, query):
    return {"name": f"{form} {table}", "tables": [f"public.{table}"], form: query}


# Every transaction keeps all of these, whatever the others do.
CONSERVED = check("unchanged", "wallets", "SELECT sum(balance) FROM public.wallets")
UNRELATED = check("unchanged", "elsewhere", "SELECT sum(amount) FROM public.elsewhere")
FUNDED = check("before", "entries", "SELECT count(*) > 0 FROM public.wallets")
SMALL = check("after", "entries", "SELECT min(amount) >= -80 FROM public.entries")
CHOICES = {
    "check": [[], [UNRELATED], [CONSERVED], [FUNDED], [SMALL], [CONSERVED, FUNDED, SMALL]],
    "autocommit_writes": ["refuse", "single", "allow"],
    "recovery": ["rollback", "savepoint", "off"],
    "savepoint_grace": ["1h"],
    "max_rows_changed": [None, 100],
    "max_rows_returned": [None, None, 100],
    "statement_timeout": [None, None, "1h"],
    "duplicate_window": [None, None, "1h"],
}
# The least that 1,000 schedules must reach.
FLOORS = {
    "committed": 1000,
    "committed as serializable": 150,
    "chores done": 300,
    "failed with 40001": 100,
    "schedules compared whole": 800,
    "waited for a row or table lock": 250,
    "waited for an advisory lock": 50,
}


class Rig:
    """Plays each schedule through the proxy, and then directly."""

    def __init__(self, db, proxy):
        self.db = db
        self.proxy = proxy
        self.reached = Counter()
        self.first_tags = itertools.count(1, 100 * SESSIONS)
        self.names = (f"locker{number}" for number in itertools.count())
        db.execute(lockers.SCHEMA)
        db.execute(f"ALTER DATABASE {db.name} SET deadlock_timeout = '1h'")
        watch(db)
        self.witness = db.cleanup.enter_context(db.server.connect(db.name))

    @contextmanager
    def seated(self, profile):
        """`profile` is a generated one's settings, or the name of a shipped policy."""
        if profile in shipped.NAMES:
            policy, settings = shipped.text_of(profile), shipped.settings_of(profile)
        else:
            settings = {key: value for key, value in profile.items() if value}
            policy = policy_toml(**settings)
        self.profile = defaultdict(bool, settings)
        self.proxy.reload(policy)
        self.cancels = Counter()  # by session
        self.witness.execute(shipped.LET_AN_HOUR_PASS)
        self.witness.execute(END_SESSIONS)  # which a finding may have left deadlocked
        self.witness.execute(f"VACUUM wallets, entries, {', '.join(chores.TABLES)}")
        least = {"default_transaction_isolation": self.least}
        with ExitStack() as stack:
            # Each has a name, and so a retry budget, of its own.
            dsns = [self.proxy.dsn_for(application_name=next(self.names)) for _ in range(SESSIONS)]
            self.guarded = [stack.enter_context(connect(dsn)) for dsn in dsns]
            self.direct = [
                stack.enter_context(connect(self.db.dsn, **least)) for _ in range(SESSIONS)
            ]
            yield

    @property
    def least(self):
        return self.profile["isolation"] or LEVELS[0]

    def play(self, seed):
        first_tag = next(self.first_tags)
        ours, state = self._run(seed, first_tag, self.guarded, LEVELS[0])
        self.cancels.update(move.session for move in ours if move.result == CANCELLED)
        # What little Postgres leaves to chance may need another try.
        for _ in range(5):
            theirs, expected = self._run(seed, first_tag, self.direct, self.least)
            pairs = itertools.zip_longest(ours, theirs)
            parted = next((at for at, pair in enumerate(pairs) if not _agree(*pair)), None)
            if parted is None and state == expected:
                self._count(ours)
                return
            if parted is not None and (cause := self._excuse(ours, theirs, parted)):
                self.reached[f"parted by {cause}"] += 1
                return
        how = "ended in other data" if state != expected else "went otherwise"
        lines = [f"{self.profile}, seed {seed}", *map(str, ours[: (parted or len(ours)) + 1])]
        lines += [f"directly: {theirs[parted or 0 :][:1]}", f"{state}", f"directly: {expected}"]
        require(False, "P5", "\n".join([f"a schedule {how} than on Postgres alone", *lines]))

    def _run(self, seed, first_tag, clients, least):
        self.witness.execute(lockers.RESET)
        sessions = [
            Locker(f"{seed}-{n}", itertools.count(first_tag + 100 * n), self.profile, least)
            for n in range(random.Random(seed).randint(2, SESSIONS))
        ]
        moves = Schedule(seed, sessions, clients, self.witness).run()
        state = self.witness.execute(lockers.STATE).fetchall()
        told = sorted(entry for each in sessions for entry in each.committed)
        kept = [row for row in state if row[0] > 0]
        story = "\n".join(map(str, moves))
        require(kept == told, "P2", f"told that {told} committed, but found {kept}\n{story}")
        return moves, [*state, self.witness.execute(chores.PROGRESS).fetchone()]

    def _excuse(self, ours, theirs, at):
        """Why the runs may differ from this move on, each in a way that Postgres allows."""
        if ours[at].result == "budget_exhausted":
            spent = self.cancels[ours[at].session] >= self.profile["retry_attempts"] > 0
            return "the retry budget" if spent else None
        # What a check or the ledger reads can change which serializable transaction must fail.
        keyed = self.profile["duplicate_window"] or any("pgguard" in each.sql for each in ours)
        if keyed or self.profile["check"] not in (False, [UNRELATED]):
            if any(m.serializable and m.result == CONFLICT for m in (ours[at], theirs[at])):
                return "a serialization failure"
        # A read in a savepoint of its own keeps the transaction's locks if it fails. If it took
        # a row lock, Postgres has the waiter sleep past ROLLBACK TO, until the transaction ends.
        if self.profile["recovery"] == "savepoint":
            earlier = [move.result for move in ours[:at] if move.session == theirs[at].session]
            cause = ours[at - 1]
            failed_read = cause.sql.startswith("SELECT") and cause.result in (CONFLICT, *GAVE_UP)
            if earlier[-1:] == [WAITS] and (failed_read or cause.sql == "ROLLBACK TO s"):
                return "a longer wait behind a read's savepoint"
        return None

    def _count(self, moves):
        self.reached["schedules compared whole"] += 1
        self.reached["requests compared"] += sum(move.result != WAITS for move in moves)
        for move in moves:
            if move.result == WAITS:
                kind = "an advisory" if "advisory" in move.sql else "a row or table"
                self.reached[f"waited for {kind} lock"] += 1
            elif isinstance(move.result, str):
                self.reached[f"failed with {move.result}"] += 1
            elif any(move.sql == chore.sql for chore in chores.CHORES.values()):
                self.reached["chores done"] += 1
            elif move.result[0] == ["COMMIT"]:
                self.reached["committed"] += 1
                self.reached["committed as serializable"] += move.serializable


def _agree(ours, theirs):
    return ours and theirs and (ours.session, ours.result) == (theirs.session, theirs.result)


@scale.sharded
@pytest.mark.parametrize(
    ("choices", "share"),
    [
        pytest.param(CHOICES | {"isolation": [None]}, 0.5, id="as asked"),
        pytest.param(CHOICES | {"isolation": LEVELS[1:]}, 0.25, id="raised"),
        pytest.param(None, 0.25, id="shipped"),
    ],
)
@pytest.mark.timeout(600 + scale.SCHEDULES)
def test_a_schedule_that_breaks_no_rule_ends_as_on_postgres_alone(
    db, guard, report, seed, choices, share
):
    rig, findings = Rig(db, guard(private=True)), Findings()
    count = -(-int(scale.SCHEDULES * share) // SCHEDULES_PER_PROFILE)
    profiles = deal(choices, count, seed) if choices else (shipped.NAMES * count)[:count]
    for number, profile in enumerate(profiles):
        with findings.noting(), rig.seated(profile):
            for each in range(SCHEDULES_PER_PROFILE):
                rig.play(f"{seed}-{share}-{bool(choices)}-{number}-{each}")

    if scale.IS_LONG:
        title = f"Schedules under {'generated' if choices else 'shipped'} policies"
        report(f"{title} on Postgres {db.server.version}, seed {scale.SEED}", rig.reached)
    if findings.counts:
        pytest.fail(str(findings), pytrace=False)
    assert not scale.shortfalls(rig.reached, FLOORS, count * SCHEDULES_PER_PROFILE)
