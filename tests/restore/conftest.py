import re
import subprocess
from functools import partial

import pytest

from pgguard.restore import runner
from pgguard.schema.admin import install
from pgguard.undo import history
from support.journal import Proxied, add_approver, undo, watch


class Site:
    """A database whose ledger, tables and approver need no superuser."""

    def __init__(self, db, guard):
        self.db = db
        self.guard = partial(guard, db=db, journal=True)
        self.keeper = db.create_role()
        self.approver = db.create_role("IN ROLE agent")
        db.execute(f"GRANT CREATE ON DATABASE {db.name} TO {self.keeper}")
        install(db.connect(self.keeper))
        add_approver(db, self.approver)
        self.owner = db.connect()
        self._agent = None

    def set_up(self, script, *watched):
        self.owner.execute(script)
        watch(self.db, *watched, installs=False)

    def commit(self, *statements):
        """Through a proxy that refuses whatever it could not bring back."""
        self._agent = self._agent or Proxied(self.guard(irreversible="refuse").connect())
        try:
            return self._agent.commit(*statements)
        except Exception:
            self._agent.rollback()
            raise

    def restore(self, receipt, user=None, action=runner.apply):
        with self.db.connect(user or self.approver) as connection:
            return action(connection, history.find(connection, receipt["id"]))

    def take_back(self, receipt):
        if receipt["undoable"]:
            assert undo(self.db, receipt["id"], user=self.approver).state == "undone"
        else:
            assert receipt["restorable"], receipt
            assert self.restore(receipt).left_out == []

    def dump(self):
        """pg_dump's statements, but for the order of columns and of rows."""
        words = [self.db.server.binaries / "pg_dump", "-N", "pgguard", self.db.admin_dsn]
        text = subprocess.run(words, check=True, capture_output=True, text=True).stdout
        lines, table, columns = [], "", None
        # Some releases mark each column with a version, and a restored column is a new one.
        for line in re.sub(r"(?m)^.*SET \(pg_attver.*$", "", text).split("\n"):
            if line.startswith("COPY "):
                table, _, names = line.removesuffix(") FROM stdin;").partition(" (")
                columns = names.split(", ")
            elif line == "\\.":
                columns = None
            elif columns is not None:
                lines.append(f"{table} {sorted(zip(columns, line.split(chr(9)), strict=True))}")
            elif line.startswith("    "):
                lines.append(f"{table} {line.removesuffix(',')}")
            elif line and not line.startswith(("--", "\\")):
                table = line
                lines.append(line)
        return sorted(lines)


@pytest.fixture
def site(db, guard):
    return Site(db, guard)
