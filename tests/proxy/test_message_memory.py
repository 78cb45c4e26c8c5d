"""The order in which large messages get room, on a clock that the test moves."""

import pytest

from pgguard.proxy import message_memory as limits
from pgguard.proxy.message_memory import MessageMemory, Reservation

MB = 1_000_000


class Queue:
    def __init__(self):
        self.now = 1_000.0
        self.memory = MessageMemory(lambda: self.now)
        self.reservations = {}
        self.events = []

    def ask(self, name, size=15 * MB, began=None, missing=0):
        reservation = self.reservations[name] = Reservation(
            size,
            began or self.now,
            lambda given: self.events.append(name if given else f"no {name}"),
            lambda: self.events.append(f"evict {name}"),
        )
        reservation.note_missing(missing)
        self.memory.ask(reservation)

    def leave(self, name):
        self.memory.leave(self.reservations[name])

    def after(self, seconds):
        self.now += seconds
        self.memory.review()
        events, self.events = self.events, []
        return events


@pytest.fixture
def queue():
    return Queue()


async def test_messages_take_their_turns_and_a_small_one_does_not_starve_a_large(queue):
    for name in "abc":
        queue.ask(name)
    queue.ask("d", MB)
    assert queue.after(0) == ["a", "b"]
    queue.leave("a")
    assert queue.after(0) == ["c", "d"]


async def test_the_last_share_waits_for_an_older_transaction(queue):
    for name in "abcde":
        queue.ask(name)
    assert queue.after(0) == ["a", "b"]
    assert queue.after(limits.STUCK_SECONDS) == ["c"]
    assert queue.after(60) == []
    queue.ask("blocker", began=900)
    queue.ask("also older", began=800, size=limits.SHARE_BYTES)
    assert queue.after(0) == ["also older"]
    queue.leave("also older")
    assert queue.after(0) == ["blocker"]


async def test_a_standstill_ends_the_wait_and_progress_extends_it_up_to_a_limit(queue):
    for name in "abcd":
        queue.ask(name)
    assert queue.after(0) + queue.after(limits.STUCK_SECONDS) == ["a", "b", "c"]
    assert queue.after(limits.STANDSTILL_SECONDS) == ["no d"]
    queue.ask("e")
    for _ in range(9):
        queue.ask("older", began=1)
        assert queue.after(100) == ["older"]
        queue.leave("older")
    queue.ask("older", began=1)
    assert queue.after(1) == ["older", "no e"]


async def test_a_slow_sender_is_evicted_only_while_others_wait(queue):
    queue.ask("silent", missing=15 * MB)
    queue.ask("steady", missing=5 * MB)
    assert queue.after(0) + queue.after(30) == ["silent", "steady"]
    queue.ask("c")
    queue.ask("d")
    assert queue.after(0) == ["c", "evict silent"]
