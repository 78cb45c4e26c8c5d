"""The session machine, between a client that sends anything and a server that fails anywhere."""

import random

from fuzz.driver import POLICIES, SERVICES, Driver
from fuzz.inputs import Choices
from support import wire

KEY = "/* pgguard key='k' */"
STATEMENTS = [
    "SELECT 1",
    "BEGIN",
    "COMMIT",
    "ROLLBACK",
    "INSERT INTO t VALUES (1)",
    "UPDATE t SET id = 2",
    "SELECT f()",
    "SAVEPOINT a",
    "ROLLBACK TO a",
    "RELEASE a",
    f"BEGIN {KEY}",
    f"{KEY} DELETE FROM t WHERE id = 1",
    "BEGIN /* pgguard key=oops */",
    "SET LOCAL pgguard.key = 'other'",
    "BEGIN ISOLATION LEVEL SERIALIZABLE, READ ONLY",
    "COMMIT AND CHAIN",
    "ROLLBACK AND CHAIN",
    "SHOW pgguard.receipt",
    "SHOW pgguard.preview",
    "SHOW pgguard.history",
    "COPY t FROM STDIN",
    "COPY t TO STDOUT",
    "CALL public.p()",
    "DO ''",
    "VACUUM",
    "CREATE TABLE u ()",
    "GRANT ALL ON t TO agent",
    "SET work_mem = 100",
    "SET LOCAL ROLE agent",
    "SET client_encoding TO LATIN1",
    "SET client_encoding TO SJIS",
    "SELECT 'é'",
    "SELECT * FROM secrets",
    "PREPARE a AS DELETE FROM t",
    "EXECUTE a",
    "DEALLOCATE ALL",
    "DISCARD ALL",
    "DECLARE a CURSOR FOR SELECT f()",
    "FETCH a",
    "SELEC 1",
    "",
    "SELECT 1" + " " * 17_000,  # goes to a worker
]
NAMES = ("", "", "a", "b")
VALUES = (1, None, 2, b"x" * 40_000)  # the last is streamed
SQLSTATES = ("23505", "40001", "25006", "57014", "42883", "42501", "55P03", "08006")
BARE = (wire.Sync, wire.Flush, wire.CopyDone, wire.CopyFail(), wire.CopyData("1\n"))
UNASKED = (
    wire.frame("N", b"SNOTICE\0C00000\0Mhello\0\0"),
    wire.frame("A", b"\0\0\0\1channel\0\0"),
    wire.frame("S", b"standard_conforming_strings\0off\0"),
)
# What a session may end by while both of its peers keep to the protocol.
FAIR_ENDINGS = {
    "client disconnected",
    "client lost",
    "it was cancelled as it ended",
    "it was still waiting 5s after its timeout",
    "no profile matches",
    "protocol error",
    "recovery failed",
    "server closed the connection",
    "shutdown",
    "the server closed it",
    "timeout",
}
PROFILES = [name for name in POLICIES if name != "nobody"]


def message(choices):
    def sql():
        return choices.pick(STATEMENTS)

    def name():
        return choices.pick(NAMES)

    builders = [
        lambda: wire.Q(sql()),
        lambda: wire.Q(sql()),
        lambda: wire.Q("; ".join(sql() for _ in range(2 + choices.below(3)))),
        lambda: wire.X(sql()),
        lambda: wire.X(sql()) + wire.Sync,
        lambda: wire.X(sql()) + wire.Sync,
        lambda: wire.Parse(sql(), name()),
        lambda: wire.Bind(choices.pick(VALUES), statement=name(), portal=name()),
        lambda: wire.Execute(name(), choices.below(3)),
        lambda: choices.pick((wire.Describe, wire.Close))(choices.pick("SP"), name()),
        lambda: choices.pick((*BARE, wire.FunctionCall(1))),
        lambda: choices.pick(BARE),
    ]
    return choices.pick(builders)()


