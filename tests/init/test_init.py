"""`pgguard init`, as an admin who has only CREATEROLE and membership of the owner's role."""

import json
import shlex
from dataclasses import dataclass

import psycopg
import pytest
from click.testing import CliRunner

from pgguard.cli.main import main
from support import program, psql, run
from support.approvals import request_in

SCHEMA = """
    CREATE SCHEMA crm; CREATE SCHEMA "Billing";
    CREATE TABLE crm.customers (id serial PRIMARY KEY, name text);
    CREATE TABLE "Billing".invoices (id int,
        customer int REFERENCES crm.customers ON DELETE CASCADE,
        year int, PRIMARY KEY (id, year)) PARTITION BY LIST (year);
    CREATE TABLE "Billing".all_invoices PARTITION OF "Billing".invoices DEFAULT;
    CREATE VIEW crm.names AS SELECT name FROM crm.customers;
    INSERT INTO crm.customers (name) SELECT 'customer ' || n FROM generate_series(1, 5) n;
    INSERT INTO "Billing".invoices SELECT id, id, 2020 FROM crm.customers;
    CREATE TRIGGER quiet BEFORE UPDATE ON crm.customers
        FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger();
    ALTER TABLE "Billing".all_invoices ENABLE ROW LEVEL SECURITY;
    GRANT USAGE ON SCHEMA crm TO {agent};
    GRANT SELECT, INSERT, UPDATE, DELETE ON crm.customers TO {agent}
"""
STATE = """
    SELECT (SELECT array_agg(xmin::text ORDER BY oid) FROM pg_authid)::text,
        (SELECT array_agg(xmin::text ORDER BY roleid, member) FROM pg_auth_members)::text,
        (SELECT array_agg(xmin::text ORDER BY oid) FROM pg_namespace)::text,
        (SELECT array_agg(xmin::text ORDER BY oid) FROM pg_class)::text,
        (SELECT array_agg(xmin::text ORDER BY oid) FROM pg_proc)::text,
        (SELECT array_agg(xmin::text ORDER BY oid) FROM pg_trigger)::text
"""
AGENTS_RIGHTS = """
    SELECT c.oid, p FROM pg_class c, unnest('{SELECT,INSERT,UPDATE,DELETE,TRUNCATE}'::text[]) p
    WHERE relkind IN ('r', 'p', 'v') AND has_table_privilege(%s, c.oid, p)
        AND c.oid::regclass::text <> 'pgguard.ledger_version' ORDER BY 1, 2
"""


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@dataclass
class Company:
    db: object
    folder: object
    owner: str
    admin: str
    agent: str
    approver: str

    @property
    def policy(self):
        return self.folder / "policy.toml"

    def init(self, *flags):
        roles = ["--agent", self.agent, "--approver", self.approver]
        dsn = self.db.dsn_for(self.admin)
        return command("init", "--dsn", dsn, *roles, "--dir", self.folder, *flags)

    def as_approver(self, *words):
        done = command(*words, "--dsn", self.db.dsn_for(self.approver))
        assert done.exit_code == 0, done.output
        return done.stdout

    def state(self):
        return self.db.rows(STATE), self.policy.exists() and self.policy.read_bytes()


@pytest.fixture
def company(db, tmp_path):
    db.execute("DROP TABLE accounts, transfers, orders, credits, t")
    db.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")  # as from Postgres 15
    owner, agent, approver = db.create_role(), db.create_role(), db.create_role()
    admin = db.create_role(f"CREATEROLE IN ROLE {owner}")
    db.execute(f"ALTER DATABASE {db.name} OWNER TO {owner}")
    db.connect(owner).execute(SCHEMA.format(agent=agent))
    if is_16_or_later(db):  # what the admin gets on a role by creating it
        db.execute(
            f"GRANT {agent}, {approver} TO {admin} WITH ADMIN TRUE, INHERIT FALSE, SET FALSE"
        )
    return Company(db, tmp_path / "etc", owner, admin, agent, approver)


