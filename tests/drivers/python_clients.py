"""The Python drivers behind one interface, each through the calls that its own users make.

A client starts in autocommit. SQL takes at most one parameter, written `$1`. Calls that return
rows give the first column, as text. A driver's error is raised as `DriverError`.
"""

import asyncio
import io
from contextlib import contextmanager, suppress

import asyncpg
import pg8000.dbapi
import psycopg
import psycopg2
from psycopg.conninfo import conninfo_to_dict

FETCH_SIZE = 7


class DriverError(Exception):
    """Holds the text that the driver shows. `sqlstate` is empty if the driver made the error."""

    def __init__(self, sqlstate, message):
        super().__init__(message)
        self.sqlstate = sqlstate or ""


def first_column(rows):
    return [str(row[0]) for row in rows]


def copy_data(values):
    return "".join(f"{value}\n" for value in values).encode()


def pg8000_login(dsn):
    login = conninfo_to_dict(dsn)
    return {"database": login.pop("dbname"), "port": int(login.pop("port")), **login}


class DbApiClient:
    def __init__(self, dsn):
        self.connection = self.connect(dsn)
        self.connection.autocommit = True

    @contextmanager
    def errors(self):
        try:
            yield
        except self.error as error:
            raise DriverError(self.sqlstate(error), str(error)) from error

    def execute(self, sql, *parameters):
        with self.errors():
            cursor = self.connection.cursor()
            cursor.execute(sql.replace("$1", "%s"), parameters)
            return first_column(cursor.fetchall()) if cursor.description else []

    def execute_many(self, sql, values):
        with self.errors():
            rows = [(value,) for value in values]
            self.connection.cursor().executemany(sql.replace("$1", "%s"), rows)

    def stream(self, sql):
        with self.errors(), self.connection.cursor("stream") as cursor:
            cursor.itersize = FETCH_SIZE
            cursor.execute(sql)
            return first_column(cursor)

    def begin(self):
        self.connection.autocommit = False

    def commit(self):
        self._end(self.connection.commit)

    def rollback(self):
        self._end(self.connection.rollback)

    def _end(self, call):
        try:
            with self.errors():
                call()
        finally:
            self.connection.autocommit = True

    def close(self):
        with suppress(self.error):
            self.connection.close()


class Psycopg(DbApiClient):
    connect = staticmethod(psycopg.connect)
    error = psycopg.Error

    def sqlstate(self, error):
        return error.sqlstate

    def copy_in(self, table, values):
        with self.errors(), self.connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
            copy.write(copy_data(values))

    def copy_out(self, table):
        with self.errors(), self.connection.cursor().copy(f"COPY {table} TO STDOUT") as copy:
            return first_column(copy.rows())


class Psycopg2(DbApiClient):
    connect = staticmethod(psycopg2.connect)
    error = psycopg2.Error

    def sqlstate(self, error):
        return error.pgcode

    def copy_in(self, table, values):
        with self.errors():
            self.connection.cursor().copy_from(io.BytesIO(copy_data(values)), table)

    def copy_out(self, table):
        output = io.StringIO()
        with self.errors():
            self.connection.cursor().copy_to(output, table)
        return output.getvalue().split()


class Pg8000(DbApiClient):
    error = pg8000.dbapi.Error

    def connect(self, dsn):
        return pg8000.dbapi.connect(**pg8000_login(dsn))

    def sqlstate(self, error):
        fields = error.args[0]
        return fields["C"] if isinstance(fields, dict) else ""

    def stream(self, sql):
        """pg8000 has no cursor of its own on the server, so its users declare one."""
        self.execute(f"DECLARE stream CURSOR FOR {sql}")
        values = []
        while page := self.execute(f"FETCH {FETCH_SIZE} FROM stream"):
            values += page
        self.execute("CLOSE stream")
        return values

    def copy_in(self, table, values):
        with self.errors():
            data = io.BytesIO(copy_data(values))
            self.connection.cursor().execute(f"COPY {table} FROM STDIN", stream=data)

    def copy_out(self, table):
        output = io.StringIO()
        with self.errors():
            self.connection.cursor().execute(f"COPY {table} TO STDOUT", stream=output)
        return output.getvalue().split()


class Asyncpg:
    def __init__(self, dsn):
        self.loop = asyncio.new_event_loop()
        self.connection = self._wait(asyncpg.connect(dsn))

    def _wait(self, call):
        try:
            return self.loop.run_until_complete(call)
        except asyncpg.PostgresError as error:
            raise DriverError(error.sqlstate, str(error)) from error

    def execute(self, sql, *parameters):
        return first_column(self._wait(self.connection.fetch(sql, *parameters)))

    def execute_many(self, sql, values):
        self._wait(self.connection.executemany(sql, [(value,) for value in values]))

    def stream(self, sql):
        async def read():
            return [row async for row in self.connection.cursor(sql, prefetch=FETCH_SIZE)]

        return first_column(self._wait(read()))

    def copy_in(self, table, values):
        self._wait(self.connection.copy_records_to_table(table, records=[(v,) for v in values]))

    def copy_out(self, table):
        output = io.BytesIO()
        self._wait(self.connection.copy_from_table(table, output=output))
        return output.getvalue().decode().split()

    def begin(self):
        self.transaction = self.connection.transaction()
        self._wait(self.transaction.start())

    def commit(self):
        self._wait(self.transaction.commit())

    def rollback(self):
        self._wait(self.transaction.rollback())

    def close(self):
        self._wait(self.connection.close())
        self.loop.close()
