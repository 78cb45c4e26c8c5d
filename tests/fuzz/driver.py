"""Stands in for the relay: joins a session to the model server, and checks what the client gets."""

import json

import tomli_w

from fuzz.inputs import Frames
from fuzz.server import Server
from pgguard.policy.file.loading import parse
from pgguard.session.machine import Session
from pgguard.session.record.agents import Agents
from pgguard.session.record.events import Login, Observer
from pgguard.session.services import Services
from pgguard.sql.analysis import analyze

MAX_ROUNDS = 5000
LOGIN = Login("session", "agent", "shop", "fuzz", "127.0.0.1")
QUERY = "SELECT count(*) > 0 FROM public.t"
CHECKS = [
    {"name": kind, "tables": ["public.t"], kind: QUERY} for kind in ("unchanged", "before", "after")
]
LIMITS = {
    "max_rows_returned": 2,
    "statement_timeout": "2s",
    "idle_in_transaction_timeout": "8s",
    "transaction_timeout": "20s",
}
PROFILES = {
    "default": {},
    "single": {"autocommit_writes": "single", "recovery": "savepoint"},
    "permissive": {"autocommit_writes": "allow", "recovery": "off", "failed_commit": "silent"},
    "observe": {"mode": "observe", "check": CHECKS, "require_key": True, **LIMITS},
    "limited": {"autocommit_writes": "allow", "retry_attempts": 3, **LIMITS},
    "read_only": {"allow": ["read"], "deny_tables": ["*.secrets"], "annotate_errors": False},
    "keyed": {"require_key": True, "routines": ["public.p"], "require_where": True},
    "duplicates": {"autocommit_writes": "allow", "duplicate_window": "1m"},
    "checked": {"autocommit_writes": "single", "check": CHECKS, "max_rows_changed": 5},
    "isolated": {"autocommit_writes": "allow", "isolation": "repeatable read"},
    "everything": {"recovery": "savepoint", "check": CHECKS, "duplicate_window": "1m", **LIMITS},
    "nobody": {"users": ["another"]},
}
POLICIES = {
    name: parse(tomli_w.dumps({"version": 1, "profile": [{"name": name, **keys}]}).encode(), name)
    for name, keys in PROFILES.items()
}


class Auditor(Observer):
    wants_attempts = True

    def attempt_ended(self, vitals, attempt):
        json.dumps(attempt.receipt())


# Shared only for its cache of parsed SQL, without which the fuzzer would mostly parse.
SERVICES = Services(POLICIES["default"], Auditor())


def new_session(profile, key=""):
    SERVICES.agents = Agents()
    SERVICES.adopt(POLICIES[profile])
    parameters = {b"client_encoding": b"UTF8", b"standard_conforming_strings": b"on"}
    return Session(SERVICES, LOGIN, SERVICES.rules_for(LOGIN), parameters, key, 1.0)


def check_reply(kind, body):
    assert kind in "123ACDEGHINSTVZcdnst", f"the client was sent a message of type {kind!r}"
    if kind == "Z":
        assert body in (b"I", b"T", b"E")
    elif kind == "C":
        assert body.index(b"\0") == len(body) - 1
    elif kind in "EN":
        *fields, end, after = body.split(b"\0")
        assert (end, after) == (b"", b"")
        assert all(fields)
        assert {field[0] for field in fields} >= set(b"SCM")


class Driver:
    def __init__(self, profile, key):
        self.session = new_session(profile, key)
        self.server = Server()
        self.now = 1.0
        self.unsent = b""  # by the client
        self.replies = []
        self.frames = Frames()
        self._cancelling = False
        self._text = None
        self.collect()

    def call(self, method, *arguments):
        deadline = self.session.deadline()
        is_brief = getattr(self.session, method)(*arguments, self.now)
        if is_brief:
            self.check_brief(method, deadline)
        self.collect()
        return bool(is_brief)

    def check_brief(self, method, earlier_deadline):
        """The relay now does nothing but send to the other peer."""
        session = self.session
        back = session.take_for_client if method == "from_client" else session.take_for_server
        assert not any([back(), session.take_cancel(), session.take_long_text(), session.closed])
        assert session.deadline() >= earlier_deadline
        assert session.wants_input(1)
        assert not session.wants_room()

    def collect(self):
        session = self.session
        if session.fault is not None:
            raise session.fault
        for reply in self.frames.feed(session.take_for_client()):
            check_reply(*reply)
            self.replies.append(reply)
        self.sent = session.take_for_server()
        self.server.receive(self.sent)
        self._cancelling |= session.take_cancel()
        if (text := session.take_long_text()) is not None:
            assert self._text is None, "two texts are being analysed at once"
            self._text = text

    def from_client(self, count=None):
        data = self.unsent[:count]
        self.unsent = self.unsent[len(data) :]
        if data:
            self.call("from_client", data)
        return bool(data)

    def from_server(self, count=None):
        data = self.server.output[:count]
        self.server.output = self.server.output[len(data) :]
        if data:
            self.call("from_server", data)
        elif self.server.gone:
            self.call("server_lost")
        return bool(data)

    def run_deferred(self):
        if self._cancelling:
            self._cancelling = False
            self.server.cancel()
            self.call("cancel_sent")
        elif self._text is not None:
            text, self._text = self._text, None
            self.call("analysed", analyze(text, self.session.dialect()))
        elif self.session.wants_turn():
            self.call("resume")
        else:
            return False
        return True

    def wait(self, seconds):
        """An alarm that is still due after it has rung would keep the event loop spinning."""
        self.now += seconds
        for _ in range(5):
            if self.session.deadline() > self.now:
                return
            self.call("tick")
        raise AssertionError("hang: a deadline stays in the past")

    def settle(self):
        """Deliver everything, with no time passing, until nothing more happens."""
        for _ in range(MAX_ROUNDS):
            if self.session.closed:
                return
            self.server.work()
            if not (self.from_server() or self.from_client() or self.run_deferred()):
                return
        raise AssertionError("hang: the session and the server never come to rest")
