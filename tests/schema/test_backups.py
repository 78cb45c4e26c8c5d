"""A pg_dump that worked before the install still works, and nobody sees or changes more for it."""

from contextlib import suppress

import psycopg
import pytest
from click.testing import CliRunner
from psycopg.errors import InsufficientPrivilege

from pgguard.cli.main import main
from support import program, psql, release, run
from support.approvals import Asker
from support.journal import Journaled, undo
from support.ledger import Client, claim_sql

SECRET = "73915"
VAULT = f"""
    CREATE TABLE vault (id int PRIMARY KEY, t int REFERENCES t ON DELETE CASCADE, pin int);
    INSERT INTO t VALUES (1); INSERT INTO vault VALUES (1, 1, {SECRET});
"""
HIDE = "ALTER TABLE vault ENABLE ROW LEVEL SECURITY"
TABLES = "SELECT 'pgguard.' || tablename FROM pg_tables WHERE schemaname = 'pgguard'"


def cli(db, *words, user="postgres"):
    return CliRunner().invoke(main, [*words, "--dsn", db.dsn_for(user)], catch_exceptions=False)


def install(db, *flags):
    result = cli(db, "ledger", "install", *flags)
    assert result.exit_code == 0, result.output
    return result


def watch(db):
    assert cli(db, "journal", "watch", "public.*").exit_code == 0


def dump(db, role, *flags):
    return run(program("pg_dump"), *flags, db.dsn_for(role))


def restore(db, role, dumped):
    assert (dumped.returncode, dumped.stderr) == (0, "")
    restored = psql(db.dsn_for(role), "-v", "ON_ERROR_STOP=1", input=dumped.stdout)
    assert restored.returncode == 0, restored.stderr


def owner(db):
    role = db.create_role("IN ROLE agent")
    db.execute(f"ALTER DATABASE {db.name} OWNER TO {role}")
    return role


def reader_of_all_data(db):
    return db.create_role("IN ROLE pg_read_all_data")


def grantee(db, attributes=""):
    role = db.create_role(attributes)
    for kind in ("TABLES", "SEQUENCES"):
        db.execute(f"GRANT SELECT ON ALL {kind} IN SCHEMA public TO {role}")
    return role


def sees_secret(db, role):
    connection, seen = db.connect(role), []
    for table in db.column(TABLES):
        with suppress(InsufficientPrivilege):
            seen += connection.execute(f"SELECT r::text FROM {table} AS r")
    return f",{SECRET})" in str(seen)


@pytest.fixture
def empty(db, new_db):
    """It is dropped first, since it comes to hold grants to the roles of `db`."""
    empty = new_db()
    empty.execute("DROP SCHEMA public CASCADE; CREATE SCHEMA public")
    empty.execute("GRANT USAGE ON SCHEMA public TO PUBLIC")
    return empty


@pytest.mark.parametrize("backup", [owner, reader_of_all_data, grantee])
def test_a_dump_that_worked_holds_a_ledger_that_works(db, empty, backup):
    role = backup(db)
    assert dump(db, role).returncode == 0
    install(db)
    watch(db)
    receipt = Journaled(db.connect()).commit(claim_sql("'k'"), "UPDATE accounts SET balance = 1")
    request = Asker(db.connect()).request()

    restore(empty, "postgres", dump(db, role))

    agent = Asker(empty.connect())
    assert Client(agent.connection).claim("k")[0] == "already_applied"
    assert agent.status(request) == ("pending", None)
    undo(empty, receipt["id"])
    assert empty.balances() == [500, 0]
    assert Journaled(empty.connect()).commit("INSERT INTO t VALUES (1)")["undoable"]
    with pytest.raises(InsufficientPrivilege):
        empty.connect(db.create_role("IN ROLE pg_write_all_data")).execute(
            "DELETE FROM pgguard.markers"
        )


