"""Runs statements with the rights of an object's owner, and with no way back to the restorer's.

Definitions hold code that an agent may have written: checks, defaults, index expressions, casts.
SET ROLE alone would not confine it, since it could reset the role. Inside a SECURITY DEFINER
function it cannot, so each statement runs in a new one that the owner owns.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Final

from psycopg import errors, sql

from pgguard.restore.model import RestoreError
from pgguard.undo.model import Connection

Need = tuple[str, str, str]  # a privilege, and the kind and name of what it is on

# Values are read back as they were printed. Writers queue behind a restore that waits for a lock.
SETTINGS: Final = """
    SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL client_encoding = 'UTF8';
    SET LOCAL lock_timeout = '5s'; SET LOCAL row_security = off; SET LOCAL jit = off;
    SET LOCAL DateStyle = ISO; SET LOCAL IntervalStyle = postgres; SET LOCAL TimeZone = 'UTC';
    SET LOCAL extra_float_digits = 3; SET LOCAL bytea_output = hex; SET LOCAL lc_monetary = 'C';
    SET LOCAL quote_all_identifiers = off; SET LOCAL array_nulls = on;
    SET LOCAL xmloption = content; SET LOCAL work_mem = '64MB';
    SET LOCAL standard_conforming_strings = on; SET LOCAL check_function_bodies = off;
    SET LOCAL default_tablespace = ''; SET LOCAL client_min_messages = error
"""
# The code may have left a cursor, a prepared statement or a setting for the restorer to meet.
CONFINED: Final = sql.SQL("""
    SET LOCAL ROLE {owner};
    CREATE FUNCTION pg_temp.pgguard_confined(statement text, gives boolean, OUT answer text)
    LANGUAGE plpgsql SECURITY DEFINER SET search_path = {path} AS $$
    BEGIN
        IF gives THEN EXECUTE statement INTO answer; ELSE EXECUTE statement; END IF;
        SET CONSTRAINTS ALL IMMEDIATE;
    END $$;
    SELECT pg_temp.pgguard_confined({statement}, {gives});
    CLOSE ALL; DEALLOCATE ALL; RESET ALL; {settings};
    DROP FUNCTION pg_temp.pgguard_confined(text, boolean);
    SET LOCAL ROLE {restorer}
""")
ROLE: Final = """
    SELECT pg_has_role(session_user, oid,
        CASE WHEN current_setting('server_version_num')::int < 160000 THEN 'MEMBER' ELSE 'SET' END)
    FROM pg_roles WHERE rolname = %s
"""
# A deferred trigger would fire at COMMIT, outside any confinement.
MAY_HAVE_DEFERRED: Final = """
    SELECT DISTINCT c.oid::regclass::text, pg_get_userbyid(relowner)
    FROM pg_locks JOIN pg_class AS c ON c.oid = relation JOIN pg_trigger ON tgrelid = c.oid
    WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock' AND tgdeferrable
"""


class Owners:
    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        connection.execute(SETTINGS)
        [(self._restorer, self._login, self._database)] = self.query(
            "SELECT current_setting('role'), session_user::text, current_database()::text"
        )
        self._known: set[str] = set()

    def query(self, text: str, *parameters: object) -> list[tuple[Any, ...]]:
        """With the restorer's own rights, and so only of the catalogs."""
        return self._connection.execute(text.encode(), parameters or None, prepare=False).fetchall()

    def exists(self, role: str) -> bool:
        return role in self._known or bool(self.query(ROLE, role))

    def require(self, owner: str, what: object) -> None:
        if owner in self._known:
            return
        found = self.query(ROLE, owner)
        if not found:
            raise RestoreError("privilege", f'the role "{owner}", which owned {what}, is gone')
        if not found[0][0]:
            grant = sql.SQL("GRANT {} TO {}").format(*map(sql.Identifier, (owner, self._login)))
            raise RestoreError(
                "privilege",
                f'{what} belongs to the role "{owner}", which "{self._login}" cannot become.'
                " Connect as an approver who can, or have an administrator run:"
                f" {grant.as_string()}",
            )
        self._known.add(owner)

    def run(
        self,
        owner: str,
        statement: str,
        needs: Sequence[Need] = (),
        *,
        gives: bool = False,
        path: Sequence[str] = (),
    ) -> str:
        """A failure leaves nothing behind. With `gives`, the answer is the query's one value."""
        schemas = ["pg_catalog", *[each for each in path if not each.startswith("pg_")], "pg_temp"]
        confined = CONFINED.format(
            owner=sql.Identifier(owner),
            path=sql.SQL(", ").join(map(sql.Identifier, schemas)),
            statement=statement,
            gives=gives,
            settings=sql.SQL(SETTINGS),
            restorer=sql.Identifier(self._restorer),
        )
        try:
            with self._connection.transaction():
                return self._answer(confined)
        except errors.InsufficientPrivilege:
            pass
        with self._connection.transaction(), self._lending(owner, needs):
            return self._answer(confined)

    def _answer(self, confined: sql.Composed) -> str:
        cursor = self._connection.execute(confined, prepare=False)
        while cursor.description is None:
            cursor.nextset()
        [(answer,)] = cursor.fetchall()
        return str(answer)

    @contextmanager
    def _lending(self, owner: str, needs: Sequence[Need]) -> Iterator[None]:
        """An administrator may have made a table for a role that could not have made it."""
        role = sql.Identifier(owner).as_string()
        lent = []
        for privilege, kind, name in [("TEMPORARY", "database", ""), *needs]:
            asked = f"SELECT has_{kind}_privilege(%s::name, %s::text, %s::text)"
            if not self.query(asked, owner, name or self._database, privilege)[0][0]:
                target = name or sql.Identifier(self._database).as_string()
                lent.append(f"{privilege} ON {kind} {target}")
                self._connection.execute(f"GRANT {lent[-1]} TO {role}".encode())
        yield
        for each in lent:
            self._connection.execute(f"REVOKE {each} FROM {role}".encode())

    def finish(self) -> None:
        """Any ALTER TABLE fails on a table whose triggers are still to fire."""
        self._connection.execute("DISCARD TEMP")
        for table, owner in self.query(MAY_HAVE_DEFERRED):
            self.require(owner, table)
            same = sql.Identifier(owner).as_string()
            self._connection.execute(f"ALTER TABLE {table} OWNER TO {same}".encode())
