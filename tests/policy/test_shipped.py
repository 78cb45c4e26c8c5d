"""The files in config/ and the reference in docs/ stay true."""

import json
import re
import shlex
import tomllib
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner

from pgguard.approvals import requests
from pgguard.cli.main import main
from pgguard.policy.file.loading import load, parse
from pgguard.policy.file.model import Check, Profile
from pgguard.policy.file.schema import json_schema
from pgguard.policy.file.values import spell
from pgguard.policy.review.warnings import find_warnings
from pgguard.session.record.events import Observer
from pgguard.session.services import Services
from support.approvals import request_in
from support.clocked import Clocked
from support.journal import watch
from support.recipes import SECTIONS, recipe
from support.wire import connect

ROOT = Path(__file__).parents[2]
CONFIG = ROOT / "config"
REFERENCE = ROOT / "docs" / "policy.md"
# Each shipped policy, with the keys that `pgguard policy check` rightly warns of.
WARNINGS = {
    "analyst": [],
    "writer": [],
    "migrations": ["autocommit_writes"],
    "observe": ["mode"],
    "dbt": ["autocommit_writes", "phantom_transactions"],
}


def shipped(name):
    return (CONFIG / f"{name}.toml").read_text()


def test_the_shipped_schema_is_the_models():
    shipped_schema = json.loads((CONFIG / "policy.schema.json").read_text())
    assert shipped_schema == json_schema(), "run: pgguard policy schema > config/policy.schema.json"
    jsonschema.Draft202012Validator.check_schema(shipped_schema)


@pytest.mark.parametrize("name", WARNINGS)
def test_each_shipped_policy_loads_and_fits_the_schema(name):
    assert [each.key for each in find_warnings(load(CONFIG / f"{name}.toml"))] == WARNINGS[name]
    jsonschema.validate(tomllib.loads(shipped(name)), json_schema())


@pytest.mark.parametrize(
    "keys", [{"mod": "observe"}, {"allow": ["all"]}, {"statement_timeout": 5}, {"tables": []}]
)
def test_the_schema_catches_mistakes(keys):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"version": 1, "profile": [{"name": "p", **keys}]}, json_schema())


@pytest.mark.parametrize(("heading", "model"), [("Profile keys", Profile), ("Checks", Check)])
def test_the_reference_lists_every_key_with_its_default(heading, model):
    section = REFERENCE.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    documented = dict(re.findall(r"^\| `(\w+)` \| `?(.*?)`? \|", section, re.MULTILINE))
    assert documented == {
        field.alias or name: "required" if field.is_required() else spell(field.default)
        for name, field in model.model_fields.items()
    }


def test_the_references_examples_load():
    examples = re.findall(r"```toml\n(.*?)```", REFERENCE.read_text(), re.DOTALL)
    assert examples
    for example in examples:
        head = "" if example.startswith("version") else 'version = 1\n[[profile]]\nname = "p"\n'
        assert parse((head + example).encode(), "policy.md").profiles


def test_the_analyst_reads_within_bounds_and_changes_nothing(db, guard):
    with connect(guard(shipped("analyst")).dsn) as client:
        assert client.sql("SELECT sum(total) FROM orders").value == "49"
        assert client.sql("BEGIN; INSERT INTO t VALUES (1); COMMIT").rule == "not_allowed"
        assert client.sql("SELECT generate_series(1, 10001)").rule == "too_many_rows"
    assert db.ids() == []


