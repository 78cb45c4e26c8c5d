"""A model of Postgres's side of the protocol. It knows statements by their first words."""

import json
import re
import struct
from collections import deque

from fuzz.inputs import Frames
from pgguard.evidence import probes
from pgguard.schema import calls
from support.wire import cstring, frame

COMMENT = re.compile(r"/\*.*?\*/")
RECEIPT = b'{"id": "1", "ended_at": "", "writes": [{"command": "A", "tables": ["t"], "rows": 1}]}'
XID = b"750"
COUNTERS = "0 0 0 0 0 0 0 0 0 0 0"
# A tuple in place of a row is an error, as `error_response` takes it.
STOP = ("22P02", "ERROR", "pgguard stops this transaction")
USED_KEYS = [(calls.ALREADY_APPLIED, RECEIPT.decode()), (calls.KEY_REUSED, "[1]")]
USED_KEYS += [(calls.OTHER_SCOPE, "role"), ("40001", "{}")]


def account(*tables, is_counted=True, counters=COUNTERS):
    listed = [[20000, "public.t", kind, *counts, False] for kind, *counts in tables]
    return json.dumps([XID.decode(), is_counted, False, counters, listed]).encode()


ACCOUNTS = [
    account(("table", 1, 0, 0)),
    account(),
    account(("table", 0, 99, 0)),
    account(("foreign table", 0, 0, 0)),
    account(("table", 0, 0, 1), counters="1" + COUNTERS),
    account(is_counted=False),
]
NO_DDL = (
    b"""{"created": 0, "last_schema": 1, "locked": [], "relations": [], "schemas": [], "own": []}"""
)
DROPPED = NO_DDL.replace(b'"locked": []', b'"locked": [[20000, true, true, true]]')
# The answers of each probe, which comes as a parameter.
PROBES = {
    probes.ACCOUNT: ACCOUNTS,
    probes.CATALOG: [NO_DDL, DROPPED],
    probes.FAMILIES: [b'[[20000, [[20000, ["public", "t"]]]]]', b""],
    probes.COUNTERS: [b"", b"[[20000, 1, 0, 0]]"],
}


def record(text):
    return text.hex().encode()


def xml(text):
    return b"<v>%b</v>" % record(text)


FIRST_VALUES = [(b"(t)", b"(f,f,1)"), (b"(1.5)", b"(f,f,1)"), (b"()", b"(t,t,)")]
# The results that each statement of pgguard's own can have, by a part of its text. The first is
# the usual one.
ANSWERS = {
    b"claim_key": [[[XID]], *([(code, "ERROR", "used", detail)] for code, detail in USED_KEYS)],
    b"earlier_run": [[[None, None]], [[b"1@1", RECEIPT]], [[calls.UNSEEN, None]]],
    b"pgguard.seal": [[[b""]], [(calls.MARKER_LOST,)]],
    b"pgguard.gather": [[[each, None, None, None, None]] for each in ACCOUNTS],
    calls.CHECK_FORMAT: [[[b"t", b"f"]], []],
    b"set_config('lock_timeout'": [[[b"1s"]], [[b"5ms"]]],
    probes.BEGIN: [[[COUNTERS.encode(), b"1"]]],
    calls.BEGIN_RECORDING: [[[COUNTERS.encode(), b"1"]]],
    probes.HAS_WRITTEN: [[[b"f", None]], [[b"t", XID]]],
    probes.FETCH_EARLIER: [[[None]], [[NO_DDL]], []],
    b"pgguard stops": [[], [STOP]],
    b"query_to_xml": [[[None]], [[xml(b"(t)")]], [[xml(b"(f)")]]],
    b'FETCH "pgguard.check': [[[xml(value), xml(facts)]] for value, facts in FIRST_VALUES],
    b"textsend": [[[record(b"(t)")]], [], [[record(b"(f)")]], [[record(b"(1.50)")]] * 5],
    b"session_user": [[[b'"$user", public', None]], [[b"a", b"tenant"]]],
    b"SHOW transaction_isolation": [[[b"read committed"]], [[b"serializable"]]],
}
ROWS = [[[b"t"]], [], [[b"f"]], [[None]], [[b"1.50"]] * 5]
OUTSIDE_A_BLOCK = ("VACUUM", "DISCARD")


