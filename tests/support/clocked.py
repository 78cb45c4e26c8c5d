"""A session in the test's own process, before a real Postgres, on a clock that the test moves.

client = clocked(db, idle_in_transaction_timeout="1m")
client.each("BEGIN", DEBIT)
refused(client.advance(60), "timeout")
"""

import select

from pgguard.policy.file.loading import parse
from pgguard.session.machine import Session
from pgguard.session.record.events import Login, Observer
from pgguard.session.services import Services
from support.proxy import policy_toml
from support.wire import PATIENCE, Client, Reply, dial


class Clocked(Client):
    """A `Client` whose bytes go straight into the session."""

    def __init__(self, db, services):
        self.extended = False
        self.encoding = "utf-8"
        self.parameters = {}
        self.now = 1000.0
        self._buffer = bytearray()
        self._server = dial(db)
        login = Login("session", db.user, db.name, "", "127.0.0.1")
        login.take_cancel_key(self._server.cancel_key)
        reported = {k.encode(): v.encode() for k, v in self._server.parameters.items()}
        self.session = Session(services, login, services.rules_for(login), reported, "", self.now)
        self.read()

    def send(self, *messages, cuts=()):
        self.session.from_client(b"".join(messages), self.now)
        self._act()

    def close(self):
        self._server.close()

    def advance(self, seconds):
        """Let time pass. Gives what the client is sent for it, up to the end of any request."""
        end = self.now + seconds
        rang = False
        while (deadline := self.session.deadline()) <= end:
            self.now = max(self.now, deadline)
            self.session.tick(self.now)
            self._act()
            rang = True
            while self.session.context.deadlines.confirm_by and not self.session.closed:
                self._hear_server()
        self.now = end
        return self.read() if rang and (self._buffer or self.session.closed) else Reply([])

    def _act(self):
        session = self.session
        if session.fault:
            raise session.fault
        self._buffer += session.take_for_client()
        self._server.send(session.take_for_server())
        if session.take_cancel():
            self._server.cancel()
            session.cancel_sent(self.now)
            self._act()
        elif session.closed:
            self._server.close()
        elif session.wants_turn():
            session.resume(self.now)
            self._act()

    def _hear_server(self):
        if not select.select([self._server.socket], [], [], PATIENCE)[0]:
            raise TimeoutError
        if data := self._server.socket.recv(1 << 16):
            self.session.from_server(data, self.now)
        else:
            self.session.server_lost(self.now)
        self._act()

    def _fill(self, size):
        if not self.session.closed:
            self._act()
        while len(self._buffer) < size:
            if self.session.closed:
                return False
            self._hear_server()
        return True


def clocked(db, **keys):
    return Clocked(db, Services(parse(policy_toml(**keys).encode(), "policy"), Observer()))
