"""A login is refused while its role can read a masked column by any route."""

import re

import psycopg
import pytest

from support.masking import KEYS, TOKEN, Shop

ROUTES = [
    "GRANT SELECT ON customers TO {role}",
    "GRANT SELECT (email) ON customers TO {role}",
    "GRANT SELECT (born) ON customers TO PUBLIC",
    "GRANT TRIGGER ON customers TO {role}",
    "GRANT SELECT ON customers TO {group}; GRANT {group} TO {role}; ALTER ROLE {role} NOINHERIT",
    "GRANT pg_read_all_data TO {role}",
    "ALTER ROLE {role} SUPERUSER",
    "ALTER TABLE leads OWNER TO {role}",
    "CREATE VIEW v1 AS SELECT upper(email) FROM customers; GRANT SELECT ON v1 TO {role}",
    "CREATE VIEW v2 AS SELECT id, to_json(c) FROM customers c; GRANT SELECT ON v2 TO {role}",
    "CREATE MATERIALIZED VIEW v3 AS TABLE v1; GRANT SELECT ON v3 TO {role}",
    "CREATE TABLE child () INHERITS (leads); GRANT SELECT ON child TO {role}",
    "CREATE TABLE parent (email text); ALTER TABLE leads INHERIT parent; "
    "GRANT SELECT ON parent TO {role}",
]


def test_each_route_is_refused_with_the_sql_that_mends_it(shop, proxy):
    group = shop.db.create_role()
    for route in ROUTES:
        shop.db.execute(route.format(role=shop.role, group=group))
        with pytest.raises(psycopg.OperationalError, match="masked_column") as refused:
            proxy.connect(shop.role)
        shop.db.execute(re.search(r"at the least: (.*;)", str(refused.value))[1])
        agent = proxy.connect(shop.role)
        assert TOKEN.fullmatch(
            agent.execute("SELECT email FROM customers ORDER BY id").fetchone()[0]
        )


def test_a_view_of_other_columns_is_no_route(shop, proxy):
    shop.db.execute(
        f"CREATE VIEW v AS SELECT name FROM customers; GRANT SELECT ON v TO {shop.role}"
    )
    assert "nothing to grant" in shop.script()
    assert proxy.connect(shop.role).execute("SELECT count(*) FROM v").fetchone() == (5,)


def test_a_reload_that_masks_more_makes_sessions_log_in_again(shop, guard):
    proxy = guard()
    agent = shop.client(proxy)
    agent.each("SELECT email FROM customers")
    proxy.reload(**KEYS)
    reply = agent.sql("SELECT email FROM customers")
    assert (reply.rows, reply.closed, reply.sqlstate) == ([], True, "42501")


def test_observe_mode_changes_nothing(shop, guard):
    agent = shop.client(guard(**KEYS, mode="observe"))
    assert agent.sql("SELECT email FROM customers WHERE id = 2").value == "secret-bob@x.org"


def test_a_wide_pattern_leaves_other_tables_alone(db, guard, tmp_path):
    keys = {"mask": ["*.*.phone"], "mask_lookup": []}
    shop = Shop(db, tmp_path).install(**keys)
    agent = shop.client(guard(**{**KEYS, **keys}))
    assert agent.sql("SELECT upper(email) FROM contacts WHERE id = 1").value == "OPEN@X.ORG"
    assert agent.sql("SELECT upper(phone) FROM customers").error.rule == "masked_column"
