"""Calls the ledger's functions over a direct connection, as the proxy does."""

import json

import psycopg
from psycopg.types.json import Jsonb

from pgguard.schema import calls

CLAIMED = ("claimed", None)
STATUSES = {calls.ALREADY_APPLIED: "already_applied", calls.KEY_REUSED: "key_reused"}


def claim_sql(key, fingerprint="'f'"):
    """Both are SQL expressions."""
    return f"SELECT pgguard.claim_key({key}, {fingerprint}, NULL, 'public', '{{}}')"


class Client:
    def __init__(self, connection):
        self.execute = connection.execute
        self.connection = connection

    def begin(self, level="READ COMMITTED"):
        self.execute(f"BEGIN ISOLATION LEVEL {level}")
        return self

    def claim(self, key, fingerprint="f"):
        try:
            with self.connection.transaction():
                self.execute(claim_sql("%s", "%s"), [key, fingerprint])
        except psycopg.Error as error:
            if error.sqlstate not in STATUSES:
                raise
            return STATUSES[error.sqlstate], json.loads(error.diag.message_detail)
        return CLAIMED

    def claim_duplicate(self, digest, window=600.0):
        query = "SELECT * FROM pgguard.earlier_run(%s, %s)"
        holder, receipt = self.execute(query, [digest, window]).fetchone()
        if holder is None:
            return CLAIMED
        return ("unseen" if holder == calls.UNSEEN.decode() else "already_applied"), receipt

    def seal(self, key, digest=None, receipt="receipt"):
        query = "SELECT pgguard.seal(%s, %s, %s, NULL, 0)"
        try:
            with self.connection.transaction():
                self.execute(query, [key, digest, Jsonb(receipt)])
        except psycopg.Error as error:
            if error.sqlstate != calls.MARKER_LOST:
                raise
            return False
        return True

    def outcome(self, key):
        return self.execute("SELECT * FROM pgguard.outcome(%s)", [key]).fetchone()

    def hold(self, key=None, digest=None, receipt="receipt", override=False):
        """Claim and seal in the open transaction."""
        if key:
            assert self.claim(key) == CLAIMED
        if digest and not override:
            assert self.claim_duplicate(digest) == CLAIMED
        assert self.seal(key, digest, receipt)
        return self

    def commit(self, *markers, **options):
        self.begin().hold(*markers, **options).execute("COMMIT")
        return self