def is_16_or_later(db):
    return int(db.value("SHOW server_version_num")) >= 160000


def commit(proxy, role, sql):
    with proxy.connect(role) as connection:
        connection.execute(f"BEGIN; {sql}; COMMIT")
        return json.loads(connection.execute("SHOW pgguard.receipt").fetchone()[0])


def test_the_approver_decides_undoes_and_pauses_with_no_further_sql(db, guard, company):
    rights, before = db.rows(AGENTS_RIGHTS, [company.agent]), company.state()
    planned = company.init()
    assert (planned.exit_code, company.state()) == (0, before), planned.output
    assert 'Watch 2 tables in "Billing", crm' in planned.stdout
    done = company.init("--yes")
    assert done.exit_code == 0, done.output
    assert db.rows(AGENTS_RIGHTS, [company.agent]) == rights
    assert "GRANT USAGE ON SEQUENCE crm.customers_id_seq" in done.stdout
    assert "critical: 0, warning: 0, note: 1" in done.stdout, done.stdout

    serve = shlex.split(done.stdout.partition("Next:\n")[2].splitlines()[0], comments=True)
    assert serve[:3] + serve[4:] == [
        "pgguard",
        "serve",
        "--upstream",
        "--policy",
        str(company.policy),
    ]
    proxy = guard(company.policy.read_text(), upstream=serve[3])
    with pytest.raises(psycopg.Error) as held:
        commit(proxy, company.agent, "DELETE FROM crm.customers")
    request = request_in(str(held.value))
    assert "customer 3" in company.as_approver("approvals", "show", request)
    company.as_approver("approvals", "approve", request)
    receipt = commit(proxy, company.agent, "DELETE FROM crm.customers")
    assert db.value('SELECT count(*) FROM "Billing".invoices') == 0
    company.as_approver("undo", receipt["id"], "--yes")
    assert db.value('SELECT count(*) FROM "Billing".invoices') == 5

    session = proxy.connect(company.agent)
    company.as_approver("agents", "pause", company.agent)
    for attempt in lambda: session.execute("SELECT 1"), lambda: proxy.connect(company.agent):
        with pytest.raises(psycopg.OperationalError):
            attempt()
    company.as_approver("agents", "resume", company.agent)
    assert proxy.connect(company.agent).execute("SELECT 1").fetchone() == (1,)
    for words in ["ledger", "install"], ["ledger", "prune"]:
        assert command(*words, "--dsn", db.dsn_for(company.admin)).exit_code == 0


def test_the_approver_restores_what_a_migration_dropped(db, guard, company):
    db.execute(f"GRANT {company.owner} TO {company.agent}")
    done = company.init("--yes", "--policy", "migrations")
    assert done.exit_code == 0, done.output
    notes = [line for line in done.stdout.splitlines() if "cannot restore" in line]
    assert len(notes) == is_16_or_later(db)
    for note in notes:
        db.execute(note.partition(" run: ")[2])
    assert company.init().stdout.endswith("Nothing to do.\n")

    proxy, drop = guard(company.policy.read_text()), 'DROP TABLE "Billing".invoices'
    with pytest.raises(psycopg.Error) as held:
        commit(proxy, company.agent, drop)
    company.as_approver("approvals", "approve", request_in(str(held.value)))
    company.as_approver("restore", commit(proxy, company.agent, drop)["id"], "--yes")
    assert db.value('SELECT count(*) FROM "Billing".invoices') == 5


