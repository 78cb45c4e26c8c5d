"""One generated client: plays programs through the proxy, and again on a direct connection."""

import itertools
import re
from collections import Counter
from contextlib import nullcontext

from torture import chores, shipped
from torture.findings import Findings
from torture.forms import GATE, SCHEMA, TENANT
from torture.grounds import leaves_open
from torture.oracle import Oracle
from torture.player import Player, bursts
from torture.requests import lone, requests_for
from torture.units import require

from support import wait_until
from support.journal import watch
from support.proxy import policy_toml
from support.wire import Fields, connect

SUFFIX = re.compile(r"\s*\[pgguard: .*\]$", re.DOTALL)
SOURCE_LOCATION = "FLR"
COMMIT_IN_A_BLOCK = "2D000"
ONLY_IN_A_BLOCK = "can only be used in transaction blocks"
MODE_SET_TOO_LATE = "25001"
READ_ONLY = "25006"
ABORTED = "idle in transaction (aborted)"
STOCK = 200  # rows in each queue, which is more than one client takes
# A session takes each in turn, by SET, or by a startup option if it has to connect.
SCOPES = [("app.tenant", "tenant{}"), ("search_path", "public, tenant{}")]


class Stage:
    """A database for programs to run on, with a role for each profile."""

    def __init__(self, db, proxy, profiles):
        self.db = db
        self.proxy = proxy
        self.canceller = None
        self.findings = Findings()
        self.reached = Counter()
        self.distinct = set()
        self.has_failed = False
        self.names = (f"client{number}" for number in itertools.count())
        self.next_tag = 1
        self.direct_clients = {}
        self.horizon = 0  # rows of transactions up to this one stay, but out of the oracle's sight
        if not db.rows("SELECT FROM pg_roles WHERE rolname = %s", [TENANT]):
            db.execute(f"CREATE ROLE {TENANT}")
        for profile in profiles:
            db.server.create_role(profile.user, f"IN ROLE {TENANT}")
        db.execute(SCHEMA)
        watch(db, "effects", "nothing", *chores.TABLES)
        self.witness = db.server.connect(db.name)
        db.cleanup.callback(self.witness.close)
        self.witness.execute("SELECT pg_advisory_lock(%s)", [GATE])

    def direct(self, profile):
        if profile.user not in self.direct_clients:
            client = self.direct_clients[profile.user] = connect(self.db.dsn_for(profile.user))
            self.db.cleanup.callback(client.close)
        return self.direct_clients[profile.user]

    def rows(self):
        query = "SELECT tag, xid FROM effects WHERE tag > 0 AND xid > %s"
        return self.witness.execute(query, [self.horizon]).fetchall()

    def progress(self):
        return chores.Progress(*self.witness.execute(chores.PROGRESS).fetchone())

    def restock(self):
        """As each client arrives."""
        self.witness.execute(chores.restock(STOCK) + shipped.LET_AN_HOUR_PASS)
        if self.progress().jobs_taken > STOCK:
            self.witness.execute(chores.EMPTY + chores.restock(STOCK))
            self.witness.execute(f"VACUUM {', '.join(chores.TABLES)}")
        self.witness.execute("VACUUM effects")

    def clear(self):
        self.witness.execute("DELETE FROM effects WHERE tag > 0 AND xid > %s", [self.horizon])

    def set_aside(self):
        """Leaves the rows for a retry to compound, but for those that a check would meet."""
        self.witness.execute("DELETE FROM effects WHERE amount <> 0")
        (self.horizon,) = self.witness.execute("SELECT txid_current()").fetchone()

    def start_afresh(self):
        self.horizon = 0
        self.clear()

    def state(self, pid):
        return self._activity("state", pid)

    def wait_event(self, pid):
        return self._activity("wait_event", pid)

    def _activity(self, column, pid):
        found = self.witness.execute(f"SELECT {column} FROM pg_stat_get_activity(%s)", [pid])
        return (found.fetchone() or [None])[0]


