"""A real streaming standby of a test's own server."""

import copy

from pgguard.demo.postgres import SUPERUSER, Postgres
from support import wait_until


class Standby(Postgres):
    """A hot standby with the primary's roles and settings. `stop`, `start` and `crash` work.

    db = new_db(new_postgres())
    standby = new_standby(db.server, synchronous=True)
    replica = standby.copy_of(db)  # for `guard(db=replica)`, `replica.ids()`, ...
    standby.stop()  # commits on the primary now wait
    standby.start(); db.server.crash(); standby.promote()
    """

    def __init__(self, primary, *, synchronous=False):
        self.primary = primary
        self.name = ""
        self._synchronous = False
        shared = {name: value for name, value in primary._settings.items() if "socket" not in name}
        super().__init__(settings={**shared, "wal_retrieve_retry_interval": "50ms"})
        _configure(self, "synchronous_standby_names", "")
        wait_until(self._sync_state, "the standby to stream")
        if synchronous:
            self._synchronous = True
            self._make_primary_wait_for(self.name)
            wait_until(lambda: self._sync_state() == "sync", "the standby to be synchronous")

    def copy_of(self, db):
        """The standby's side of one of the primary's `Database`s."""
        self.catch_up()
        replica = copy.copy(db)
        replica.db, replica.server, replica.port, replica._admin = replica, self, self.port, None
        replica.admin_dsn = replica.dsn_for(SUPERUSER)
        return replica

    def catch_up(self):
        """Wait until all that the primary has committed can be read here."""
        target = _value(self.primary, "SELECT pg_current_wal_flush_lsn()")
        replayed = f"SELECT pg_last_wal_replay_lsn() >= '{target}'"
        wait_until(lambda: _value(self, replayed), "the standby to catch up")

    def promote(self):
        self.execute("SELECT pg_promote(wait => false)")
        wait_until(lambda: not _value(self, "SELECT pg_is_in_recovery()"), "the promotion")

    def close(self):
        super().close()
        if self._synchronous and self.primary.running:
            self._make_primary_wait_for("")
        self._synchronous = False

    def _initialise(self, hba, tls):
        self.name = f"standby_{self.folder.stat().st_ino}"
        self._hand_over(self.folder)
        self._passwords = self.primary._passwords
        source = f"host={self.primary.folder} port={self.primary.port} user={SUPERUSER}"
        flags = ["--write-recovery-conf", "--checkpoint=fast", "--no-sync", "--no-manifest"]
        with (self.primary._data / "pg_hba.conf").open("a") as rules:
            print(f"local replication {SUPERUSER} trust", file=rules)
        # Without this, a checkpoint can remove what a stopped standby still needs.
        _configure(self.primary, "wal_keep_size", "1GB")
        wait_until(lambda: _value(self.primary, "SHOW wal_keep_size") == "1GB", "the reload")
        source += f" application_name={self.name}"
        if self._run("pg_basebackup", "-D", self._data, "-d", source, *flags).wait() != 0:
            raise self._failure("pg_basebackup failed")

    def _set_password(self, verb, role, attributes):
        """Its roles are the primary's."""

    def _sync_state(self):
        mine = f"application_name = '{self.name}' AND state = 'streaming'"
        return _value(self.primary, f"SELECT max(sync_state) FROM pg_stat_replication WHERE {mine}")

    def _make_primary_wait_for(self, name):
        _configure(self.primary, "synchronous_standby_names", name)


def _value(server, query):
    with server.connect() as connection:
        return connection.execute(query).fetchone()[0]


def _configure(server, name, value):
    server.execute(f"ALTER SYSTEM SET {name} = '{value}'")
    server.execute("SELECT pg_reload_conf()")
