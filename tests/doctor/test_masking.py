"""What `policy grants` prints for `mask`, and what `doctor` finds."""

import json

import psycopg
import pytest

from support.masking import KEYS, ROWS, TABLES, TOKEN, Shop


@pytest.fixture
def shop(db, tmp_path):
    return Shop(db, tmp_path)


def findings(shop, **keys):
    login = ["--dsn", shop.db.dsn_for(shop.role), "--policy", shop.policy]
    found = json.loads(shop.command("doctor", "--json", *login, **keys).stdout)["findings"]
    return {each["id"]: each["objects"] for each in found if "mask" in str(each).lower()}


def is_denied(shop, sql):
    try:
        shop.db.connect(shop.role).execute(sql)
    except psycopg.errors.InsufficientPrivilege:
        return True
    return False


def test_the_script_takes_only_the_masked_columns_and_can_be_repeated(shop):
    shop.install()
    assert is_denied(shop, "SELECT email FROM customers")
    assert is_denied(shop, "UPDATE customers SET email = 'x'")
    assert not is_denied(shop, "SELECT id, name, ctid FROM customers FOR UPDATE")
    assert not is_denied(shop, "INSERT INTO customers (email) VALUES ('x'); DELETE FROM customers")
    assert "There is nothing to grant" in shop.script()
    assert findings(shop).keys() == {"masked_without_key", "mask_suggested"}


def test_what_came_through_a_group_is_given_back_without_the_masked_columns(shop):
    group, shop.role = shop.role, shop.db.create_role(f"IN ROLE {shop.role}")
    shop.db.execute("CREATE VIEW v AS TABLE customers; GRANT SELECT ON v TO " + group)
    assert "the role loses them: public.v" in shop.script()
    shop.install()
    assert is_denied(shop, "SELECT email FROM customers")
    assert is_denied(shop, "SELECT FROM v")
    assert not is_denied(shop, "SELECT name FROM customers; TABLE sales")
    assert shop.db.connect(group).execute("SELECT email FROM customers").rowcount == 4


def test_an_owner_who_is_no_superuser_can_run_it(db, guard, tmp_path):
    owner = db.create_role("CREATEROLE")
    db.execute(
        f"GRANT CREATE ON DATABASE {db.name} TO {owner}; GRANT ALL ON SCHEMA public TO {owner}"
    )
    shop = Shop(db, tmp_path, f"SET ROLE {owner}; {TABLES}; {ROWS}; RESET ROLE")
    db.execute(f"GRANT {shop.role} TO {owner} WITH ADMIN OPTION")
    for lookup in ([], KEYS["mask_lookup"]):
        db.connect(owner).execute(shop.script(mask_lookup=lookup))
    agent = shop.client(guard(**KEYS))
    assert TOKEN.fullmatch(
        agent.sql("SELECT email FROM customers WHERE email = 'secret-bob@x.org'").value
    )
    db.execute(f"DROP OWNED BY pgguard_mask_{shop.role}; DROP ROLE pgguard_mask_{shop.role}")


def test_taking_a_key_out_of_the_profile_takes_its_functions_away(shop):
    shop.install()
    assert "masking_outdated" in findings(shop, mask_lookup=[])
    shop.install(mask_lookup=[])
    count = "SELECT count(*) FROM pg_proc WHERE proname LIKE %s"
    assert shop.db.value(count, ["customers%find"]) == 0
    shop.install(mask=[], mask_lookup=[])
    assert shop.db.value(count, ["customers%"]) == 0


def test_a_pattern_that_matches_nothing_or_a_key_is_reported(shop):
    keys = {
        "mask": ["public.customers.emial", "public.contacts.*", "public.customers.born"],
        "mask_lookup": ["public.customers.born", "other.*.*"],
    }
    script = shop.script(**keys)
    assert "may be misspelt: public.customers.emial, other.*.*." in script
    assert "ORMs cannot find or save their rows: public.contacts.id." in script
    found = findings(shop, **keys)
    assert found["mask_matches_nothing"] == ["other.*.*", "public.customers.emial"]
    assert found["masked_primary_key"] == ["public.contacts.id"]
    assert found["lookup_impossible"] == ["public.customers.born"]
    assert found["masked_column_readable"] == [
        "public.contacts (id, email)",
        "public.customers (born)",
    ]


def test_doctor_finds_views_functions_and_triggers_that_leak(shop):
    shop.install().db.execute(f"""
        CREATE VIEW v AS SELECT email FROM customers; GRANT SELECT ON v TO {shop.role};
        CREATE FUNCTION tell() RETURNS text SECURITY DEFINER LANGUAGE sql
            AS 'SELECT max(email) FROM customers';
        CREATE FUNCTION total() RETURNS bigint SECURITY DEFINER LANGUAGE sql
            AS 'SELECT sum(total) FROM sales';
        CREATE FUNCTION log() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN INSERT INTO contacts VALUES (9, to_json(OLD)); RETURN NULL; END';
        CREATE TRIGGER logged AFTER DELETE ON customers FOR EACH ROW EXECUTE FUNCTION log()
    """)
    found = findings(shop)
    assert found["masked_column_in_view"] == ["public.v"]
    assert found["masked_column_in_function"] == ["public.tell()"]
    assert found["masked_column_in_trigger"] == ["logged on public.customers"]


def test_doctor_suggests_columns_by_name_and_type(shop):
    shop.db.execute(
        'ALTER TABLE sales ADD "cardNumber" text, ADD wants_email bool, ADD emails_sent int'
    )
    assert findings(shop, mask=[], mask_lookup=[])["mask_suggested"] == [
        *["public.contacts.email", "public.customers.email", "public.customers.phone"],
        *["public.customers.salary", "public.leads.email", "public.sales.cardNumber"],
    ]


def test_row_security_by_current_user_gives_fixed_values_and_no_lookup(shop, guard):
    shop.db.execute(
        f"ALTER POLICY own ON customers USING (id < 3 AND current_user = '{shop.role}')"
    )
    assert "write session_user in its policies" in shop.script()
    agent = shop.install().client(guard(**KEYS))
    assert agent.sql("SELECT email FROM customers").rows == [("[masked]",)] * 2
    assert agent.sql("SELECT id FROM customers WHERE email = 'x'").error.rule == "masked_column"
