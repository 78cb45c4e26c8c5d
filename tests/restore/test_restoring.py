"""What a restore does about all that has happened since, and what it says."""

import json
import signal
import subprocess
import sys

import psycopg
import pytest
from click.testing import CliRunner

from pgguard.cli.main import main
from pgguard.doctor.copies import examine_copies
from pgguard.policy.file.model import Profile
from pgguard.restore import runner
from pgguard.schema.admin import install
from pgguard.schema.pruning import prune_rows
from pgguard.undo import history
from pgguard.undo.model import UndoError
from support import wait_until
from support.approvals import request_in
from support.journal import Proxied, undo
from support.wire import connect

TABLES = """
    CREATE TABLE teams (id int PRIMARY KEY);
    CREATE TABLE people (id int PRIMARY KEY, team int REFERENCES teams, name text, pay numeric);
    INSERT INTO teams VALUES (1), (2);
    INSERT INTO people VALUES (1, 1, 'Ann', 1.25), (2, 2, 'Bo', 2.5), (3, 2, NULL, 3.75)
"""
PEOPLE = "SELECT id, name, pay::text FROM people ORDER BY id"
AS_BEFORE = [(1, "Ann", "1.25"), (2, "Bo", "2.5"), (3, None, "3.75")]


@pytest.fixture
def site(site):
    site.set_up(TABLES, "people", "teams")
    return site


def command(site, *words, user=None):
    return CliRunner().invoke(main, [*words, "--dsn", site.db.dsn_for(user or site.approver)])


def test_the_command_shows_its_plan_and_then_restores_once(db, site):
    receipt = site.commit("DROP TABLE people")
    assert (receipt["restorable"], receipt["undoable"]) == (True, False)
    assert "pgguard restore" in command(site, "undo", receipt["id"], "--yes").output
    shown = command(site, "restore", receipt["id"])
    assert "table public.people, with 3 rows" in shown.output
    assert (shown.exit_code, db.value("SELECT to_regclass('people')")) == (0, None)
    done = json.loads(command(site, "restore", receipt["id"], "--yes", "--json").output)
    assert (done["state"], db.rows(PEOPLE)) == ("restored", AS_BEFORE)
    again = command(site, "restore", receipt["id"], "--yes")
    assert (again.exit_code, f"already restored, by {site.approver}" in again.output) == (0, True)
    # It is watched again.
    assert site.commit("DELETE FROM people WHERE id = 1")["undoable"]


def test_a_truncation_is_undone_like_a_delete(db, site):
    receipt = site.commit(
        "UPDATE people SET name = 'x' WHERE id = 1; TRUNCATE teams CASCADE",
        "INSERT INTO teams VALUES (2), (9)",
    )
    assert (receipt["undoable"], receipt["restorable"]) == (True, False)
    assert f"pgguard undo {receipt['id']}" in command(site, "restore", receipt["id"]).output
    undo(db, receipt["id"], user=site.approver)
    assert (db.rows(PEOPLE), db.column("TABLE teams ORDER BY id")) == (AS_BEFORE, [1, 2])


@pytest.mark.parametrize("extended", [False, True])
@pytest.mark.parametrize("journal", [False, True])
def test_a_request_counts_what_goes_and_says_whether_it_can_return(site, extended, journal):
    work = ["ALTER TABLE people DROP name", "DROP TABLE teams CASCADE", "TRUNCATE people"]
    with connect(
        site.guard(journal=journal, destructive="approve").dsn, extended=extended
    ) as client:
        request = request_in(client.sql("BEGIN", *work, "COMMIT").message)
    losses = site.db.value("SELECT losses FROM pgguard.approval_requests WHERE id = %s", [request])
    back_by = "restore" if journal else None
    assert [(e["what"], e["count"], e["unit"], e["exact"], e["back_by"]) for e in losses] == [
        ("drop column public.people.name", 2, "values", True, back_by),
        ("drop table public.teams", 2, "rows", True, back_by),
        ("truncate public.people", 3, "rows", True, back_by),
    ]
    assert site.db.value("SELECT count(*) FROM pgguard.kept_steps") == 0