def test_an_ordinary_role_can_restore_the_dump_and_own_the_ledger(db, empty):
    role = owner(db)
    empty.execute(f"ALTER DATABASE {empty.name} OWNER TO {role}")
    empty.execute(f"GRANT CREATE ON SCHEMA public TO {role}")
    install(db)
    db.connect().execute(claim_sql("'k'"))
    restore(empty, role, dump(db, role, "--no-owner", "--no-privileges"))
    assert cli(empty, "ledger", "install", user=role).exit_code == 0
    assert (
        empty.connect().execute("SELECT * FROM pgguard.outcome('k')").fetchone()[0] == "committed"
    )


def test_a_watched_table_dumped_alone_restores_but_for_its_trigger_which_watch_adds(db, empty):
    role = reader_of_all_data(db)
    install(db)
    watch(db)
    install(empty)
    db.execute("INSERT INTO t VALUES (7)")
    restored = psql(empty.admin_dsn, input=dump(db, role, "--table=t").stdout)
    creating, enabling = restored.stderr.splitlines()
    assert "function pgguard.journal_record_" in creating
    assert 'trigger "pgguard_journal"' in enabling
    assert empty.ids() == [7]
    watch(empty)
    assert Journaled(empty.connect()).commit("INSERT INTO t VALUES (1)")["undoable"]


@pytest.mark.parametrize("released", [release.FIRST, release.LAST], ids=["first", "last"])
def test_the_install_mends_the_dumps_that_a_release_broke(db, released):
    roles = [owner(db), reader_of_all_data(db), grantee(db)]
    released.pgguard("ledger", "install", "--dsn", db.admin_dsn, check=True)
    db.connect().execute("SELECT pgguard.claim('an old key', 'f')")
    assert dump(db, roles[1]).returncode == 1
    install(db)
    for role in roles:
        dumped = dump(db, role)
        assert (dumped.stderr, "an old key" in dumped.stdout) == ("", True)


def test_a_table_in_use_keeps_its_row_security_until_the_next_install(db):
    install(db)
    role = reader_of_all_data(db)
    working = db.connect()
    working.execute(claim_sql("'done'"))
    working.execute("BEGIN; " + claim_sql("'open'"))
    result = cli(db, "ledger", "install")
    assert (result.exit_code, "are using pgguard.markers," in result.stderr) == (1, True)
    working.execute("COMMIT")
    install(db)
    assert "\topen\t" in dump(db, role).stdout


def test_no_table_of_the_schema_can_be_changed_by_a_role_that_writes_all_data(db):
    install(db)
    db.execute("CREATE TABLE pgguard.later (id int GENERATED ALWAYS AS IDENTITY)")
    backup = grantee(db)
    install(db)
    assert "pgguard.later_id_seq" in dump(db, backup).stdout
    role = db.create_role("BYPASSRLS IN ROLE pg_read_all_data, pg_write_all_data")
    db.execute(f"ALTER DATABASE {db.name} OWNER TO {role}")
    db.execute(f"GRANT ALL ON ALL TABLES IN SCHEMA pgguard TO {role}")
    db.execute(f"ALTER ROLE {role} SET session_replication_role = replica")
    connection = db.connect(role)
    for table in db.column(TABLES):
        column = db.execute(f"TABLE {table}").description[0].name
        for statement in [
            f"INSERT INTO {table} DEFAULT VALUES",
            f"UPDATE {table} SET {column} = DEFAULT",
            f"WITH gone AS (DELETE FROM {table}) SELECT",
            f"TRUNCATE {table} CASCADE",
        ]:
            with pytest.raises(InsufficientPrivilege, match="Only the ledger's owner"):
                connection.execute(statement)


def test_a_role_that_writes_is_named_and_reads_the_ledger_only_on_request(db):
    assert 'pg_dump as "agent" cannot read the ledger' in install(db).stderr
    assert dump(db, "agent").returncode == 1
    stranger = db.create_role()
    refused = cli(db, "ledger", "install", "--backup-role", stranger)
    assert (refused.exit_code, stranger in refused.stderr) == (1, True)
    install(db, "--backup-role", "agent")
    assert install(db).stderr == ""
    assert dump(db, "agent").returncode == 0


