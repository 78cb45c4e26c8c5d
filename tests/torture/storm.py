"""Tellers who send keyed transfers through two proxies, and the faults that are thrown at them.

teller - link - proxy -+
                       +- link - Postgres - synchronous standby
teller - link - proxy -+
"""

import itertools
import random
import socket
import struct
import threading
import time

from torture.bank import BLOCK_STYLES, STYLES, ChoreTry, Try
from torture.chores import LOOPS

from support import wait_until
from support.link import TO_CLIENT, TO_SERVER
from support.standby import Standby
from support.wire import PATIENCE, LoginError, Q, connect

FLOOD = Q("SELECT repeat('x', 1000) FROM generate_series(1, 30000)")
STATEMENT_TIMEOUT = 0.5
AWAITING_STANDBY = "SELECT FROM pg_stat_activity WHERE wait_event = 'SyncRep'"
ACTIVITY = """
    SELECT pid, usename, state, wait_event, pg_blocking_pids(pid), (now() - xact_start)::text,
        (now() - state_change)::text, left(query, 60)
    FROM pg_stat_activity WHERE backend_type = 'client backend' ORDER BY xact_start
"""
MARKERS = [
    *[(marker, TO_SERVER) for marker in (b"UPDATE wallets", b"INSERT INTO moves", b"pgguard")],
    *[(marker, TO_CLIENT) for marker in (b"UPDATE 1", b"INSERT 0 1", b"Z\0\0\0\5I")],
    *[(b"COMMIT\0", TO_SERVER), (b"COMMIT\0", TO_CLIENT)] * 3,
]


class Teller(threading.Thread):
    """Retries each key until told that it is applied. Two tellers of a role race for its keys."""

    new_try = Try

    def __init__(self, user, dsn, desk, seed, styles=STYLES):
        super().__init__(daemon=True)
        self.user = user
        self.dsn = dsn
        self.desk = desk
        self.chance = random.Random(seed)
        self.styles = styles
        self.patience = PATIENCE
        self.tries = []
        self.settled = 0
        self.mischief = None
        self.stopping = False
        self.failure = None
        self.client = None

    def run(self):
        try:
            while not self.stopping:
                key = self._next_key()
                while not self._try(key) and not self.stopping:
                    time.sleep(0.01)
                self.settled += 1
        except BaseException as failure:
            self.failure = failure
        finally:
            self._hang_up()

    def _next_key(self):
        return f"{self.user}-{self.desk.next_number(self.chance)}"

    def _try(self, key):
        try:
            self.client = self.client or connect(self.dsn)
        except (ConnectionError, LoginError):
            return False
        self.client.timeout = self.patience
        attempt = self.new_try(key, self.chance.choice(self.styles))
        self.tries.append(attempt)
        try:
            if self.mischief:
                self._misbehave(attempt)
            elif not attempt.make(self.client):
                self._hang_up()
        except TimeoutError:
            if self.patience == PATIENCE:
                raise
            self._hang_up()
        except ConnectionError:
            self._hang_up()
        return attempt.told in ("committed", "already_applied")

    def _misbehave(self, attempt):
        writes = [data for data, _ in attempt.writes()]
        if self.mischief == "stop reading":
            self.client.send(*writes[:-1], FLOOD, writes[-1])
            time.sleep(0.1)
        else:
            data = b"".join(writes)
            self.client.send(data[: self.chance.choice([None, self.chance.randrange(len(data))])])
            time.sleep(self.chance.random() / 200)
        if self.chance.random() < 0.5:
            reset_on_close = struct.pack("ii", 1, 0)
            self.client.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset_on_close)
        self._hang_up()
        self.mischief = None

    def _hang_up(self):
        if self.client:
            self.client.close()
            self.client = None


class Worker(Teller):
    """Goes round the queues, toggles and batch loops, with no key."""

    new_try = ChoreTry

    def __init__(self, user, dsn, seed):
        super().__init__(user, dsn, None, seed, BLOCK_STYLES)
        self.chores = itertools.cycle(itertools.chain(*LOOPS))

    def _next_key(self):
        time.sleep(0.01)  # so that no queue runs dry during one fault
        return next(self.chores)


class Desk:
    """Hands out key numbers, some of them twice."""

    def __init__(self):
        self.numbers = itertools.count()
        self.latest = 0

    def next_number(self, chance):
        if chance.random() < 0.75:
            self.latest = next(self.numbers)
        return self.latest


