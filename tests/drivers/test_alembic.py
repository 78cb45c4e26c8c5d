"""Alembic under the shipped migration policy."""

import pytest
from alembic import command
from alembic.config import Config
from drivers.bridged_clients import HERE
from drivers.rules import VALID_INDEX
from sqlalchemy import make_url
from sqlalchemy.exc import IntegrityError

from support.journal import watch
from support.recipes import recipe


@pytest.mark.parametrize("dialect", ["postgresql+psycopg", "postgresql+psycopg2"])
def test_migrations_run_up_and_down_and_a_failed_one_keeps_nothing(db, guard, dialect):
    watch(db)
    proxy = guard(recipe("Migrations", destructive="allow"))
    config = Config(attributes={"url": make_url(proxy.dsn).set(drivername=dialect)})
    config.set_main_option("script_location", str(HERE / "alembic_project"))

    with pytest.raises(IntegrityError, match="contains null values"):
        command.upgrade(config, "broken")
    assert db.column("TABLE alembic_version") == ["indexed"]
    assert db.rows("SELECT * FROM items ORDER BY id") == [(1, "bolt", None), (2, "nut", None)]
    assert db.value(VALID_INDEX, ["items_name"])

    command.downgrade(config, "base")
    assert db.column("TABLE alembic_version") == []
    assert db.value("SELECT to_regclass('items')") is None
    assert proxy.metric("pgguard_refusals_total") == 0
