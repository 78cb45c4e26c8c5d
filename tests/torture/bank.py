"""Keyed transfers and unkeyed chores, what a client is told of each try, and an audit of both."""

import itertools
import random
from collections import Counter
from dataclasses import dataclass

from torture.chores import CHORES, PROGRESS, Progress
from torture.claims import NOTHING_KEPT

from support.wire import Q, Sync, X, connect

WALLETS = 32
SCHEMA = f"""
CREATE TABLE wallets (id int PRIMARY KEY, balance int NOT NULL);
INSERT INTO wallets SELECT id, 0 FROM generate_series(1, {WALLETS}) id;
-- Nothing here is unique, so a transfer that is applied twice shows as two rows.
CREATE TABLE moves (key text, try int, source int, target int, amount int);
CREATE FUNCTION transfer(text, int, int, int, int) RETURNS void LANGUAGE sql AS $$
    UPDATE wallets SET balance = balance - $5 WHERE id = $3;
    INSERT INTO moves VALUES ($1, $2, $3, $4, $5);
    UPDATE wallets SET balance = balance + $5 WHERE id = $4;
$$;
GRANT ALL ON wallets, moves TO PUBLIC;
"""
UNBALANCED = """
SELECT id FROM (
    SELECT id, balance FROM wallets
    UNION ALL SELECT source, amount FROM moves
    UNION ALL SELECT target, -amount FROM moves
) entries GROUP BY id HAVING sum(balance) <> 0
"""
CONSERVED = {
    "name": "money is conserved",
    "tables": ["public.wallets"],
    "unchanged": "SELECT sum(balance) FROM public.wallets",
}
BLOCK_STYLES = ("simple", "extended", "one_query", "pipeline")
STYLES = (*BLOCK_STYLES, "lone")

_numbers = itertools.count(1)


@dataclass
class Try:
    """One try at the transfer that `key` stands for."""

    key: str
    style: str
    told: str = "unknown"  # or "committed", "already_applied", "not_applied"
    error: object = None
    number: int = 0

    def __post_init__(self):
        self.number = next(_numbers)

    def writes(self):
        """What the client writes to its socket, each with the number of replies that it is due."""
        chance = random.Random(self.key)
        # Every transfer locks its wallets in the same order, so none can deadlock.
        source, target = sorted(chance.sample(range(1, WALLETS + 1), 2))
        amount = chance.randint(1, 99)
        move = f"'{self.key}', {self.number}, {source}, {target}, {amount}"
        key = f"/* pgguard key='{self.key}' digest='{amount}' */"
        steps = [
            f"{key} BEGIN",
            f"UPDATE wallets SET balance = balance - {amount} WHERE id = {source}",
            f"INSERT INTO moves VALUES ({move})",
            f"UPDATE wallets SET balance = balance + {amount} WHERE id = {target}",
            "COMMIT",
        ]
        if self.style == "lone":
            return [(Q(f"{key} DO $$ BEGIN PERFORM transfer({move}); END $$"), 1)]
        return self._in_style(steps)

    def _in_style(self, steps):
        return {
            "simple": [(Q(sql), 1) for sql in steps],
            "extended": [(X(sql) + Sync, 1) for sql in steps],
            "one_query": [(Q("; ".join(steps)), 1)],
            "pipeline": [(b"".join(X(sql) + Sync for sql in steps), len(steps))],
        }[self.style]

    def make(self, client):
        """Returns whether the connection can be used again."""
        for data, due in self.writes():
            try:
                client.send(data)
            except ConnectionError:
                due = -1  # its last words may still be there to read
            reply = client.read(due)
            self.hear(reply)
            if reply.closed:
                return False
            if reply.errors:
                break
        return reply.status == "I" or not client.sql("ROLLBACK").closed

    def hear(self, reply):
        if "COMMIT" in reply.tags or (reply.tags == ["DO"] and reply.status == "I"):
            self.told = "committed"
        for error in reply.errors[:1]:
            self.error = error
            lost = NOTHING_KEPT.search(error.message) or "next=retry" in error.message
            if error.rule == "already_applied":
                said = "already_applied"
            elif error.rule == "upstream_lost" or error.severity == "ERROR" or lost:
                said = "not_applied"
            else:
                return
            # An error behind a commit's reply is about the link, not the commit.
            if self.told == "committed":
                assert not lost, f"told both that it committed and that it did not: {reply}"
            else:
                self.told = said


class ChoreTry(Try):
    """Its `key` names a chore, and is not sent."""

    def writes(self):
        return self._in_style(["BEGIN", CHORES[self.key].sql, "COMMIT"])


def make_try(dsn, key, style):
    attempt = Try(key, style)
    with connect(dsn) as client:
        attempt.make(client)
    return attempt


def audit(db, user, tries):
    """Once no transaction is open: nothing is half done, done twice, or misreported."""
    assert db.column(UNBALANCED) == [], "P1 is broken: a transfer is half committed"
    keys = sorted({each.key for each in tries})
    moves = db.rows("SELECT key, try FROM moves WHERE key = ANY(%s)", [keys])
    doubled = [key for key, count in Counter(key for key, _ in moves).items() if count > 1]
    assert not doubled, f"P4 is broken: {doubled} were applied twice"

    winners = dict(moves)
    for each in tries:
        won = winners.get(each.key) == each.number
        true = {
            "committed": won,
            "already_applied": each.key in winners and not won,
            "not_applied": not won,
            "unknown": True,
        }
        assert true[each.told], f"P2 is broken: {each}, but the try kept is {winners.get(each.key)}"

    with db.connect(user) as connection:
        ask = "SELECT key FROM unnest(%s::text[]) key, pgguard.outcome(key) WHERE status = %s"
        marked = {key for (key,) in connection.execute(ask, [keys, "committed"])}
    assert marked == winners.keys(), "P4 is broken: markers and changes disagree"
    return winners


def audit_chores(db, tries):
    """With no key, a try that was told nothing certain may or may not have counted."""
    refused = [each for each in tries if each.told == "already_applied"]
    assert not refused, f"P5 is broken: {refused[0]} compounds nothing"
    found = Progress(*db.rows(PROGRESS)[0])
    assert found.left_inbox == found.reached_outbox, f"P1 is broken: {found}"
    least = Progress().after(CHORES[each.key] for each in tries if each.told == "committed")
    most = least.after(CHORES[each.key] for each in tries if each.told == "unknown")
    for low, count, high in zip(least[1:], found[1:], most[1:], strict=True):
        assert 0 < low <= count <= high, f"P2 is broken: {found} is not from {least} to {most}"
