"""What an install would add to a publication. A subscriber that lacks it stops altogether."""

from typing import Any, Final, NamedTuple

from psycopg import Connection

from pgguard.schema.errors import LedgerError

PUBLISHED: Final = """
    SELECT pubname, c.oid::regclass::text, attname, format_type(atttypid, atttypmod)
    FROM pg_publication_tables
    JOIN pg_class AS c ON (relnamespace, relname) = (to_regnamespace('pgguard'), tablename)
    JOIN pg_attribute ON attrelid = c.oid AND attnum > 0 AND NOT attisdropped
    WHERE schemaname = 'pgguard'
"""


class Column(NamedTuple):
    publication: str
    table: str
    name: str
    type: str


def published(connection: Connection[Any]) -> set[Column]:
    """The ledger's columns, once for each publication that holds their table."""
    return {Column(*row) for row in connection.execute(PUBLISHED)}


def refuse_additions(before: set[Column], after: set[Column]) -> None:
    added = after - before
    if not added:
        return
    publications = ", ".join(sorted({f'"{column.publication}"' for column in added}))
    tables = ", ".join(sorted({column.table for column in added}))
    raise LedgerError(
        f"nothing was changed, because the install would create or alter tables that are published"
        f" by {publications}: {tables}.\n"
        "A subscriber that lacks one of these tables or columns stops replicating everything."
        " The safe order is:\n"
        "  1. Run `pgguard ledger install` on every subscriber, with this version of pgguard.\n"
        "  2. Run `pgguard ledger install --publish` here.\n"
        "  3. Run ALTER SUBSCRIPTION ... REFRESH PUBLICATION on every subscriber.\n"
        "The journal's row images and the text of approval requests will then reach subscribers."
        " To keep them here, publish only the application's tables or schemas instead."
    )
