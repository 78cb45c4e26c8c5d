import pytest
from click.testing import CliRunner

from pgguard.cli.main import main
from support.journal import Journaled, watch

SHOP = """
    DROP TABLE orders;
    CREATE TABLE customers (id int PRIMARY KEY, name text, email text UNIQUE, updated_at int);
    CREATE TABLE orders (
        id int PRIMARY KEY, customer int REFERENCES customers ON DELETE CASCADE, total numeric
    );
    INSERT INTO customers VALUES (1, 'Ann', 'a@x', 0), (2, 'Bo', 'b@x', 0), (3, 'Cy', 'c@x', 0);
    INSERT INTO orders SELECT n, 1 + n % 2, 10 * n FROM generate_series(1, 6) AS n
"""


@pytest.fixture
def agent(db):
    """A journaled client in a small shop, all of whose tables are watched."""
    db.execute(SHOP)
    watch(db)
    return Journaled(db.connect())


@pytest.fixture
def shop(db):
    """Gives what the shop holds."""
    return lambda: [db.rows(f"TABLE {name} ORDER BY id") for name in ("customers", "orders")]


@pytest.fixture
def cli(db):
    """Runs a command on the database, as the superuser unless told otherwise."""

    def run(*arguments, user="postgres"):
        words = [*arguments, "--dsn", db.dsn_for(user)]
        return CliRunner().invoke(main, words, catch_exceptions=False)

    return run
