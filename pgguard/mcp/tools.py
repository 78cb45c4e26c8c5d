"""What each tool does. They block, and each call has a connection of its own."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Final

import psycopg

from pgguard.client.answers import Failure
from pgguard.client.client import Client
from pgguard.client.connection import Connection, UnguardedError
from pgguard.client.job import Statement
from pgguard.mcp import arguments, results, schema
from pgguard.mcp.arguments import BadCallError, job_of, read_arguments, read_of
from pgguard.mcp.results import MAX_ROWS, Result
from pgguard.policy.decide.limits import LIMITS_STATUS

# Through a cursor, the server stops at the rows that can be shown, and no limit on rows is broken.
_DECLARE: Final = "DECLARE pgguard_query NO SCROLL CURSOR FOR "
_FETCH: Final = f"FETCH {MAX_ROWS + 1} FROM pgguard_query"

Given = dict[str, Any]


class Tools:
    def __init__(self, client: Client) -> None:
        self.client = client

    def call(self, name: str, given: Given) -> Result:
        tools: dict[str, Callable[[Given], Result]] = {
            "schema": self._schema,
            "query": self._query,
            "preview": self._preview,
            "commit": self._commit,
            "status": self._status,
            "withdraw": self._withdraw,
        }
        try:
            if name not in tools:
                raise BadCallError(f"There is no such tool. The tools are {', '.join(tools)}.")
            return tools[name](given)
        except BadCallError as error:
            return results.of_failure(Failure(f"{error} Nothing was changed."))
        except UnguardedError as error:
            message = f"This server's DSN is unguarded: {error}. Stop, and tell the user."
            return results.of_failure(Failure(message))
        except psycopg.Error as error:
            return results.of_failure(Failure.of(error))

    @contextmanager
    def _connect(self) -> Iterator[Connection]:
        with self.client.connect() as connection:
            connection.require_proxy()
            yield connection

    def _schema(self, given: Given) -> Result:
        pattern = read_arguments(given, arguments.SchemaArguments).pattern
        with self._connect() as connection:
            limits = connection.info.parameter_status(LIMITS_STATUS) or "{}"
            return schema.describe(connection, pattern, json.loads(limits))

    def _query(self, given: Given) -> Result:
        statement, facts = read_of(read_arguments(given, arguments.Sql))
        prefix = "" if facts.command in ("EXPLAIN", "SHOW", "FETCH", "DECLARE") else _DECLARE
        with self._connect() as connection, connection.reading():
            try:
                sent = replace(statement, sql=prefix + statement.sql)
                rows = connection.execute(sent, results.allowance())
                if prefix:
                    rows = connection.execute(Statement(_FETCH), results.allowance())
            except psycopg.Error as error:
                failure = Failure.of(error, 0)
                position = failure.position and max(failure.position - len(prefix), 1)
                return results.of_failure(replace(failure, statement=None, position=position))
        return results.of_rows(rows)

    def _preview(self, given: Given) -> Result:
        job = job_of(read_arguments(given, arguments.PreviewArguments).statements)
        # A profile may refuse work with no key. This one is never stored.
        job = replace(job, key=f"preview:{job.digest}")
        return results.of_preview(self.client.preview(job, results.allowance()))

    def _commit(self, given: Given) -> Result:
        asked = read_arguments(given, arguments.CommitArguments)
        job = job_of(asked.statements, asked.key, asked.reason)
        return results.of_commit(self.client.commit(job, results.allowance()))

    def _status(self, given: Given) -> Result:
        """One look. The server does the waiting, which then holds no thread or connection."""
        asked = read_arguments(given, arguments.StatusArguments)
        if (asked.key is None) == (asked.request is None):
            raise BadCallError("Give either key or request.")
        with self._connect() as connection:
            if asked.key is not None:
                return results.of_key(asked.key, connection.key_status(asked.key))
            return _request(connection, asked.request or "")

    def _withdraw(self, given: Given) -> Result:
        request = read_arguments(given, arguments.WithdrawArguments).request
        with self._connect() as connection:
            connection.withdraw(request)
            return _request(connection, request)


def _request(connection: Connection, request: str) -> Result:
    found = connection.request_status(request)
    if found is None:
        raise BadCallError("You have no such request. Use the id that commit gave, as apr_...")
    return results.of_request(found)
