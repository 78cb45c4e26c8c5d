"""A blocking client of the raw Postgres protocol. It shares no code with pgguard.

    with connect(dsn) as client:
        reply = client.run(X("INSERT INTO t VALUES ($1)", 1), X("SELECT 1/0"), Sync)
        assert (reply.tags, reply.sqlstate, reply.statuses) == (["INSERT 0 1"], "22012", "I")

A builder returns bytes, so a test can join, cut or spoil messages before it sends them.
"""

import hashlib
import json
import select
import socket
import ssl
import struct
import time
from dataclasses import dataclass
from typing import NamedTuple

from psycopg.conninfo import conninfo_to_dict
from scramp import ScramClient

V3_0 = 3 << 16
V3_2 = 3 << 16 | 2
PATIENCE = 30.0


def cstring(text):
    return (text if isinstance(text, bytes) else text.encode()) + b"\0"


def frame(kind, body=b""):
    return kind.encode("latin-1") + struct.pack("!I", len(body) + 4) + body


def packet(code, body=b""):
    """One of the untyped messages that open a connection."""
    return struct.pack("!II", len(body) + 8, code) + body


def _values(values):
    """Values in text format, where None is NULL."""
    body = struct.pack("!HH", 0, len(values))
    for value in values:
        if value is None:
            body += struct.pack("!i", -1)
        else:
            data = value if isinstance(value, bytes) else str(value).encode()
            body += struct.pack("!i", len(data)) + data
    return body


def Startup(version=V3_0, **parameters):
    pairs = b"".join(cstring(name) + cstring(value) for name, value in parameters.items())
    return packet(version, pairs + b"\0")


def CancelRequest(key):
    return packet(80877102, key)


def Q(sql):
    return frame("Q", cstring(sql))


def Parse(sql, name="", types=()):
    oids = struct.pack(f"!H{len(types)}I", len(types), *types)
    return frame("P", cstring(name) + cstring(sql) + oids)


def Bind(*values, statement="", portal=""):
    return frame("B", cstring(portal) + cstring(statement) + _values(values) + b"\0\0")


def Execute(portal="", limit=0):
    return frame("E", cstring(portal) + struct.pack("!I", limit))


def Describe(kind="S", name=""):
    return frame("D", kind.encode() + cstring(name))


def Close(kind="S", name=""):
    return frame("C", kind.encode() + cstring(name))


def X(sql, *values):
    """Parse, Bind and Execute of the unnamed statement."""
    return Parse(sql) + Bind(*values) + Execute()


def CopyData(data):
    return frame("d", data if isinstance(data, bytes) else data.encode())


def CopyFail(reason="given up"):
    return frame("f", cstring(reason))


def FunctionCall(oid, *values):
    return frame("F", struct.pack("!I", oid) + _values(values) + b"\0\0")


Sync = frame("S")
Flush = frame("H")
CopyDone = frame("c")
Terminate = frame("X")
SSLRequest = packet(80877103)
GSSENCRequest = packet(80877104)


def _readies_due(data):
    """One for each Query, Sync and FunctionCall, which is right unless the server skips some."""
    due = offset = 0
    while offset + 5 <= len(data):
        due += data[offset] in b"QSF"
        offset += 1 + struct.unpack_from("!I", data, offset + 1)[0]
    return due


class Message(NamedTuple):
    kind: str
    body: bytes


class Fields(dict):
    """An ErrorResponse or NoticeResponse, by field code."""

    @classmethod
    def parse(cls, body, encoding):
        fields = (field for field in body.split(b"\0") if field)
        return cls({chr(field[0]): field[1:].decode(encoding, "replace") for field in fields})

    severity = property(lambda self: self.get("V", self.get("S")))
    sqlstate = property(lambda self: self["C"])
    message = property(lambda self: self["M"])
    detail = property(lambda self: self.get("D"))
    position = property(lambda self: int(self["P"]) if "P" in self else None)

    @property
    def rule(self):
        """The rule of a refusal, from the constraint-name field; None for the server's errors."""
        return self.get("n") if self.message.startswith("pgguard[") else None


