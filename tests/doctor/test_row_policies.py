"""The restrictive row policies that `policy grants` prints, and the doctor's word on tenants."""

import psycopg
import pytest

from pgguard.doctor.examination import examine
from pgguard.policy.file.loading import load
from support import wire
from support.tenants import SCHEMA, grants

ROWS = "SELECT switch('app.tenant', '{}'), (SELECT string_agg(id::text, '' ORDER BY id) FROM notes)"
OWN = "tenant = current_setting('app.tenant', true)"
FUNCTION = "CREATE FUNCTION {}() RETURNS text STABLE LANGUAGE {};"
SETTING = "nullif(current_setting('app.tenant', true), '')"


@pytest.fixture
def proxy(db, guard):
    db.install_ledger()
    db.execute(f"{SCHEMA} INSERT INTO notes VALUES (3, 'all', 'public')")
    return guard(settings={"app.tenant": "acme"})


def findings(db, proxy, user="agent"):
    with psycopg.connect(db.dsn_for(user)) as connection:
        return {each.id: each for each in examine(connection, load(proxy.policy_file)).findings}


def seen(client, tenant):
    client.each("BEGIN")
    rows = client.sql(ROWS.format(tenant)).rows[0][1]
    client.each("ROLLBACK")
    return rows or ""


@pytest.mark.parametrize(
    ("policies", "honest"),
    [
        (f"CREATE POLICY a ON notes USING ({OWN} OR {SETTING} IS NULL)", "1"),
        (
            f"CREATE POLICY a ON notes TO agent USING ({OWN});"
            "CREATE POLICY b ON notes FOR SELECT USING (tenant = 'all')",
            "13",
        ),
        (
            "CREATE POLICY a ON notes USING (true);"
            f"CREATE POLICY b ON notes AS RESTRICTIVE USING ({OWN})",
            "1",
        ),
        (
            FUNCTION.format("inner_one", f"plpgsql AS $$BEGIN RETURN {SETTING}; END;$$")
            + FUNCTION.format("outer_one", "sql BEGIN ATOMIC SELECT inner_one(); END")
            + "CREATE POLICY a ON notes USING (tenant = (SELECT outer_one()))",
            "1",
        ),
    ],
)
def test_the_copy_shows_what_the_policies_did_and_nothing_else(db, proxy, policies, honest):
    db.execute(f"DROP POLICY own ON notes; {policies}")
    client = wire.dial(proxy)
    assert (seen(client, "acme"), "2" in seen(client, "globex")) == (honest, True)
    assert findings(db, proxy)["bare_setting_trusted"].grade == "critical"

    db.execute(grants(db, proxy.policy_file))
    assert seen(client, "acme") == honest
    assert "2" not in seen(client, "globex") + seen(client, "")
    client.each("BEGIN", "INSERT INTO notes VALUES (4, 'acme', '')", "COMMIT")
    tenancy = {"bare_setting_trusted", "row_policy_bypassed", "settings_unused"}
    assert not tenancy & findings(db, proxy).keys()
    assert "POLICY" not in grants(db, proxy.policy_file)


def test_set_role_sheds_nothing_and_the_groups_other_members_are_left_alone(db, proxy):
    bot, application = (db.create_role("IN ROLE agent") for _ in range(2))
    db.execute(grants(db, proxy.policy_file, bot))
    client = wire.dial(proxy, bot)
    client.each("SET ROLE agent")
    assert (seen(client, "acme"), seen(client, "globex")) == ("1", "")
    assert seen(wire.dial(db, application), "globex") == "2"


def test_a_changed_policy_is_copied_again(db, proxy):
    db.execute(grants(db, proxy.policy_file))
    db.execute(
        f"ALTER POLICY own ON notes USING ({OWN} OR tenant = current_setting('app.x', true))"
    )
    found = findings(db, proxy)
    assert found["row_policy_outdated"].objects == ["public.notes"]
    assert found["setting_not_pinned"].objects == ["app.x"]
    db.execute(grants(db, proxy.policy_file))
    assert "row_policy_outdated" not in findings(db, proxy)


def test_a_policy_that_cannot_be_copied_stays_critical_until_one_is_written(db, proxy):
    body = f"plpgsql AS $$DECLARE t text := {SETTING}; BEGIN RETURN t; END$$"
    db.execute(FUNCTION.format("mine", body) + "ALTER POLICY own ON notes USING (tenant = mine())")
    assert "cannot be copied" in grants(db, proxy.policy_file)
    by_hand = "AS RESTRICTIVE FOR {} USING (tenant = (SELECT pgguard.setting('app.tenant')))"
    db.execute(f"CREATE POLICY reads ON notes {by_hand.format('SELECT')}")
    assert "bare_setting_trusted" in findings(db, proxy)
    db.execute(f"CREATE POLICY everything ON notes {by_hand.format('ALL')}")
    assert "bare_setting_trusted" not in findings(db, proxy)


def test_the_ways_past_a_row_policy_are_named(db, proxy):
    for change in (
        "GRANT TRUNCATE ON notes TO agent",
        "REVOKE TRUNCATE ON notes FROM agent; ALTER TABLE notes DISABLE ROW LEVEL SECURITY",
    ):
        db.execute(change)
        assert findings(db, proxy)["row_policy_bypassed"].objects == ["public.notes"]
    db.execute("ALTER TABLE notes ENABLE ROW LEVEL SECURITY; CREATE VIEW every AS TABLE notes")
    assert findings(db, proxy)["row_policy_bypassed"].objects == ["public.every"]
    db.execute("DROP POLICY own ON notes")
    assert findings(db, proxy)["settings_unused"].objects == ["app.tenant"]
