"""Unmodified ORMs and tools, on a table with masked columns and row security."""

import json
import os
import sys
from datetime import date

import pytest
from drivers.bridged_clients import HERE, installed
from sqlalchemy import MetaData, create_engine, func, select
from sqlalchemy.ext.automap import automap_base
from sqlalchemy.orm import Session

from support import run
from support.masking import KEYS, REAL, TOKEN, Shop


@pytest.fixture
def shop(db, tmp_path):
    return Shop(db, tmp_path).install()


@pytest.fixture
def proxy(shop, guard):
    return guard(**{**KEYS, "autocommit_writes": "refuse"})


def masked_values(shop):
    return [row[3:] for row in shop.customers()]


def test_django_loads_looks_up_saves_and_inserts(shop, proxy):
    before = masked_values(shop)
    settings = {
        "DJANGO_SETTINGS_MODULE": "settings",
        "PGHOST": proxy.host,
        "PGPORT": str(proxy.port),
        "PGDATABASE": shop.db.name,
        "PGUSER": shop.role,
        "PGPASSWORD": shop.db.server.password(shop.role),
    }
    folder = HERE / "django_project"
    done = run(sys.executable, "masked_rows.py", cwd=folder, env=os.environ | settings)
    assert done.returncode == 0, done.stderr
    loaded, is_new, sales, email, cloning = json.loads(done.stdout)
    assert (loaded, is_new, sales) == (4, False, 2)
    assert TOKEN.fullmatch(email)
    assert "a mask is never stored" in cloning
    assert masked_values(shop) == [
        *before,
        ("new@x.org", None, date(2001, 1, 1), None),
        *[(f"{n}@x.org", None, None, None) for n in range(2)],
    ]
    assert [row[2] for row in shop.customers()[:5]] == ["Ann!", "Bob!", "Cy!", "Di!", "Ed"]


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_sqlalchemy_reflects_loads_looks_up_saves_and_inserts(shop, proxy, driver):
    before = masked_values(shop)
    engine = create_engine(proxy.dsn_for(shop.role).replace("postgresql:", f"postgresql+{driver}:"))
    shop.db.cleanup.callback(engine.dispose)
    base = automap_base(metadata=MetaData())
    base.prepare(autoload_with=engine)
    customers = base.classes.customers
    with Session(engine) as session, session.begin():
        assert session.query(customers).count() == 4
        bob = session.scalars(select(customers).filter_by(email="secret-bob@x.org")).one()
        assert TOKEN.fullmatch(bob.email)
        bob.name = "Robert"
        session.add_all([customers(name="New", email=f"{n}@x.org", salary=n) for n in range(2)])
        sought = customers.email.in_(["0@x.org", "secret-ann@x.org"])
        assert session.scalar(select(func.count()).where(sought)) == 3
    assert masked_values(shop) == [*before, *[(f"{n}@x.org", None, None, n) for n in range(2)]]
    assert shop.customers()[1][2] == "Robert"


def test_langchains_toolkit_describes_and_queries(shop, proxy):
    url = proxy.dsn_for(shop.role).replace("postgresql:", "postgresql+psycopg2:", 1)
    queries = ["SELECT * FROM customers", "SELECT name FROM customers WHERE email LIKE 'a%'"]
    python = installed("langchain/bin/python")
    done = run(python, "-I", HERE / "langchain_toolkit.py", url, "customers", *queries, env={})
    assert done.returncode == 0, done.stderr
    _, schema, rows, refusal = json.loads(done.stdout)
    assert "CREATE TABLE customers" in schema
    assert len(TOKEN.findall(schema)) == 5
    assert len(TOKEN.findall(rows)) == 6
    assert "pgguard[masked_column]" in refusal
    assert not REAL.search(done.stdout.encode())