@dataclass(repr=False)
class Reply:
    """Backend messages in order. `closed` says that the connection ended behind them."""

    messages: list[Message]
    closed: bool = False
    encoding: str = "utf-8"

    def bodies(self, kind):
        return [message.body for message in self.messages if message.kind == kind]

    @property
    def kinds(self):
        """The type bytes, such as "12DCZ"."""
        return "".join(message.kind for message in self.messages)

    @property
    def errors(self):
        return [Fields.parse(body, self.encoding) for body in self.bodies("E")]

    @property
    def notices(self):
        return [Fields.parse(body, self.encoding) for body in self.bodies("N")]

    @property
    def error(self):
        """The only error, or None."""
        errors = self.errors
        assert len(errors) <= 1, self
        return errors[0] if errors else None

    rule = property(lambda self: self.error and self.error.rule)
    sqlstate = property(lambda self: self.error and self.error.sqlstate)
    message = property(lambda self: self.error.message if self.error else "")
    tags = property(lambda self: [body[:-1].decode() for body in self.bodies("C")])
    statuses = property(lambda self: b"".join(self.bodies("Z")).decode())
    status = property(lambda self: self.statuses[-1:])
    copied = property(lambda self: b"".join(self.bodies("d")))

    @property
    def rows(self):
        """Tuples of text, with None for NULL."""
        return [tuple(self._columns(body)) for body in self.bodies("D")]

    def _columns(self, body):
        offset = 2
        while offset < len(body):
            (length,) = struct.unpack_from("!i", body, offset)
            start, offset = offset + 4, offset + 4 + max(length, 0)
            yield None if length < 0 else body[start:offset].decode(self.encoding, "replace")

    @property
    def value(self):
        """The only column of the only row."""
        rows = self.ok().rows
        assert [len(row) for row in rows] == [1], self
        return rows[0][0]

    @property
    def notifications(self):
        """Pairs of channel and payload."""
        return [tuple(b[4:-1].decode(self.encoding).split("\0")) for b in self.bodies("A")]

    def ok(self):
        assert not self.errors, self
        assert not self.closed, self
        return self

    def split(self):
        """One reply for each ReadyForQuery."""
        replies = [Reply([], encoding=self.encoding)]
        for message in self.messages:
            replies[-1].messages.append(message)
            if message.kind == "Z":
                replies.append(Reply([], self.closed, self.encoding))
        return replies if replies[-1].messages else replies[:-1]

    def __repr__(self):
        errors = [f"{error.severity} {error.sqlstate} {error.message}" for error in self.errors]
        ending = " closed" if self.closed else ""
        return f"<{self.kinds[:80]} {self.tags[:20]} {errors} {self.statuses[:40]!r}{ending}>"


class LoginError(Exception):
    def __init__(self, reply):
        super().__init__(repr(reply))
        self.reply = reply