class Storm:
    """Each fault returns once it is over. It has struck by then: a trap waits for its bytes."""

    def __init__(self, db, proxies, fronts, back, tellers, seed):
        self.db = db
        self.proxies = proxies
        self.fronts = fronts
        self.back = back
        self.tellers = tellers
        self.chance = random.Random(seed)
        self.standby = Standby(db.server, synchronous=True)

    def close(self):
        self.standby.close()
        self.db.server.close()

    def faults(self, count):
        kinds = [
            ("proxy killed", self.kill_proxy, 2),
            ("server restarted", lambda: self.db.server.restart(), 1),
            ("server crashed", self.crash_server, 1),
            ("standby down for a while", self.interrupt_standby, 1),
            ("failover", self.fail_over, 1),
            ("failover to a standby that was down", self.fail_over_to_a_stale_standby, 1),
            ("backends terminated", self.terminate_backends, 3),
            ("client vanished", lambda: self.incite("vanish"), 2),
            ("client stopped reading", lambda: self.incite("stop reading"), 1),
            ("client link cut", lambda: self.cut(self.chance.choice(self.fronts)), 3),
            ("server link cut", lambda: self.cut(self.back), 5),
            ("client link silent", lambda: self.silence(self.chance.choice(self.fronts)), 3),
            ("server link silent", lambda: self.silence(self.back), 3),
        ]
        deck = [(name, strike) for name, strike, weight in kinds for _ in range(weight)]
        dealt = (self.chance.sample(deck, len(deck)) for _ in itertools.count())
        return itertools.islice(itertools.chain.from_iterable(dealt), count)

    def until(self, condition, what):
        def look():
            for teller in self.tellers:
                if teller.failure:
                    teller.failure.add_note("\n".join(map(str, self.db.rows(ACTIVITY))))
                    raise teller.failure
            return condition()

        wait_until(look, what, timeout=2 * PATIENCE)

    def await_progress(self):
        goals = {teller: teller.settled + 2 for teller in self.tellers}
        self.until(lambda: all(t.settled >= goal for t, goal in goals.items()), "more transfers")

    def kill_proxy(self):
        index = self.chance.randrange(len(self.proxies))
        self.fronts[index].refusing = True
        self.proxies[index].restart()
        self.fronts[index].refusing = False

    def crash_server(self):
        self.db.server.crash()
        self.db.server.start()

    def interrupt_standby(self):
        self._stop_standby()
        self.standby.start()

    def fail_over(self):
        self.back.refusing = True
        self.db.server.close()
        if not self.standby.running:
            self.standby.start()
        self.standby.promote()
        self.db.server = self.standby
        self.db.port = self.back.target_port = self.standby.port
        self.standby = Standby(self.db.server, synchronous=True)
        self.back.refusing = False

    def fail_over_to_a_stale_standby(self):
        self._stop_standby()
        self.fail_over()

    def _stop_standby(self):
        """For long enough that a waiting commit passes its timeout, and an impatient teller's."""
        self.chance.choice([self.standby.stop, self.standby.crash])()
        self.until(lambda: self.db.rows(AWAITING_STANDBY), "a commit to wait")
        time.sleep(1.5 * STATEMENT_TIMEOUT)

    def terminate_backends(self):
        users = [teller.user for teller in self.tellers]
        busy = "FROM pg_stat_activity WHERE usename = ANY(%s) AND backend_xid IS NOT NULL"
        terminate = f"SELECT pg_terminate_backend(pid) {busy}"
        self.until(lambda: self.db.rows(terminate, [users]), "a writing backend")

    def incite(self, mischief):
        teller = self.chance.choice(self.tellers)
        teller.mischief = mischief
        self.until(lambda: not teller.mischief, "a client to misbehave")

    def cut(self, link):
        self._spring(link.cut_at)

    def silence(self, link):
        self._spring(link.silence_at)
        time.sleep(self.chance.choice([0.02, 0.1, 0.4]))
        self.chance.choice([link.cut, link.resume])()

    def _spring(self, arm):
        when = self.chance.choice(["before", "through", "after"])
        trap = arm(*self.chance.choice(MARKERS), when, skip=self.chance.randrange(3))
        self.until(trap.sprung.is_set, f"{trap.marker} to pass")
