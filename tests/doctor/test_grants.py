"""`policy grants` narrows a role to its profile, and leaves the rest of its work as it was."""

import pytest

from support.wire import dial

EVENTS = """
    CREATE TABLE help.events (tenant text, id int, secret text) PARTITION BY LIST (id);
    CREATE TABLE help.events_all PARTITION OF help.events DEFAULT;
    INSERT INTO help.events VALUES ('ours', 1, 's'), ('theirs', 2, 's');
    ALTER TABLE help.events ENABLE ROW LEVEL SECURITY
"""


@pytest.fixture
def group(db):
    """It may use `help`, and do anything to two of its tables."""
    name = db.create_role()
    db.execute(f"""
        CREATE SCHEMA help;
        CREATE TABLE help.notes (id serial, body text);
        CREATE TABLE help.salaries (amount int);
        CREATE TABLE help.customers (id serial, name text);
        GRANT USAGE ON SCHEMA help TO {name};
        GRANT ALL ON help.notes, help.notes_id_seq, help.salaries TO {name}
    """)
    return name


@pytest.fixture
def member(db, group):
    return db.create_role(f"IN ROLE {group}")


def denied(client, *statements):
    return [client.sql(sql).sqlstate for sql in statements] == ["42501"] * len(statements)


def test_it_reaches_through_memberships_and_spares_other_roles(db, grants, group, member):
    db.execute(f"GRANT SELECT (id) ON help.customers TO {group}; GRANT SELECT ON t TO PUBLIC")
    keys = {"tables": ["help.notes", "help.customers"], "write_tables": ["help.notes"]}
    db.execute(grants(member, **keys))
    client = dial(db, member)
    client.each("INSERT INTO help.notes (body) VALUES ('')", "SELECT id FROM help.customers")
    assert denied(client, "TABLE help.salaries", "TABLE help.customers", "TRUNCATE help.notes")
    dial(db, group).each("TABLE help.salaries")
    client.each("TABLE t")
    db.execute(grants(member, "--revoke-public", **keys))
    assert denied(client, "TABLE t")


def test_only_widen_grants_what_the_role_lacks_and_never_on_a_child(db, grants, member):
    db.execute(f"""
        {EVENTS}; CREATE POLICY own ON help.events USING (tenant = 'ours');
        GRANT SELECT (tenant, id) ON help.events TO {member};
        CREATE TABLE help.old_customers () INHERITS (help.customers);
        CREATE SCHEMA shut; CREATE TABLE shut.logs ()
    """)
    client = dial(db, member)
    closed = ["TABLE help.events_all", "SELECT secret FROM help.events", "TABLE help.old_customers"]
    lacking = ["INSERT INTO help.customers (name) VALUES ('')", "TABLE shut.logs"]
    script = grants(member, tables=["help.*", "shut.*"])
    assert "only --widen changes: help.customers" in script
    db.execute(script)
    assert denied(client, *closed, *lacking)
    db.execute(grants(member, "--widen", tables=["help.*", "shut.*"]))
    client.each(*lacking)
    assert denied(client, *closed)
    assert client.sql("SELECT tenant FROM help.events").rows == [("ours",)]


def test_a_partition_is_not_given_back_with_the_rest(db, grants, group, member):
    db.execute(f"{EVENTS}; GRANT pg_read_all_data TO {member}")
    db.execute(grants(member, tables=["help.events*"]))
    client = dial(db, member)
    client.each("TABLE help.events")
    assert denied(client, "TABLE help.events_all", "TABLE help.notes")


@pytest.mark.parametrize(
    "limit",
    [
        "CREATE POLICY own ON help.events AS RESTRICTIVE TO {tenants} USING (tenant = 'ours')",
        """CREATE POLICY own ON help.events AS RESTRICTIVE
            USING (tenant = 'ours' OR NOT pg_has_role('{tenants}', 'MEMBER'))""",
        """CREATE FUNCTION is_tenant() RETURNS bool RETURN pg_has_role('{tenants}', 'MEMBER');
        CREATE POLICY own ON help.events AS RESTRICTIVE
            USING (tenant = 'ours' OR NOT is_tenant())""",
    ],
    ids=["named", "tested", "tested by a function"],
)
def test_a_membership_that_limits_rows_stays(db, grants, group, member, limit):
    tenants = db.create_role(f"ROLE {group}")
    db.execute(f"""
        {EVENTS}; GRANT SELECT ON help.events TO {group};
        CREATE POLICY everyone ON help.events USING (true); {limit.format(tenants=tenants)}
    """)
    script = grants(member, tables=["help.events"])
    db.execute(script)
    assert dial(db, member).sql("SELECT tenant FROM help.events").rows == [("ours",)]
    assert f"The membership of {group} stays" in script


def test_a_membership_that_limits_rows_in_another_database_stays(db, new_db, grants, group, member):
    other = new_db()
    other.execute(f"CREATE POLICY own ON t AS RESTRICTIVE TO {group} USING (id = 1)")
    db.execute(grants(member, tables=["help.notes"]))
    assert db.value("SELECT pg_has_role(%s, %s, 'USAGE')", [member, group])


def test_the_role_keeps_the_operators_that_its_group_let_it_see(db, grants, group, member):
    db.execute(f"""
        CREATE SCHEMA extensions; CREATE EXTENSION citext SCHEMA extensions;
        GRANT USAGE ON SCHEMA extensions TO {group};
        ALTER DATABASE {db.name} SET search_path = help, extensions;
        ALTER TABLE help.notes ALTER body TYPE extensions.citext;
        INSERT INTO help.notes (body) VALUES ('Ann')
    """)
    db.execute(grants(member, tables=["help.notes"]))
    client = dial(db, member)
    assert denied(client, "TABLE salaries")
    assert client.sql("SELECT count(*) FROM notes WHERE body = 'ann'").value == "1"


def test_it_says_what_it_cannot_revoke_and_what_a_revoke_will_break(db, grants, group):
    role = db.create_role()
    db.execute(f"""
        GRANT SELECT ON help.salaries TO {group} WITH GRANT OPTION;
        SET ROLE {group}; GRANT SELECT ON help.salaries TO {role}; RESET ROLE;
        GRANT SELECT ON help.notes TO {role};
        CREATE POLICY paid ON help.notes USING (EXISTS (TABLE help.salaries))
    """)
    script = grants(role, tables=["help.notes"])
    assert "must be run as that role: help.salaries." in script
    assert "fail once the role cannot read it: help.notes." in script