def test_a_second_init_changes_nothing_and_another_agent_only_adds(db, company):
    company.init("--yes")
    edited = b"\xef\xbb\xbf" + company.policy.read_bytes().replace(b'"30s"', b'"9s"') + b"# mine"
    company.policy.write_bytes(edited)
    before = company.state()
    again = company.init("--yes", "--policy", "migrations")
    assert (again.exit_code, company.state()) == (0, before), again.output
    assert again.stdout.startswith("Nothing to do.")

    analyst = db.create_role()
    assert company.init("--yes", "--agent", analyst, "--policy", "analyst").exit_code == 0
    assert company.policy.read_bytes().startswith(edited)
    told = command(
        "policy",
        "explain",
        company.policy,
        "--user",
        analyst,
        "--database",
        db.name,
        "DELETE FROM t",
    )
    assert "not_allowed" in told.stdout, told.output


def test_the_printed_sql_does_what_init_would(db, company, tmp_path):
    before = company.state()
    printed = company.init("--print")
    assert (printed.exit_code, company.state()) == (0, before), printed.output
    (tmp_path / "init.sql").write_text(printed.stdout)
    ran = psql(db.dsn_for(company.admin), "-v", "ON_ERROR_STOP=1", "-f", tmp_path / "init.sql")
    assert ran.returncode == 0, ran.stderr
    assert company.init().stdout.startswith(f"Plan:\n- Write {company.policy}.\n\n")
    assert run(program("pg_dump"), db.dsn_for(company.owner)).returncode == 0


@pytest.mark.parametrize(
    ("sql", "flags", "words"),
    [
        ("", ["--agent", "Nobody"], 'CREATE ROLE "Nobody" LOGIN'),
        ("", ["--approver", "{agent}"], "Keep the two roles apart"),
        ("GRANT {approver} TO {agent}", [], "Keep the two roles apart"),
        ("", ["--agent", "{admin}"], "would own the ledger"),
        ("ALTER ROLE {agent} SUPERUSER", [], "can become a superuser"),
        ("ALTER ROLE {admin} NOCREATEROLE", [], 'ALTER ROLE "{admin}" CREATEROLE;'),
        ("ALTER DATABASE {db.name} OWNER TO postgres", [], "GRANT CREATE ON DATABASE"),
        ("REVOKE {owner} FROM {admin}", [], 'GRANT {owner} TO "{admin}";'),
        ("CREATE SCHEMA pgguard", [], "The ledger belongs to postgres"),
        ("CREATE PUBLICATION p FOR ALL TABLES", [], "--publish"),
    ],
)
def test_what_is_missing_stops_it_before_any_change(db, company, sql, flags, words):
    names = vars(company)
    db.execute(sql.format(**names))
    before = company.state()
    stopped = company.init("--yes", *[flag.format(**names) for flag in flags])
    assert (stopped.exit_code, company.state()) == (1, before), stopped.output
    assert words.format(**names) in stopped.stderr


def test_a_policy_that_cannot_be_read_or_written_stops_it(company, tmp_path):
    company.folder.mkdir()
    company.policy.write_text("version = 1\n[[profile]]\nnmae = 'x'")
    before = company.state()
    assert "policy.toml:3" in company.init("--yes").stderr
    assert "cannot be written" in company.init("--yes", "--dir", company.policy / "under").stderr
    assert company.state() == before


def test_it_says_where_postgres_lets_it_arrange_no_pause(db, company):
    if not is_16_or_later(db):
        pytest.skip("before Postgres 16, CREATEROLE reaches every role")
    db.execute(f"REVOKE {company.agent}, {company.approver} FROM {company.admin}")
    done = company.init("--yes")
    assert done.exit_code == 0, done.output
    [note] = [line for line in done.stdout.splitlines() if "cannot pause" in line]
    db.execute(note.partition(" run: ")[2])
    company.as_approver("agents", "pause", company.agent)


def test_a_busy_table_is_named_and_picked_up_next_time(db, company):
    holder = db.connect(company.owner, autocommit=False)
    holder.execute("DELETE FROM crm.customers WHERE false")
    first = company.init("--yes")
    assert (first.exit_code, "crm.customers is not watched" in first.stdout) == (1, True)
    holder.close()
    second = company.init("--yes")
    assert (second.exit_code, "Watch 1 table in crm" in second.stdout) == (0, True), second.output
