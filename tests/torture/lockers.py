"""Generated sessions that share a few wallets, and guard their work with locks as programs do.

A session is a generator: it yields requests, is sent each reply, and decides by what it read. Its
choices come from its seed alone, so given the same replies it sends the same requests again.
"""

import random
from contextlib import suppress
from typing import NamedTuple

from torture import chores

WALLETS = (1, 2, 3)
FUNDS = 100
LEVELS = ("read committed", "repeatable read", "serializable")
SCHEMA = f"""{chores.SCHEMA}
CREATE TABLE wallets (id int PRIMARY KEY, balance int NOT NULL);
CREATE TABLE entries (tag int, wallet int, amount int);
CREATE TABLE elsewhere (amount int);
CREATE FUNCTION enter(int, int, int) RETURNS void LANGUAGE sql
    AS 'INSERT INTO entries VALUES ($1, $2, $3)';
GRANT ALL ON wallets, entries, elsewhere TO PUBLIC;
"""
RESET = f"""{chores.EMPTY} {chores.restock(60)}
DELETE FROM entries;
DELETE FROM wallets;
INSERT INTO wallets SELECT id, {FUNDS} FROM unnest(ARRAY{list(WALLETS)}) id;
INSERT INTO entries SELECT 0, id, balance FROM wallets
"""
STATE = "SELECT -1, id, balance FROM wallets UNION ALL TABLE entries ORDER BY 1, 2, 3"
LOCKS = [
    *["SELECT id FROM wallets WHERE id = {} FOR UPDATE"] * 3,
    "SELECT id FROM wallets WHERE id = {} FOR NO KEY UPDATE",
    "SELECT id FROM wallets WHERE id = {} FOR SHARE",
    "SELECT id FROM wallets WHERE id = {} FOR UPDATE NOWAIT",
    "SELECT id FROM wallets WHERE id = {} FOR UPDATE SKIP LOCKED",
    "UPDATE wallets n{1} SET balance = balance WHERE id = {0}",  # the alias makes it no repeat
    *["SELECT pg_advisory_xact_lock({})"] * 3,
    "SELECT pg_advisory_xact_lock_shared({})",
    "SELECT pg_try_advisory_xact_lock({})",
    "LOCK entries IN SHARE ROW EXCLUSIVE MODE",
]
ENTRIES = ["INSERT INTO entries VALUES ({}, {}, {})"] * 3 + ["SELECT enter({}, {}, {})"]


class Ask(NamedTuple):
    statements: tuple[str, ...]
    may_wait: bool = False


class FailedError(Exception):
    pass


class Locker:
    """`least` is the isolation level below which it will not go, as if a profile had raised it."""

    def __init__(self, seed, tags, profile, least=LEVELS[0]):
        self.chance = random.Random(seed)
        self.tags = iter(tags)
        self.profile = profile
        self.least = least
        self.extended = self.chance.random() < 0.5
        self.level = LEVELS[0]  # of its current transaction
        self.entered = []
        self.committed = []  # the entries that it was told are kept

    def requests(self, usual_level):
        for _ in range(self.chance.randint(1, 2)):
            self.level = self.chance.choice([usual_level] * 4 + list(LEVELS))
            self.entered = []
            wallet = self.chance.choice(WALLETS[:1] * 3 + WALLETS)
            units = [self._transaction] * 8 + [self._under_a_session_lock]
            units += [self._lone_write] * (self.profile["autocommit_writes"] != "refuse")
            # With no journal, duplicate_window cannot tell one row of a queue from the next.
            units += (
                [self._loop] * 2 * (self.profile["journal"] or not self.profile["duplicate_window"])
            )
            try:
                yield from self.chance.choice(units)(wallet)
            except FailedError:
                yield Ask(("ROLLBACK",))
                yield Ask(("SELECT pg_advisory_unlock_all()",))

    @property
    def is_serializable(self):
        return "serializable" in (self.level, self.least, self.profile["isolation"])

    def _ask(self, *statements, may_wait=False):
        reply = yield Ask(statements, may_wait)
        if reply.errors:
            raise FailedError
        return reply

    def _transaction(self, wallet):
        level = max(self.level, self.least, key=LEVELS.index)
        key = f"/* pgguard key='{next(self.tags)}' */ " * (self.chance.random() < 0.25)
        openings = [[f"BEGIN ISOLATION LEVEL {level}"]] * 2
        openings.append(["BEGIN", f"SET TRANSACTION ISOLATION LEVEL {level}"])
        first, *rest = self.chance.choice(openings)
        yield from self._ask(key + first, *rest)
        jobs = [self._withdraw] * 5 + [self._transfer] * 2 + [self._look, self._try_and_undo]
        yield from self.chance.choice(jobs)(wallet)
        if self.chance.random() < 0.4:
            yield from self.chance.choice(jobs)(self.chance.choice(WALLETS))
        reply = yield from self._ask(self.chance.choice(["COMMIT"] * 7 + ["ROLLBACK"]))
        if reply.tags == ["COMMIT"]:
            self.committed += self.entered

    def _under_a_session_lock(self, wallet):
        yield from self._ask(f"SELECT pg_advisory_lock({wallet})", may_wait=True)
        yield from self._transaction(wallet)
        yield from self._ask(f"SELECT pg_advisory_unlock({wallet})")

    def _loop(self, _wallet):
        level = max(self.level, self.least, key=LEVELS.index)
        for name in self.chance.choice(chores.LOOPS):
            yield from self._ask(f"BEGIN ISOLATION LEVEL {level}")
            yield from self._ask(chores.CHORES[name].sql, may_wait=True)
            yield from self._ask("COMMIT")

    def _lone_write(self, wallet):
        self.level = LEVELS[0]
        shift = f"CASE id WHEN {wallet} THEN -1 ELSE 1 END * {next(self.tags)}"
        pair = f"{wallet}, {wallet % len(WALLETS) + 1}"
        sql = f"UPDATE wallets SET balance = balance + {shift} WHERE id IN ({pair})"
        yield from self._ask(sql, may_wait=True)

    def _withdraw(self, wallet):
        lock = self.chance.choice(LOCKS).format(wallet, next(self.tags))
        yield from self._ask(lock, may_wait=True)
        reply = yield from self._ask(f"SELECT sum(amount) FROM entries WHERE wallet = {wallet}")
        if int(reply.value) >= 80:
            yield from self._enter(wallet, -80)

    def _transfer(self, wallet):
        move = "UPDATE wallets SET balance = balance + {} WHERE id = {} RETURNING balance"
        yield from self._ask(move.format(-10, wallet), may_wait=True)
        yield from self._enter(wallet, 10)
        yield from self._ask(move.format(10, self.chance.choice(WALLETS)), may_wait=True)

    def _look(self, wallet):
        yield from self._ask("SELECT id, balance FROM wallets ORDER BY id")
        yield from self._ask(f"SELECT count(*) FROM entries WHERE wallet = {wallet}")

    def _try_and_undo(self, wallet):
        yield from self._ask("SAVEPOINT s")
        kept = len(self.entered)
        with suppress(FailedError):
            yield from self._withdraw(wallet)
        yield from self._ask("ROLLBACK TO s")
        del self.entered[kept:]

    def _enter(self, wallet, amount):
        entry = (next(self.tags), wallet, amount)
        yield from self._ask(self.chance.choice(ENTRIES).format(*entry), may_wait=True)
        self.entered.append(entry)