class Actor:
    def __init__(self, stage, profile):
        self.stage = stage
        self.profile = profile
        self.in_force = []  # each profile that the latest program ran under
        self.name = next(stage.names)
        self.oracle = Oracle(profile, stage.reached)
        self.client = None
        self.latest = None
        self.transcript = []

    def run(self, program, ending="finish", rows_stay=False):
        """`ending` is "finish", "vanish", or "evict" by a policy that has no place for it.

        Unless `rows_stay`, the application deletes the program's rows ahead of any retry.
        """
        if self.stage.horizon or not self.latest:
            self.stage.start_afresh()
            self.oracle.standing = set()
        if not self.latest:
            self.stage.proxy.reload(self.profile.toml())
            self.stage.restock()
        self.latest = (program, self.stage.next_tag)
        self.stage.next_tag += len(program.steps) + 1
        self._run(ending, rows_stay)

    def retry(self):
        self._run("finish")

    def change_scope(self):
        number = self.stage.reached["changes of scope"] = self.stage.reached["changes of scope"] + 1
        name, value = SCOPES[number % len(SCOPES)]
        self.oracle.settings = self.oracle.settings | {name: value.format(number)}
        if self.client:
            self.client.each(f"SET {name} = {value.format(number)}")

    def leave(self):
        if self.client:
            self.client.close()
            wait_until(lambda: self.stage.state(self.client.pid) is None, "its backend to end")
            self.client = None
            self.oracle.connection_ended()

    def _run(self, ending, rows_stay=False):
        program, first_tag = self.latest
        stage, profile = self.stage, self.profile
        if not self.client:
            dsn = stage.db.dsn_for(profile.user, port=stage.proxy.port, application_name=self.name)
            self.client = connect(dsn, **self.oracle.settings)
        self.in_force = [profile]
        self.oracle.progress = stage.progress()
        requests = requests_for(program, first_tag, self.name, profile)
        self.transcript = []
        try:
            self._play(requests, program.cuts)
            played = [exchange for exchange in self.transcript if not exchange[0].event]
            self._finish(ending)
            self._forget_data(rows_stay)
            self._check_markers(requests)
            self._compare_with_direct(played)
        except (AssertionError, TimeoutError) as error:
            lines = [f"{request!r}\n      {reply!r}" for request, reply in self.transcript]
            error.add_note("\n  ".join([f"{profile!r}\n{program!r}", *lines]))
            stage.has_failed = True
            raise
        stage.reached["programs"] += 1
        stage.distinct.add(program)

    def _play(self, requests, cuts=()):
        for burst in bursts(requests):
            if burst[0].event and not (burst := self._act_on(burst[0])):
                continue
            self.transcript += [(request, None) for request in burst]
            with self._cancelling(burst[0]) as on_sent:
                exchanges = Player(self.client, cuts, on_sent).play(burst)
                self.transcript[-len(burst) :] = exchanges
            self.stage.reached["pipelines"] += len(burst) > 1
            self.oracle.judge(exchanges, self.stage.rows(), self.stage.progress())
            self._check_not_left_aborted()

    def _act_on(self, request):
        """Returns what is to be sent for an event."""
        if request.event == "reload":
            revised = self.profile.revised(f"{self.latest[1]}-{len(self.transcript)}")
            self.stage.proxy.reload(revised.toml())
            self.profile = self.oracle.latest_profile = revised
            self.in_force.append(revised)
            if (unit := self.oracle.unit) and not (unit.sent or unit.failed):
                unit.profile = revised  # it was chained, and has run nothing yet
            self.transcript.append((request, revised))
            self.stage.reached["reloads"] += 1
            return []
        reply = self.transcript[-1][1]
        self.stage.reached["calls that a tool wrapped"] += 1
        if request.event == "commit_if_open" and reply.status == "I":
            return []
        return [lone("rollback" if reply.errors else "commit")]

    def _cancelling(self, request):
        if request.is_cancelled:
            return self.stage.canceller.cancelling(self.client, request)
        return nullcontext()

    def _be_evicted(self):
        self.stage.proxy.reload(policy_toml(users=["another"]))
        try:
            require(not self.client.is_silent(5), "policy", "a login with no profile stayed")
            last_words = self.client.read_to_end()
            require(last_words.sqlstate == "28000", "policy", f"evicted with {last_words}")
        finally:
            self.stage.proxy.reload(self.profile.toml())
        self.stage.reached["evicted in a transaction"] += bool(self.oracle.unit)

    def _check_not_left_aborted(self):
        unit, profile = self.oracle.unit, self.profile
        if not unit or not unit.failed or profile["recovery"] == "off":
            return
        if not unit.savepoints or profile["savepoint_grace"] == "5ms":
            wait_until(lambda: self.stage.state(self.client.pid) != ABORTED, "a rollback (P3)")
            self.stage.reached["rolled back by pgguard"] += 1

    def _finish(self, ending):
        if ending == "evict":
            self._be_evicted()
        if ending != "finish" or self.oracle.is_paused:
            self.leave()
            self.oracle.judge([], self.stage.rows(), self.stage.progress())
        else:
            closing = ["rollback"] * bool(self.oracle.unit)
            closing += ["receipt", "history"] * self.profile.enforces
            self._play([lone(name, waits=False) for name in closing])
            while self.oracle.session_narrowed and not self.oracle.is_paused:
                self._play([lone("reset_role")])

    def _forget_data(self, rows_stay):
        kept = self.oracle.kept
        if kept and rows_stay:
            self.stage.set_aside()
            self.oracle.standing = {
                tag for tag, (write, _) in kept.items() if not write.form.amount
            }
        elif kept:
            self.stage.clear()
        kept.clear()

    def _check_markers(self, requests):
        for key in {each.key for request in requests for each in request.statements if each.key}:
            ask = f"SELECT status FROM pgguard.outcome('{key}')"
            self.oracle.judge_marker(key, self.stage.direct(self.profile).sql(ask).value)

    def _compare_with_direct(self, played):
        """Up to pgguard's first refusal or recovery, the replies must be Postgres's own."""
        direct = self.stage.direct(self.profile)
        player = Player(direct)
        for name, value in self.oracle.settings.items():
            direct.each(f"SET {name} = {value}")
        try:
            whole = all(self._matches(player, played, index) for index in range(len(played)))
        finally:
            direct.run(direct.request("ROLLBACK"), direct.request("RESET ROLE", "RESET ALL"))
            self.stage.clear()
        self.stage.reached["programs compared whole with a direct connection"] += whole

    def _matches(self, player, played, index):
        request, reply = played[index]
        if request.is_probe:
            return True
        recovers = self.profile["recovery"] != "off"
        if reply.rule or request.is_cancelled:
            return False
        if self.profile.enforces and any(each.name == "preview" for each in request.statements):
            return False  # it may have met a deferred constraint
        fenced = recovers and index and played[index - 1][1].status == "E"
        if fenced and request.statements[0].form.control not in ("rollback", "rollback_to"):
            return False
        if self.profile["autocommit_writes"] == "refuse" and _scopes_before_begin(request):
            return False
        ((_, expected),) = player.play([request])
        keyed = any(each.key for sent, _ in played for each in sent.statements)
        ours, theirs = self._comparable(reply, keyed), self._comparable(expected, keyed)
        wraps_do = any(profile.wraps_do for profile in self.in_force)
        if reply.sqlstate == COMMIT_IN_A_BLOCK != expected.sqlstate and wraps_do:
            return False
        # An isolation level does not come too late after a read's wrapper.
        begins_late = any(each.form.control == "begin" for each in request.statements[1:])
        if begins_late and expected.sqlstate == MODE_SET_TOO_LATE != reply.sqlstate:
            return False
        recovered = recovers and reply.error and expected.status == "E" != reply.status
        # A failure before a BEGIN fences the unit that the BEGIN was to open.
        opens = any(each.form.chain for each in request.statements)
        opens = opens or leaves_open(False, request.statements)
        recovered = recovered or (reply.error and opens and reply.status == "E" != expected.status)
        if recovered:
            del ours[-1], theirs[-1]
        require(
            ours == theirs, "P5", f"replies differ\n{request!r} got\n{ours}\nand directly\n{theirs}"
        )
        self.stage.reached["requests compared with a direct connection"] += 1
        return not recovered

    def _comparable(self, reply, keyed):
        messages = []
        for kind, body in reply.messages:
            if kind in "EN":
                body = Fields.parse(body, "utf-8")
                if body.message.endswith(ONLY_IN_A_BLOCK) and kind == "N":
                    continue  # a wrapper is a block, as docs/behaviour.md says
                body = Fields({k: v for k, v in body.items() if k not in SOURCE_LOCATION})
                if self.profile["annotate_errors"]:
                    body["M"] = SUFFIX.sub("", body["M"])
                if body.sqlstate == MODE_SET_TOO_LATE:
                    del body["M"]  # of two reasons, a check's baseline can add the first
                if body.sqlstate == READ_ONLY and keyed:
                    body = Fields(C=READ_ONLY)  # the key's marker is the first write to fail
                if body.sqlstate == "23514":
                    del body["D"]  # it shows the failing row, with its transaction's id
            messages.append((kind, body))
        return messages


def _scopes_before_begin(request):
    """A function's local setting ends with the read-only run, as docs/behaviour.md says."""
    behind = itertools.dropwhile(lambda each: each.name != "hidden_role", request.statements)
    return any(each.form.control == "begin" for each in behind)