def test_later_writes_are_left_as_they_are(db, site):
    receipt = site.commit("ALTER TABLE people DROP name, ALTER pay TYPE int")
    db.execute("""
        UPDATE people SET pay = 9 WHERE id = 1; DELETE FROM people WHERE id = 2;
        INSERT INTO people VALUES (4, 1, 4); CREATE VIEW pays AS SELECT pay FROM people
    """)
    with pytest.raises(UndoError, match=r'view public\.pays belongs to the role "postgres"'):
        site.restore(receipt)
    result = site.restore(receipt, "postgres")
    assert db.rows(PEOPLE) == [(1, "Ann", "9"), (3, None, "3.75"), (4, None, "4")]
    assert db.value("SELECT sum(pay)::text FROM pays") == "16.75"
    assert [each.partition(":")[0] for each in result.left_out] == [
        "1 value of public.people.name",
        "1 value of public.people.pay",
    ]


def test_a_later_value_that_does_not_fit_is_never_cut(db, site):
    db.execute("ALTER TABLE people ALTER name TYPE varchar(3)")
    receipt = site.commit("ALTER TABLE people ALTER name TYPE text")
    db.execute("UPDATE people SET name = 'Annabel' WHERE id = 1")
    with pytest.raises(UndoError, match="do not fit its old type"):
        site.restore(receipt)
    assert db.value("SELECT name FROM people WHERE id = 1") == "Annabel"


def test_what_cannot_return_is_named(db, site):
    site.owner.execute("CREATE VIEW both_ AS SELECT name, t.id AS other FROM people, t")
    receipt = site.commit("DROP TABLE people CASCADE")
    db.execute("DELETE FROM teams WHERE id = 2; DROP TABLE t")
    foreign_key, view = site.restore(receipt).left_out
    assert "validation of table constraint people_team_fkey" in foreign_key
    assert view.startswith("view public.both_:")
    assert db.rows(PEOPLE) == AS_BEFORE


@pytest.mark.parametrize(
    ("work", "since", "cause"),
    [
        ("DROP TABLE people", "CREATE TABLE people ()", "name of table public.people has been"),
        ("DROP TABLE people", "CREATE TABLE people_pkey ()", "people_pkey"),
        ("ALTER TABLE people DROP name", "ALTER TABLE people ADD name int", "has been taken"),
        ("ALTER TABLE people DROP name", "ALTER TABLE people RENAME TO folk", "renamed to public"),
        ("DROP TABLE people", "REVOKE agent FROM {approver}", "cannot become"),
        ("DROP TABLE people", "DELETE FROM pgguard.approvers", "may not read the journal"),
        ("DROP TABLE people", "", "pruned"),
    ],
)
def test_an_obstacle_is_named_and_nothing_changes(db, site, work, since, cause):
    receipt = site.commit(work)
    if since:
        db.execute(since.format(approver=site.approver))
    else:
        prune_rows(db.connect(site.keeper), 0)
        assert db.value("SELECT count(*) FROM pgguard.kept_rows") == 0
    before = site.dump()
    result = command(site, "restore", receipt["id"], "--yes")
    assert (result.exit_code, cause in result.output) == (1, True), result.output
    assert (site.dump(), db.value("SELECT count(*) FROM pgguard.restores")) == (before, 0)


