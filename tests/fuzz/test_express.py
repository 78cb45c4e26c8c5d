"""The short cut for forwarded statements does just what the main loop would have done."""

import random

import pytest

from fuzz import session as target
from fuzz.driver import Driver
from fuzz.inputs import pieces
from support import wire

PLAYS = 250
USUAL = [
    "SELECT 1",
    "SELECT 2",
    "BEGIN",
    "UPDATE t SET id = 2",
    "INSERT INTO t VALUES (1)",
    "COMMIT",
]
PROFILES = ["default", "default", "single", "permissive", "read_only"]
ODD_MESSAGE = target.message


def message(choices):
    def sql():
        return choices.pick(USUAL if choices.below(5) else target.STATEMENTS)

    def run(statement):
        described = choices.pick((b"", wire.Describe("P"), wire.Describe("P"), wire.Describe("S")))
        return wire.Bind(1, statement=statement) + described + wire.Execute("", choices.below(2))

    def batch():
        steps = [lambda: wire.Parse(sql()) + run(""), lambda: run(choices.pick(("", "a")))]
        body = b"".join(choices.pick(steps)() for _ in range(1 + choices.below(3)))
        return body + choices.pick((wire.Sync, wire.Sync, wire.Sync, wire.Flush, b""))

    builders = [
        *[lambda: wire.Q(sql()), batch] * 3,
        lambda: wire.Parse(sql(), "a") + wire.Sync,
        lambda: ODD_MESSAGE(choices),
    ]
    return choices.pick(builders)()


class Calm(target.Play):
    """Mostly, the client waits for its answer and nothing goes wrong."""

    def step(self):
        if self.choices.below(3) and not self.client_done:
            self.driver.unsent += message(self.choices)
            self.driver.settle()
        else:
            super().step()


def play(monkeypatch, data, express):
    """What could be seen of the session after each call, and how many calls took the short cut."""
    seen, short = [], []

    class Watched(Driver):
        def call(self, method, *arguments):
            session, context = self.session, self.session.context
            context.rules.express &= express
            was_short = super().call(method, *arguments)
            short.append(was_short and method == "from_client")
            vitals, snapshot = session.vitals, session.snapshot()
            seen.append(
                [
                    (method, self.sent, tuple(self.replies), session.closed, session.deadline()),
                    (vitals.activity, vitals.statements, vitals.errors, vitals.rows_changed),
                    (snapshot.running, snapshot.request, snapshot.due, snapshot.statement),
                    repr(context.block),
                    [each.summary() for each in context.record.agent.history(context.record.scope)],
                ]
            )

    monkeypatch.setattr(target, "Driver", Watched)
    target.test_one(data)
    return seen, sum(short)


def test_the_short_cut_changes_nothing_that_can_be_seen(monkeypatch):
    monkeypatch.setattr(target, "message", message)
    monkeypatch.setattr(target, "PROFILES", PROFILES)
    monkeypatch.setattr(target, "Play", Calm)
    generator = random.Random(0)
    short_cuts = 0
    for _ in range(PLAYS):
        data = generator.randbytes(150)
        long_way, none = play(monkeypatch, data, False)
        short_way, some = play(monkeypatch, data, True)
        assert short_way == long_way, data.hex()
        assert none == 0
        short_cuts += some
    assert short_cuts > PLAYS


@pytest.mark.parametrize("size", [7, 1000, 8192, 65536])
def test_a_long_pipeline_is_served_alike_however_it_is_cut(size):
    run = wire.Bind(1) + wire.Describe("P") + wire.Execute()
    sent = wire.X("BEGIN") + (wire.Parse("UPDATE t SET id = $1") + run * 9) * 160 + wire.X("COMMIT")
    ends = []
    for express in (False, True):
        driver = Driver("default", "")
        driver.session.context.rules.express = express
        for piece in pieces(sent + wire.Sync, size):
            driver.unsent = piece
            driver.settle()
        ends.append((driver.replies, driver.session.vitals.statements))
    assert ends[0] == ends[1]
    assert ends[0][1] == 1442
    assert ends[0][0][-2:] == [("C", b"COMMIT\0"), ("Z", b"I")]


def test_a_damaged_request_meets_the_same_end_either_way():
    whole = wire.Parse("SELECT 1") + wire.Bind(1) + wire.Describe("P") + wire.Execute() + wire.Sync
    for request in (whole, wire.Q("SELECT 1")):
        for at in range(len(request)):
            for byte in (0, 1, 4, 0x53, 0xFF):
                ends = []
                for express in (False, True):
                    session = Driver("default", "").session
                    session.context.rules.express = express
                    session.from_client(request[:at] + bytes([byte]) + request[at + 1 :], 2.0)
                    assert session.fault is None
                    ends.append((session.take_for_server(), session.take_for_client()))
                assert ends[0] == ends[1], (request, at, byte)
