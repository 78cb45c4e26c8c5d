from contextlib import suppress

import pytest
from psycopg.errors import InsufficientPrivilege

TABLES = ["pgguard.markers", "pgguard.digest_markers", "pgguard.latest_digests"]


def contents(db):
    return [db.rows(f"TABLE {table}") for table in [*TABLES, "pgguard.ledger_version"]]


def test_a_role_sees_nothing_of_another_roles_markers(db, client):
    client().commit("k", "d", receipt="private")
    other = client(db.create_role("IN ROLE agent"))
    other.execute("SET ROLE agent")
    assert other.outcome("k") == ("not_found", None)
    other.commit("k", "d", receipt="its own")
    assert client().outcome("k") == ("committed", "private")


@pytest.mark.parametrize("route", ["direct", "proxy"])
@pytest.mark.parametrize("attributes", ["", "IN ROLE pg_read_all_data, pg_write_all_data"])
def test_an_agent_cannot_read_change_or_delete_markers(request, db, client, route, attributes):
    role = db.create_role(attributes)
    client(role).commit("k", "d")
    client().commit("k", "d")
    before = contents(db)
    endpoint = db if route == "direct" else request.getfixturevalue("guard")()
    connection = endpoint.connect(role)
    for table in TABLES:
        for statement in [
            f"TABLE {table}",
            f"UPDATE {table} SET holder = ''",
            f"DELETE FROM {table}",
        ]:
            with suppress(InsufficientPrivilege), connection.transaction():
                assert connection.execute(statement).rowcount == 0
    for statement in [
        "INSERT INTO pgguard.markers VALUES ('agent', 'forged', 'f', '', now())",
        "INSERT INTO pgguard.ledger_version VALUES (2)",
        "TRUNCATE pgguard.markers",
        "DROP TABLE pgguard.markers CASCADE",
        "DROP FUNCTION pgguard.claim_key",
        "CREATE FUNCTION pgguard.claim(varchar, varchar) RETURNS int RETURN 1",
    ]:
        with pytest.raises(InsufficientPrivilege), connection.transaction():
            connection.execute(statement)
    assert contents(db) == before


def test_a_committed_marker_cannot_be_sealed_again(db, client):
    agent = client().commit("k", "d")
    before = contents(db)
    agent.begin()
    assert agent.claim("k")[0] == agent.claim_duplicate("d")[0] == "already_applied"
    assert not agent.seal("k", receipt="forged")
    agent.execute("COMMIT")
    assert contents(db) == before
    assert agent.seal(None, "d", receipt="later")
    assert db.column("SELECT receipt FROM pgguard.digest_markers ORDER BY 1") == [
        "later",
        "receipt",
    ]


def test_a_search_path_cannot_redirect_the_ledger(client):
    agent = client()
    agent.execute("""
        CREATE SCHEMA decoy;
        CREATE FUNCTION decoy.trip() RETURNS boolean LANGUAGE plpgsql
            AS 'BEGIN RAISE ''the ledger ran a decoy''; END';
        CREATE FUNCTION decoy.equal(text, text) RETURNS boolean RETURN decoy.trip();
        CREATE OPERATOR decoy.= (LEFTARG = text, RIGHTARG = text, FUNCTION = decoy.equal);
        CREATE FUNCTION decoy.octet_length(text) RETURNS int RETURN decoy.trip()::int;
        CREATE FUNCTION decoy.pg_advisory_xact_lock(bigint) RETURNS boolean RETURN decoy.trip();
        CREATE DOMAIN pg_temp.text AS pg_catalog.text CHECK (decoy.trip());
        CREATE TEMPORARY TABLE markers ();
        SET search_path = pg_temp, decoy, pg_catalog
    """)
    agent.commit("k", "d")
    assert agent.claim("k") == agent.claim_duplicate("d") == ("already_applied", "receipt")
    assert agent.outcome("k") == ("committed", "receipt")


def test_installing_undoes_default_and_later_grants(db):
    for objects in ("SCHEMAS", "TABLES", "FUNCTIONS"):
        db.execute(f"ALTER DEFAULT PRIVILEGES GRANT ALL ON {objects} TO agent WITH GRANT OPTION")
    query = """
        SELECT has_schema_privilege('agent', 'pgguard', 'CREATE')
            OR has_table_privilege('agent', 'pgguard.markers', 'DELETE, TRUNCATE, TRIGGER')
            OR has_any_column_privilege('agent', 'pgguard.markers', 'SELECT, UPDATE')
            OR has_function_privilege('agent', 'pgguard.lock_of(text)', 'EXECUTE')
    """
    db.install_ledger()
    assert not db.value(query)
    db.execute("GRANT SELECT (receipt) ON pgguard.markers TO PUBLIC")
    assert db.value(query)
    db.install_ledger()
    assert not db.value(query)