def test_the_writer_makes_a_whole_transfer_once(db, guard):
    watch(db)
    debit = "UPDATE public.accounts SET balance = balance - 100 WHERE id = 1"
    credit = "UPDATE public.accounts SET balance = balance + 100 WHERE id = 2"
    record = "INSERT INTO public.transfers SELECT max(id) + 1, 1, 2, 100 FROM public.transfers"
    policy, start, examples = shipped("writer").partition("# [[profile.check]]")
    with_checks = policy + re.sub(r"(?m)^# ?", "", start + examples)
    with connect(guard(with_checks).dsn) as client:
        assert client.sql(debit).rule == "write_outside_transaction"
        assert client.sql("BEGIN", debit, record, "COMMIT").rule == "check_failed"
        assert client.sql("BEGIN", debit, credit, "COMMIT").rule == "check_failed"
        assert client.sql("BEGIN", "DROP TABLE public.t", "COMMIT").rule == "not_allowed"
        assert db.balances() == [500, 0]
        client.sql("BEGIN", debit, record, credit, "COMMIT").ok()
        assert client.sql("BEGIN", debit, record, credit, "COMMIT").rule == "already_applied"
    assert db.balances() == [400, 100]


def test_the_migration_runner_changes_the_schema_but_not_the_grants(db, guard):
    db.install_ledger()
    watch(db)
    with connect(guard(shipped("migrations")).dsn) as client:
        client.each("BEGIN", "ALTER TABLE t ADD note text", "DO $$ BEGIN END $$", "COMMIT")
        client.each("CREATE INDEX CONCURRENTLY t_note ON t (note)", "INSERT INTO t VALUES (1, '')")
        assert client.sql("GRANT ALL ON t TO PUBLIC").rule == "not_allowed"
    assert db.value("SELECT indisvalid FROM pg_index WHERE indexrelid = 't_note'::regclass")
    assert db.ids() == [1]


@pytest.mark.parametrize(
    ("name", "sql"),
    [
        ("writer", "DELETE FROM orders"),
        ("writer", "INSERT INTO t SELECT generate_series(1, 2500)"),
        ("migrations", "DROP TABLE orders CASCADE"),
        ("migrations", "DROP SCHEMA public CASCADE"),
    ],
)
def test_after_its_own_set_up_a_shipped_policy_asks_and_then_commits(db, guard, name, sql):
    db.execute("ALTER SCHEMA public OWNER TO agent")
    oncall = db.create_role()
    commands = re.findall(r"^#   pgguard (.*)", shipped(name), re.MULTILINE)
    assert 0 < len(commands) <= 3
    for command in commands:
        words = shlex.split(command.replace("$OWNER_DSN", db.admin_dsn).replace("oncall", oncall))
        assert CliRunner().invoke(main, words).exit_code == 0
    state = "SELECT query_to_xml('TABLE orders', true, true, '')::text, (SELECT count(*) FROM t)"
    before = db.rows(state)
    with connect(guard(shipped(name)).dsn) as client:
        request = request_in(client.sql("BEGIN", sql, "COMMIT").message)
        assert db.rows(state) == before
        requests.decide(db.connect(oncall), request, True)
        client.sql("BEGIN", sql, "COMMIT").ok()
    assert db.value("SELECT to_regclass('orders')") is None or db.rows(state) != before


def test_the_roll_out_counts_what_it_lets_through(db, guard):
    proxy = guard(shipped("observe"))
    with connect(proxy.dsn) as client:
        client.each("INSERT INTO t VALUES (1)", "BEGIN", "DELETE FROM orders", "COMMIT")
    assert (db.ids(), db.column("SELECT id FROM orders")) == ([1], [])
    for rule in ("write_outside_transaction", "missing_where"):
        assert proxy.metric("pgguard_refusals_total", rule=rule, mode="observe") == 1


@pytest.mark.parametrize("name", WARNINGS)
def test_no_shipped_policy_names_a_table_of_the_demo(name):
    (profile,) = load(CONFIG / f"{name}.toml").profiles
    assert not re.search("accounts|transfers|orders|credits", profile.model_dump_json())


def test_the_writer_takes_bare_names_in_any_database(db, guard):
    db.install_ledger()
    db.execute("DROP TABLE accounts, transfers, orders, credits")
    with connect(guard(shipped("writer")).dsn, extended=True) as client:
        client.each("BEGIN", "INSERT INTO t VALUES (1)", "COMMIT")
        assert client.sql("DELETE FROM t WHERE id = 1").rule == "write_outside_transaction"
    assert db.ids() == [1]