def test_a_member_of_a_group_dumps_with_no_grant_of_its_own(db):
    member = db.create_role(f"IN ROLE {grantee(db)}")
    install(db)
    assert dump(db, member).returncode == 0
    db.execute(f"DROP ROLE {member}")


@pytest.mark.parametrize("barrier", [HIDE, "REVOKE SELECT ON vault FROM agent"])
def test_a_role_that_cannot_read_a_table_cannot_read_it_in_the_ledger(db, barrier):
    db.execute(VAULT + barrier)
    blind = [owner(db), "agent"]
    backup = db.create_role("BYPASSRLS IN ROLE pg_read_all_data")
    install(db)
    if barrier == HIDE:
        blind.append(reader_of_all_data(db))
    watch(db)
    Journaled(db.connect()).commit("DELETE FROM t")
    assert [role for role in [*blind, backup] if sees_secret(db, role)] == [backup]
    assert dump(db, backup).returncode == 0


def test_the_owner_of_tables_with_row_security_still_dumps(db):
    db.execute(f"{VAULT}{HIDE}; ALTER TABLE vault OWNER TO agent")
    role = owner(db)
    install(db)
    assert "COPY pgguard.markers" in dump(db, role).stdout


def test_where_a_backup_would_need_a_leak_the_install_changes_nothing(db):
    db.execute(f"{VAULT}{HIDE}; ALTER TABLE vault OWNER TO agent")
    backup, blind = owner(db), reader_of_all_data(db)
    refused = cli(db, "ledger", "install")
    assert refused.exit_code == 1
    assert all(words in refused.stderr for words in (backup, blind, "public.vault", "BYPASSRLS"))
    assert db.value("SELECT to_regnamespace('pgguard')") is None

    assert backup in install(db, "--private").stderr
    db.execute(f"ALTER ROLE {backup} BYPASSRLS")
    install(db)
    watch(db)
    Journaled(db.connect()).commit("DELETE FROM t")
    assert SECRET in dump(db, backup).stdout
    assert not sees_secret(db, blind)


@pytest.mark.parametrize(
    ("reader", "barrier"),
    [
        (reader_of_all_data, HIDE),
        (grantee, HIDE),
        (lambda db: grantee(db, "BYPASSRLS"), "REVOKE ALL ON vault FROM {}"),
    ],
)
def test_a_table_that_is_hidden_later_stays_out_of_a_readable_ledger(db, reader, barrier):
    db.execute(VAULT)
    role = reader(db)
    install(db)
    watch(db)
    db.execute(barrier.format(role))
    agent = Journaled(db.connect())
    with pytest.raises(InsufficientPrivilege, match="pgguard ledger install"):
        agent.commit("DELETE FROM t")
    agent.rollback()
    with pytest.raises(InsufficientPrivilege, match="pgguard ledger install"):
        Asker(db.connect()).request(changes={"public.vault": {"delete": 1}})
    db.execute(f"GRANT DELETE ON t TO {role}")
    with pytest.raises(InsufficientPrivilege, match="pgguard ledger install"):
        Journaled(db.connect(role)).begin("DELETE FROM t")  # it could read them before a commit
    assert "ledger_exposes_tables" in cli(db, "doctor", user="agent").stdout

    install(db)
    assert agent.commit("DELETE FROM t")["undoable"]
    assert (sees_secret(db, role), sees_secret(db, "postgres")) == (False, True)


def test_a_client_of_the_proxy_hears_why_and_nothing_commits(db, guard):
    db.execute(VAULT)
    reader_of_all_data(db)
    install(db)
    watch(db)
    db.execute(HIDE)
    with pytest.raises(psycopg.Error, match="pgguard ledger install"):
        guard(journal=True).connect().execute("BEGIN; DELETE FROM t; COMMIT")
    assert db.ids() == [1]


def test_a_new_table_is_not_watched_while_the_journal_would_expose_it(db):
    role = reader_of_all_data(db)
    install(db)
    db.execute(VAULT + HIDE)
    result = cli(db, "journal", "watch", "t", "vault")
    assert result.exit_code == 1
    assert f'Skipped public.vault: the role "{role}"' in result.stderr
    install(db)
    watch(db)