def error_response(sqlstate, severity="ERROR", message="it failed", detail=""):
    fields = [f"S{severity}", f"V{severity}", f"C{sqlstate}", f"M{message}", "P3", "Rroutine"]
    fields += [f"D{detail}"] * bool(detail)
    return frame("E", b"".join(map(cstring, fields)) + b"\0")


def data_row(values):
    cells = [b"\xff" * 4 if v is None else struct.pack("!I", len(v)) + v for v in values]
    return frame("D", struct.pack("!H", len(values)) + b"".join(cells))


def results_of(portal):
    if portal["sql"].startswith(probes.RUN):
        answers = next((PROBES[probe] for probe in PROBES if probe in portal["bind"]), [b""])
        return [[[answer]] for answer in answers]
    return next((ANSWERS[part] for part in ANSWERS if part in portal["sql"]), ROWS)


def words_of(sql):
    return COMMENT.sub(" ", sql.decode("latin-1")).upper().split()


class Failed(Exception):
    pass


class Server:
    """Like Postgres, it holds its replies back until a Flush, a ReadyForQuery or an error."""

    def __init__(self):
        self.output = b""
        self.status = "I"
        self.gone = False
        self.idle = True
        self.copying = False
        self.fault = None  # the statements to let pass, and the SQLSTATE of the next
        self.variant = None  # the results to leave as usual, and which the next is to be
        self._frames = Frames()
        self._messages = deque()
        self._held = b""
        self._savepoints = []
        self._statements = {}
        self._portals = {}
        self._steps = self._serve()

    def receive(self, data):
        self._messages.extend(self._frames.feed(data))

    def work(self, steps=1_000_000):
        """A step is one message, or one statement of a Query."""
        for _ in range(steps):
            if self.gone or next(self._steps, "waiting") == "waiting":
                return

    def cancel(self):
        if self._messages or not self.idle or self.copying:
            self.fault = [0, "57014"]

    def interject(self, message):
        if not self.gone:
            self._held += message
            self._flush()

    def die(self, sqlstate):
        self.interject(error_response(sqlstate, "FATAL"))
        self.gone = True

    def _flush(self):
        self.output += self._held
        self._held = b""

    def _say(self, kind, body=b""):
        self._held += frame(kind, body)

    def _next_message(self):
        yield
        while not self._messages:
            yield "waiting"
        return self._messages.popleft()

    def _serve(self):
        skipping = False
        while True:
            self.idle = True
            kind, body = yield from self._next_message()
            self.idle = False
            assert kind in "QPBDECHSFdcfX", f"the server was sent a message of type {kind!r}"
            if kind == "X":
                self.gone = True
            if kind in "dcfX" or (skipping and kind != "S"):
                continue
            try:
                yield from self._handle(kind, body)
            except Failed as failure:
                self.interject(error_response(*failure.args))
                self.status = "I" if self.status == "I" else "E"
                skipping = kind not in "QF"
            if kind in "QFS":
                skipping = False
                if self.status == "I":
                    self._portals.clear()
                self.interject(frame("Z", self.status.encode()))

    def _handle(self, kind, body):
        name, second, *_ = [*body.split(b"\0", 2), b""]
        if kind == "Q":
            yield from self._query(name)
        elif kind == "F":
            self._admit(["CALL"])
            self._say("V", b"\0\0\0\1x")
        elif kind == "P":
            self._parse(name, second)
        elif kind == "B":
            sql = self._find(self._statements, second)
            self._admit(words_of(sql))
            if name and name in self._portals:
                raise Failed("42P03")
            self._portals[name] = {"sql": sql, "bind": body}
            self._say("2")
        elif kind == "E":
            portal = self._find(self._portals, name)
            yield from self._execute(portal, int.from_bytes(body[len(name) + 1 :]))
        elif kind == "D":
            self._find(self._statements if name[:1] == b"S" else self._portals, name[1:])
            self._held += (frame("t", b"\0\0") if name[:1] == b"S" else b"") + frame("n")
        elif kind == "C":
            (self._statements if name[:1] == b"S" else self._portals).pop(name[1:], None)
            self._say("3")
        elif kind == "H":
            self._flush()

    def _find(self, names, name):
        if name not in names:
            raise Failed("26000")
        return names[name]

    def _split(self, text):
        if b"SELEC " in text:
            raise Failed("42601")
        return [sql for sql in text.split(b";") if words_of(sql)]

    def _query(self, text):
        self._statements.pop(b"", None)
        self._portals.pop(b"", None)
        for sql in self._split(text) or [b""]:
            yield from self._execute({"sql": sql}, 0)
            yield

    def _parse(self, name, sql):
        if not name:
            self._statements.pop(name, None)
        if len(self._split(sql)) > 1:
            raise Failed("42601")
        self._admit(words_of(sql))
        if name in self._statements:
            raise Failed("42P05")
        self._statements[name] = sql.strip(b";")
        self._say("1")

    def _admit(self, words):
        if self.status == "E" and words and words[0] not in ("COMMIT", "ROLLBACK"):
            raise Failed("25P02")

    def _due(self, setting):
        pending = getattr(self, setting)
        if pending is None:
            return None
        pending[0] -= 1
        if pending[0] >= 0:
            return None
        setattr(self, setting, None)
        return pending[1]

    def _execute(self, portal, limit):
        sql = portal["sql"]
        words = words_of(sql)
        self._admit(words)
        if not words:
            self._say("I")
            return
        if portal.get("done"):
            raise Failed("55000")
        command = tag = words[0]
        if command == "EXECUTE":
            portal["sql"] = self._find(self._statements, b"a")
            if words_of(portal["sql"])[:1] == ["EXECUTE"]:
                raise Failed("54001")
            yield from self._execute(portal, limit)
            return
        if command != "ROLLBACK" and self.status != "E" and (sqlstate := self._due("fault")):
            if command == "COMMIT":
                self._end(False)
            raise Failed(sqlstate)
        if command in ("SELECT", "WITH", "SHOW", "FETCH"):
            self._return_rows(portal, limit)
            return
        portal["done"] = True
        if command == "COPY":
            yield from self._copy("STDIN" in words)
        if command in ("COPY", "INSERT", "UPDATE", "DELETE"):
            tag += " 0 1" if command == "INSERT" else " 1"
        elif command in OUTSIDE_A_BLOCK and self.status != "I":
            raise Failed("25001")
        elif command in ("DEALLOCATE", "DISCARD"):
            self._statements = {name: text for name, text in self._statements.items() if not name}
        elif command == "PREPARE":
            if b"a" in self._statements:
                raise Failed("42P05")
            self._statements[b"a"] = sql.partition(b" AS ")[2]
        elif words[:2] == ["SET", "CLIENT_ENCODING"]:
            self._say("S", b"client_encoding\0" + cstring(words[-1]))
        elif command == "COMMIT" and self.status == "E":
            tag = "ROLLBACK"
        self._move(command, words)
        self._say("C", cstring(tag.encode("ascii", "replace")))

    def _return_rows(self, portal, limit):
        if "rows" not in portal:
            results = results_of(portal)
            portal["rows"] = results[(self._due("variant") or 0) % len(results)]
        rows = portal["rows"][: limit or None]
        portal["rows"] = portal["rows"][len(rows) :]
        self._held += b"".join(data_row(row) for row in rows if isinstance(row, list))
        if rows and isinstance(rows[-1], tuple):
            raise Failed(*rows[-1])
        if limit and len(rows) == limit:
            self._say("s")
        else:
            self._say("C", b"SELECT %d\0" % len(rows))

    def _copy(self, inward):
        if not inward:
            self._held += frame("H", b"\0\0\0") + frame("d", b"1\n") * 3 + frame("c")
            return
        self.interject(frame("G", b"\0\0\0"))
        self.copying = True
        try:
            while (kind := (yield from self._next_message())[0]) != "c":
                assert kind in "dfHS", f"the server was sent {kind!r} during COPY"
                if sqlstate := "57014" if kind == "f" else self._due("fault"):
                    raise Failed(sqlstate)
        finally:
            self.copying = False

    def _move(self, command, words):
        names = self._savepoints
        if command == "BEGIN":
            self.status = "T"
        elif command in ("SAVEPOINT", "RELEASE") or words[:2] == ["ROLLBACK", "TO"]:
            if self.status == "I":
                raise Failed("25P01")
            if command == "SAVEPOINT":
                names.append(words[-1])
                return
            if words[-1] not in names:
                raise Failed("3B001")
            del names[len(names) - names[::-1].index(words[-1]) - (command == "RELEASE") :]
            self.status = "T"
        elif command in ("COMMIT", "ROLLBACK"):
            if "CHAIN" in words and self.status == "I":
                raise Failed("25P01")
            self._end("CHAIN" in words)

    def _end(self, chain):
        self.status = "T" if chain else "I"
        self._savepoints.clear()
        self._portals.clear()