@pytest.mark.parametrize("name", WARNINGS)
def test_no_shipped_policy_pins_a_search_path(name):
    assert load(CONFIG / f"{name}.toml").profiles[0].search_path is None


@pytest.mark.parametrize("extended", [False, True])
def test_the_writer_leaves_names_and_operators_to_the_logins_own_path(db, guard, extended):
    db.execute(f"""
        CREATE SCHEMA extensions; CREATE EXTENSION citext SCHEMA extensions;
        GRANT USAGE ON SCHEMA extensions TO agent;
        CREATE SCHEMA crm AUTHORIZATION agent CREATE TABLE users (email extensions.citext UNIQUE);
        INSERT INTO crm.users VALUES ('Ann@x.test'), ('bob@x.test');
        ALTER DATABASE {db.name} SET search_path = public, crm, extensions
    """)
    watch(db)
    with connect(guard(shipped("writer")).dsn, extended=extended) as client:
        client.each("BEGIN", "DELETE FROM users WHERE email NOT IN ('ann@x.test')", "COMMIT")
        client.each("SET search_path = crm", "TABLE users", "TABLE public.t")
        assert client.sql("TABLE pg_stat_activity").rule == "not_allowed"
    assert db.column("SELECT email::text FROM crm.users") == ["Ann@x.test"]


def test_the_writers_commented_table_rules_take_bare_names(db, guard):
    db.install_ledger()
    db.execute("CREATE TABLE customers (id int); CREATE TABLE checkpoints (id int)")
    narrowed = re.sub(r"(?m)^# ((write_)?tables = ..\*)", r"\1", shipped("writer"))
    with connect(guard(narrowed).dsn) as client:
        client.each("BEGIN", "DELETE FROM orders WHERE id < 0", "TABLE customers", "COMMIT")
        assert client.sql("TABLE accounts").rule == "not_allowed"
        assert client.sql("BEGIN; INSERT INTO customers VALUES (1); COMMIT").rule == "not_allowed"
    with connect(guard(shipped("writer").replace("# autocommit_t", "autocommit_t")).dsn) as client:
        client.each("INSERT INTO checkpoints VALUES (1)")
    assert (db.column("TABLE customers"), db.column("TABLE checkpoints")) == ([], [1])


@pytest.mark.parametrize("extended", [False, True])
def test_the_migration_runner_sends_a_file_whole_with_no_begin(db, guard, extended):
    db.install_ledger()
    file = ["CREATE TABLE notes (id int)", "CREATE INDEX ON notes (id)", "INSERT INTO t VALUES (1)"]
    with connect(guard(shipped("migrations")).dsn, extended=extended) as client:
        assert client.sql(*file, "SELECT 1 / 0").sqlstate == "22012"
        client.sql(*file).ok()
    assert db.value("SELECT count(*) FROM pg_indexes WHERE tablename = 'notes'") == 1
    assert db.ids() == [1]


def test_the_migration_runner_keeps_its_lock_while_another_connection_works(db):
    holder = Clocked(db, Services(load(CONFIG / "migrations.toml"), Observer()))
    holder.each("BEGIN", "SELECT pg_advisory_xact_lock(7)")
    assert not holder.advance(24 * 3600).errors
    assert db.value("SELECT pg_try_advisory_lock(7)") is False
    holder.each("COMMIT")
    holder.close()


@pytest.mark.parametrize("name", ["dbt", "analyst"])
def test_dbt_may_repeat_its_begin(guard, name):
    with connect(guard(shipped(name)).dsn) as client:
        assert client.each("BEGIN", "BEGIN", "COMMIT").tags == ["COMMIT"]


@pytest.mark.parametrize("heading", SECTIONS)
def test_each_recipe_loads_and_holds_no_idle_line(heading):
    warnings = find_warnings(parse(recipe(heading).encode(), "recipes.md"))
    assert {each.key for each in warnings} <= {"autocommit_writes", "phantom_transactions"}
