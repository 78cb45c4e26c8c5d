from concurrent.futures import ThreadPoolExecutor

import pytest
from psycopg.types.json import Jsonb

from support import wait_until


class Client:
    """Calls the ledger's functions over a direct connection, as the proxy does."""

    def __init__(self, connection):
        self.execute = connection.execute
        self.connection = connection

    def begin(self, level="READ COMMITTED"):
        self.execute(f"BEGIN ISOLATION LEVEL {level}")
        return self

    def claim(self, key, fingerprint="f"):
        return self.execute("SELECT * FROM pgguard.claim(%s, %s)", [key, fingerprint]).fetchone()

    def claim_duplicate(self, digest, window=600.0, override=False):
        query = "SELECT * FROM pgguard.claim_duplicate(%s, %s, %s)"
        return self.execute(query, [digest, window, override]).fetchone()

    def seal(self, key, digest=None, receipt="receipt"):
        query = "SELECT pgguard.seal(%s, %s, %s)"
        return self.execute(query, [key, digest, Jsonb(receipt)]).fetchone()[0]

    def outcome(self, key):
        return self.execute("SELECT * FROM pgguard.outcome(%s)", [key]).fetchone()

    def hold(self, key=None, digest=None, receipt="receipt", override=False):
        """Claim and seal in the open transaction."""
        if key:
            assert self.claim(key) == ("claimed", None)
        if digest:
            assert self.claim_duplicate(digest, override=override) == ("claimed", None)
        assert self.seal(key, digest, receipt)
        return self

    def commit(self, *markers, **options):
        self.begin().hold(*markers, **options).execute("COMMIT")
        return self


@pytest.fixture
def client(db):
    """Installs the ledger, and opens a `Client` on each call."""
    db.install_ledger()
    return lambda *user, **parameters: Client(db.connect(*user, **parameters))


@pytest.fixture
def blocked(db):
    """Starts a call, waits until it blocks on a lock, and gives its future."""
    threads = ThreadPoolExecutor()

    def start(function, *arguments):
        future = threads.submit(function, *arguments)
        wait_until(db.blocked, "the call to block")
        return future

    yield start
    threads.shutdown(wait=False)