class Play:
    def __init__(self, choices):
        self.choices = choices
        self.driver = Driver(choices.pick(PROFILES), choices.pick(("", "", "", "dsn-key")))
        self.fair = True
        self.client_done = False

    def step(self):
        choices, driver, server = self.choices, self.driver, self.driver.server
        action = choices.below(32)
        if action < 16:
            if not self.client_done:
                driver.unsent += message(choices)
            if action < 9:
                driver.settle()
            elif action < 13:
                driver.from_client()
        elif action < 18:
            driver.from_client(1 + choices.below(64))
        elif action < 21:
            server.work(1 + choices.below(16))
            driver.from_server(choices.below(64) or None)
        elif action < 22:
            driver.run_deferred()
            if choices.below(4) == 0:
                driver.call("client_cancelled")
        elif action < 25:
            server.fault = [choices.below(8), choices.pick(SQLSTATES)]
        elif action < 27:
            server.variant = [choices.below(12), 1 + choices.below(4)]
        elif action < 29:
            driver.wait(choices.pick((0.5, 0.5, 2.1, 6, 11, 61)))
        elif action < 30:
            server.interject(choices.pick(UNASKED))
        elif action < 31:
            SERVICES.adopt(choices.pick(list(POLICIES.values())))
            driver.call("policy_changed")
        else:
            self.disturb()

    def disturb(self):
        choices, driver, server = self.choices, self.driver, self.driver.server
        event = choices.below(9)
        if event < 3:
            driver.call(("drain", "terminate", "client_lost")[event])
        elif event == 3:
            self.client_done, driver.unsent = True, b""
            driver.call("client_finished")
        elif event == 4:
            server.die("57P01")
        elif event == 5:
            server.gone, server.output = True, server.output[: choices.below(64)]
        elif event == 6:
            self.fair = False
            kind = choices.pick("123CIsntcZ")
            server.interject(wire.frame(kind, {"C": b"COMMIT\0", "Z": b"T"}.get(kind, b"")))
        elif not self.client_done and event == 7:
            driver.unsent += wire.Terminate
        elif not self.client_done:
            self.fair = False
            kind = choices.pick("QPBDECHSFdcf?")
            driver.unsent += wire.frame(kind, choices.take(choices.below(24)))

    def finish(self):
        """A session that is still open must still answer, and must end when its client does."""
        driver, session = self.driver, self.driver.session
        driver.settle()
        if session.context.deadlines.leave_by:
            driver.wait(6)
            assert session.closed, "hang: the session outlived its time to leave"
        elif self.fair and not self.client_done:
            self.expect_an_answer()
        if self.fair and session.closed:
            assert session.closed in FAIR_ENDINGS, session.closed
        driver.call("client_finished")
        driver.settle()
        if not self.fair:  # the session may be owed a reply that the server will never send
            driver.call("terminate")
            driver.wait(6)
        assert session.closed, "hang: the session outlived its client"
        # Only a row is streamed to the client, so only a row can be cut short.
        assert driver.frames.partial[:1] in (b"", b"D", b"d", b"V")

    def expect_an_answer(self):
        driver = self.driver
        driver.unsent += wire.CopyDone + wire.Sync
        driver.settle()
        driver.replies.clear()
        driver.server.fault = None
        driver.unsent += wire.Q("ROLLBACK")
        driver.settle()
        if not driver.session.closed:
            endings = [reply for reply in driver.replies if reply[0] in "CEZ"]
            assert endings == [("C", b"ROLLBACK\0"), ("Z", b"I")], f"ROLLBACK got {endings}"
            assert driver.server.status == "I"


def seeds():
    generator = random.Random(0)
    return [bytes([number]) + generator.randbytes(120) for number in range(4 * len(PROFILES))]


def test_one(data):
    choices = Choices(data)
    play = Play(choices)
    while not choices.exhausted and not play.driver.session.closed:
        play.step()
    play.finish()
