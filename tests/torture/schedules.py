"""Runs sessions in one seeded order, a request at a time, so that a second run can be compared.

After each request, every session either has its reply or waits for a lock. Postgres lets two
waiters race, and picks a deadlock's victim by a timer. So only the session at the head of a chain
of waiters may join it, and one that would close the chain into a deadlock is cancelled.
"""

import random
import select
import time
from typing import NamedTuple

from torture.lockers import LEVELS

from support.wire import PATIENCE, Reply

WAITING = "SELECT pid, pg_blocking_pids(pid) FROM pg_locks WHERE NOT granted"
WAITS = "waits"


class Move(NamedTuple):
    session: int
    sql: str
    result: object  # WAITS, an error's rule or SQLSTATE, or the tags and rows
    serializable: bool

    def __str__(self):
        return f"{'    ' * self.session}{self.session}: {self.sql}  -> {self.result}"


class Seat:
    """A session on its connection."""

    def __init__(self, number, locker, client, level):
        self.number = number
        self.locker = locker
        self.client = client
        client.extended = locker.extended
        self.requests = locker.requests(level)
        self.ask = next(self.requests)
        self.reply = Reply([])

    def move(self, result):
        return Move(
            self.number, "; ".join(self.ask.statements), result, self.locker.is_serializable
        )

    def is_answered(self):
        """Part of a reply can arrive before the request waits."""
        while not self.reply.statuses and not self.client.is_silent(0):
            self._receive()
        return bool(self.reply.statuses)

    def _receive(self):
        message = self.client.receive()
        assert message, f"the connection ended after {self.reply}"
        self.reply.messages.append(message)

    def hear(self):
        while not self.reply.statuses:
            self._receive()
        reply, self.reply = self.reply, Reply([])
        move = self.move(reply.rule or reply.sqlstate or (reply.tags, reply.rows))
        try:
            self.ask = self.requests.send(reply)
        except StopIteration:
            self.ask = None
        return move


class Schedule:
    def __init__(self, seed, lockers, clients, witness):
        self.chance = random.Random(seed)
        level = self.chance.choice([LEVELS[0], *LEVELS])
        self.seats = [Seat(n, locker, clients[n], level) for n, locker in enumerate(lockers)]
        self.witness = witness
        self.waiting = {}  # the pids that each waiting seat waits for
        self.moves = []

    def run(self):
        while seats := [seat for seat in self.seats if self._may_move(seat)]:
            seat = self.chance.choice(seats)
            seat.client.send(seat.client.request(*seat.ask.statements))
            self._settle(seat)
            if seat in self.waiting:
                self.moves.append(seat.move(WAITS))
                if self._closes_a_chain(seat) or self.chance.random() < 0.05:
                    self._cancel(seat)
            # A waiter that is woken can go on to another lock, and close a chain there.
            while self.waiting and not any(map(self._may_move, self.seats)):
                self._cancel(min(self.waiting, key=self.seats.index))
        return self.moves

    def _cancel(self, seat):
        seat.client.cancel()
        del self.waiting[seat]
        self.moves.append(seat.hear())
        self._settle()

    def _may_move(self, seat):
        if not seat.ask or seat in self.waiting:
            return False
        holds_up = any(seat.client.pid in pids for pids in self.waiting.values())
        return holds_up or not (self.waiting and seat.ask.may_wait)

    def _closes_a_chain(self, seat):
        return any(other.client.pid in self.waiting[seat] for other in self.waiting)

    def _settle(self, *started):
        """Wait until each request under way is answered or waits for a lock."""
        running, heard = [*self.waiting, *started], []
        self.waiting = {}
        deadline = time.monotonic() + PATIENCE
        while running:
            if select.select([seat.client.socket for seat in running], [], [], 0.003)[0]:
                for seat in list(filter(Seat.is_answered, running)):
                    heard.append(seat.hear())
                    running.remove(seat)
                continue
            blockers = dict(self.witness.execute(WAITING).fetchall())
            if all(blockers.get(seat.client.pid) for seat in running):
                self.waiting = {seat: blockers[seat.client.pid] for seat in running}
                break
            assert time.monotonic() < deadline, "a request neither ended nor waits for a lock"
        first = [seat.number for seat in started]
        self.moves += sorted(heard, key=lambda move: (move.session not in first, move.session))