def test_what_cannot_be_copied_exactly_is_irreversible(db, site):
    db.execute("""
        CREATE TABLE blind AS SELECT 1 AS id; REVOKE SELECT ON blind FROM agent;
        CREATE TABLE big AS SELECT repeat('x', 600) AS a FROM generate_series(1, 2);
        CREATE TABLE other AS TABLE big
    """)
    agent = Proxied(site.guard(irreversible="refuse", keep_destroyed="2kB").connect())
    for level, work, cause in [
        ("READ COMMITTED", "TRUNCATE big; TRUNCATE other", "larger than keep_destroyed"),
        ("READ COMMITTED", "TRUNCATE blind", "can read all of the table"),
        ("READ COMMITTED", "DELETE FROM people WHERE id = 1; DROP TABLE people", "changed rows"),
        ("READ COMMITTED", "DO $$ BEGIN TRUNCATE people; END $$; DROP TABLE people", "no copy"),
        (
            "READ COMMITTED",
            "UPDATE people SET name = '' WHERE id = 1; ALTER TABLE people ALTER pay TYPE int",
            "old values in public.people",
        ),
        ("REPEATABLE READ", "DROP TABLE people", "READ COMMITTED"),
    ]:
        with pytest.raises(psycopg.Error, match=rf"irreversible.*{cause}"):
            agent.begin(level=level).commit(work)
        agent.rollback()
    assert db.rows(PEOPLE) == AS_BEFORE
    db.execute(f"GRANT ALL ON blind TO {site.keeper}")
    assert agent.commit("TRUNCATE big, blind")["restorable"]


def test_work_that_destroys_no_data_keeps_nothing(db, site):
    site.commit(
        "ALTER TABLE people DROP CONSTRAINT people_team_fkey; DROP TABLE IF EXISTS absent",
        "CREATE TABLE scratch AS SELECT 1; DROP TABLE scratch",
    )
    assert db.value("SELECT count(*) FROM pgguard.kept_steps") == 0


def test_an_owner_that_could_not_have_made_its_table_gets_it_back(db, site):
    db.execute(
        "REVOKE CREATE ON SCHEMA public FROM agent, PUBLIC; ALTER TABLE teams OWNER TO postgres"
    )
    db.execute(f"REVOKE ALL ON teams FROM agent; REVOKE TEMP ON DATABASE {db.name} FROM PUBLIC")
    before = site.dump()
    receipt = site.commit("DROP TABLE people")
    with pytest.raises(UndoError, match="permission denied"):
        site.restore(receipt, action=runner.plan)
    assert site.restore(receipt, "postgres").left_out == []
    assert site.dump() == before


def test_a_killed_restore_leaves_nothing_half_done(db, site):
    receipt = site.commit("DROP TABLE people")
    blocker = db.connect("postgres", autocommit=False)
    blocker.execute("LOCK teams")  # which the foreign key needs, once the rows are back
    words = ["-m", "pgguard", "restore", receipt["id"], "--yes", "--dsn", db.dsn_for(site.approver)]
    with subprocess.Popen([sys.executable, *words]) as process:
        wait_until(db.blocked)
        process.send_signal(signal.SIGKILL)
    blocker.rollback()
    wait_until(lambda: not db.sessions(site.approver))
    assert db.value("SELECT to_regclass('people')") is None
    site.restore(receipt)
    assert db.rows(PEOPLE) == AS_BEFORE


def test_doctor_names_a_table_that_is_too_large_to_copy(db, site):
    db.execute("INSERT INTO teams SELECT generate_series(3, 2000); ANALYZE")
    profile = Profile(name="p", journal=True, keep_destroyed="16kB")
    [finding] = examine_copies(db.connect(), "agent", profile)
    assert (finding.id, finding.objects) == ("too_large_to_keep", ["teams"])


def test_copies_outlive_a_dump_by_an_ordinary_role(db, site, new_db):
    dropped = site.commit("ALTER TABLE people DROP name; DROP TABLE teams CASCADE")
    reader = db.create_role("IN ROLE pg_read_all_data")
    install(db.connect(site.keeper))
    programs, other = db.server.binaries, new_db()
    dump = subprocess.check_output(
        [programs / "pg_dump", "--clean", "--if-exists", db.dsn_for(reader)]
    )
    subprocess.run([programs / "psql", "-qX", other.admin_dsn], input=dump, check=True)
    with other.connect(site.approver) as connection:
        assert runner.apply(connection, history.find(connection, dropped["id"])).left_out == []
    assert (other.rows(PEOPLE), other.column("TABLE teams")) == (AS_BEFORE, [1, 2])
    other.drop()  # before the roles that own things in it
