"""Django's ORM, and its migrations under the shipped migration policy."""

import os
import sys

from drivers.bridged_clients import HERE
from drivers.rules import VALID_INDEX

from support import run
from support.journal import watch
from support.recipes import recipe


def python(proxy, *arguments):
    settings = {
        "DJANGO_SETTINGS_MODULE": "settings",
        "PGHOST": proxy.host,
        "PGPORT": str(proxy.port),
        "PGDATABASE": proxy.db.name,
        "PGUSER": proxy.db.user,
        "PGPASSWORD": proxy.db.password,
    }
    done = run(sys.executable, *arguments, cwd=HERE / "django_project", env=os.environ | settings)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_atomic_blocks_nest_and_careless_writes_are_refused(db, guard):
    rows, lone_write, swallowed_error = python(guard(), "nested_blocks.py").splitlines()
    assert rows == "[1, 3]"
    assert lone_write.startswith("pgguard[write_outside_transaction]")
    assert swallowed_error.startswith("pgguard[nothing_committed]")
    assert db.ids() == [1, 3]


def test_migrations_run_up_and_down_with_a_concurrent_index(db, guard):
    watch(db)
    proxy = guard(recipe("Migrations", destructive="allow"))
    applied = "SELECT name FROM django_migrations WHERE app = 'shop' ORDER BY 1"

    python(proxy, "-m", "django", "migrate")
    assert db.column(applied) == ["0001_created", "0002_indexed"]
    assert db.column("SELECT name FROM shop_item ORDER BY 1") == ["bolt", "nut"]
    assert db.value(VALID_INDEX, ["item_name"])
    assert "add_item" in db.column("SELECT codename FROM auth_permission")

    python(proxy, "-m", "django", "migrate", "shop", "zero")
    assert db.column(applied) == []
    assert db.value("SELECT to_regclass('shop_item')") is None
    assert proxy.metric("pgguard_refusals_total") == 0