def trusting_tls():
    """A client context that encrypts without checking the certificate, like sslmode=require."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    return context


class Client:
    """A connection on which nothing has been sent yet; `connect` gives one that has logged in.

    A read that waits longer than `timeout` raises TimeoutError, naming what had arrived.
    """

    def __init__(self, host, port, *, extended=False, timeout=PATIENCE, source=None):
        self.address = (host, int(port))
        self.extended = extended
        self.timeout = timeout
        self.encoding = "utf-8"
        self.parameters = {}
        self.cancel_key = b""
        self.greeting = None
        self._buffer = bytearray()
        if host.startswith("/"):
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.settimeout(timeout)
            self.socket.connect(f"{host}/.s.PGSQL.{port}")
        else:
            self.socket = socket.create_connection(self.address, timeout, source and (source, 0))
            self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        """Vanish, with no Terminate."""
        self.socket.close()

    @property
    def pid(self):
        return struct.unpack_from("!I", self.cancel_key)[0]

    def ask(self, request):
        """Send an SSLRequest or a GSSENCRequest, and return the one-byte answer."""
        self.send(request)
        return self.socket.recv(1).decode()

    def start_tls(self, context=None, *, direct=False, alpn=("postgresql",)):
        context = context or trusting_tls()
        if alpn:
            context.set_alpn_protocols(alpn)
        if not direct:
            assert self.ask(SSLRequest) == "S"
        self.socket = context.wrap_socket(self.socket, server_hostname=self.address[0])

    def login(self, user, database, password="", version=V3_0, **parameters):
        """Raises LoginError unless the exchange ends in ReadyForQuery."""
        self.send(Startup(version, user=user, database=database, **parameters))
        self.greeting = greeting = Reply([])
        scram = None
        while not greeting.statuses:
            step = self.read_until("RZ")
            greeting.messages += step.messages
            if step.closed:
                greeting.closed = True
                self.close()
                raise LoginError(greeting)
            if not step.statuses:
                scram = self._authenticate(step.messages[-1].body, user, password, scram)
        return self

    def _authenticate(self, request, user, password, scram):
        (code,), data = struct.unpack_from("!I", request), request[4:]
        if code == 3:
            self.send(frame("p", cstring(password)))
        elif code == 5:
            stored = hashlib.md5((password + user).encode()).hexdigest().encode()
            self.send(frame("p", cstring("md5" + hashlib.md5(stored + data).hexdigest())))
        elif code == 10:
            scram = ScramClient(["SCRAM-SHA-256"], user, password)
            first = scram.get_client_first().encode()
            self.send(frame("p", cstring("SCRAM-SHA-256") + struct.pack("!I", len(first)) + first))
        elif code == 11:
            scram.set_server_first(data.decode())
            self.send(frame("p", scram.get_client_final().encode()))
        elif code == 12:
            scram.set_server_final(data.decode())
        else:
            assert code == 0, f"unknown authentication request {code}"
        return scram

    def send(self, *messages, cuts=(), pause=0.002):
        """Send in one write, or in pieces that end at the byte offsets in `cuts`."""
        data = b"".join(messages)
        start = 0
        for end in sorted(cut for cut in set(cuts) if 0 < cut < len(data)):
            self.socket.sendall(data[start:end])
            time.sleep(pause)
            start = end
        self.socket.sendall(data[start:])

    def receive(self):
        """The next message, or None once the connection has ended."""
        if not self._fill(5):
            return None
        end = 1 + struct.unpack_from("!I", self._buffer, 1)[0]
        if not self._fill(end):
            return None
        message = Message(chr(self._buffer[0]), bytes(self._buffer[5:end]))
        del self._buffer[:end]
        if message.kind == "S":
            name, value, _ = message.body.decode(self.encoding, "replace").split("\0")
            self.parameters[name] = value
        elif message.kind == "K":
            self.cancel_key = message.body
        return message

    def _fill(self, size):
        self.socket.settimeout(self.timeout)
        while len(self._buffer) < size:
            try:
                data = self.socket.recv(1 << 18)
            except (ConnectionError, ssl.SSLError):
                return False
            if not data:
                return False
            self._buffer += data
        return True

    def read_until(self, kinds, count=1):
        """Read through the `count`th message of one of `kinds`, or to the connection's end."""
        reply = Reply([], encoding=self.encoding)
        while count:
            try:
                message = self.receive()
            except TimeoutError:
                raise TimeoutError(f"still waiting for {kinds!r} after {reply!r}") from None
            if message is None:
                reply.closed = True
                break
            reply.messages.append(message)
            count -= message.kind in kinds
        return reply

    def read(self, ready=1):
        return self.read_until("Z", ready)

    def read_to_end(self):
        return self.read_until("")

    def is_silent(self, seconds=0.2):
        """Whether nothing arrives, not even the connection's end, for that long."""
        decrypted = isinstance(self.socket, ssl.SSLSocket) and self.socket.pending()
        if self._buffer or decrypted:
            return False
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return not poller.poll(seconds * 1000)

    def run(self, *messages, ready=None, cuts=()):
        """Send, then read `ready` ReadyForQuery: by default one for each request sent."""
        self.send(*messages, cuts=cuts)
        return self.read(_readies_due(b"".join(messages)) if ready is None else ready)

    def request(self, *statements):
        """The statements as one request: a Query, or for an `extended` client a batch."""
        if not self.extended:
            return Q("; ".join(statements).encode(self.encoding))
        described = Bind() + Describe("P") + Execute()
        return b"".join(Parse(sql.encode(self.encoding)) + described for sql in statements) + Sync

    def sql(self, *statements):
        """Run the statements as one request."""
        return self.run(self.request(*statements))

    def each(self, *statements):
        """Run each statement as its own request. All must succeed; returns the last reply."""
        return [self.sql(sql).ok() for sql in statements][-1]

    def show(self, name):
        """The JSON value of SHOW pgguard.receipt or SHOW pgguard.history."""
        return json.loads(self.sql(f"SHOW pgguard.{name}").value)

    def cancel(self, port=None):
        """Send this session's cancel key, by default to the port that it is connected to."""
        with Client(self.address[0], port or self.address[1], timeout=self.timeout) as other:
            other.send(CancelRequest(self.cancel_key))
            assert not other.read_to_end().messages


def connect(dsn, *, extended=False, tls=None, timeout=PATIENCE, source=None, **overrides):
    """Log in. `tls` is True or "direct"; `overrides` are DSN keys, `version`, or settings.

    `extended` picks the protocol of `sql` and `each`; `source` is the address to connect from.
    """
    given = conninfo_to_dict(dsn) | overrides
    for name in ("sslmode", "sslrootcert", "gssencmode", "connect_timeout"):
        given.pop(name, None)
    host, port = given.pop("host"), given.pop("port")
    client = Client(host, port, extended=extended, timeout=timeout, source=source)
    if tls:
        client.start_tls(direct=tls == "direct")
    return client.login(given.pop("user"), given.pop("dbname"), **given)


def dial(endpoint, user="agent", **options):
    """`connect` to the `db` or a `guard()` of the fixtures, until the test ends."""
    return endpoint.db.cleanup.enter_context(connect(endpoint.dsn_for(user), **options))
