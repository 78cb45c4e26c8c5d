"""From an observed workload to a policy in force, with privileges to match."""

import gzip
import json
import tomllib
import tracemalloc

import psycopg
import pytest
from click.testing import CliRunner

from pgguard.cli.main import main
from support import release, wait_until
from support.journal import watch
from support.proxy import policy_toml
from support.wire import dial

SCHEMA = """
    CREATE SCHEMA help;
    CREATE TABLE help.tickets (id serial PRIMARY KEY, state text);
    CREATE TABLE help.notes (id serial PRIMARY KEY, body text);
    CREATE TABLE help.customers (id int PRIMARY KEY, name text);
    CREATE TABLE help.salaries (amount int);
    CREATE TABLE checkpoints (id int);
    INSERT INTO help.tickets (state) SELECT 'open' FROM generate_series(1, 899);
    GRANT USAGE ON SCHEMA help TO PUBLIC
"""
MANY_NOTES = [f"INSERT INTO help.notes (body) VALUES ('secret {n}')" for n in range(30)]
SUPPORT = [
    ["SELECT * FROM help.tickets t JOIN help.customers c USING (id)"],
    ["SELECT count(*) FROM information_schema.tables, pg_class WHERE false"],
    ["BEGIN", "UPDATE help.tickets SET state = 'secret' WHERE id < 300", "COMMIT"],
    ["BEGIN", *MANY_NOTES, "SELECT * FROM orders FOR UPDATE", "COMMIT AND CHAIN"],
    ["DELETE FROM help.notes WHERE id = 1", "COMMIT"],
    ["INSERT INTO checkpoints VALUES (1)"],
    ["BEGIN", "CREATE TEMP TABLE mine (n int)", "INSERT INTO mine VALUES (1)", "ROLLBACK"],
]
ANALYST = [["SELECT generate_series(1, 3000)"], ["SELECT count(*) FROM help.tickets"]]


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.fixture
def roles(db):
    db.execute(SCHEMA)
    names = db.create_role(), db.create_role()
    for name in names:
        db.execute(f"GRANT ALL ON ALL TABLES IN SCHEMA help, public TO {name}")
        db.execute(f"GRANT ALL ON ALL SEQUENCES IN SCHEMA help TO {name}")
    return names


def play(proxy, role, workload):
    client = dial(proxy, role)
    return [client.sql(sql) for unit in workload for sql in unit]


@pytest.fixture
def observe(guard, tmp_path):
    def observed(workloads, **options):
        proxy = guard(mode="observe", **options)
        for role, workload in workloads.items():
            play(proxy, role, [*workload, ["VALUES (1)"]])
        ends = lambda: sum(line["sql"] == ["VALUES (?)"] for line in proxy.audit())  # noqa: E731
        wait_until(lambda: ends() == len(workloads), "the audit log")
        log = tmp_path / "audit.jsonl"
        log.write_text("".join(json.dumps(line) + "\n" for line in proxy.audit()))
        return log

    return observed


def suggested(log):
    done = command("policy", "suggest", log)
    assert done.exit_code == 0, done.output
    file = log.with_name("policy.toml")
    file.write_text(done.stdout)
    return file


def replayed(policy, *logs):
    answer = json.loads(command("policy", "replay", "--json", policy, *logs).stdout)
    return {(each["rule"], *each["tables"]): each["attempts"] for each in answer["refusals"]}


def test_what_was_seen_is_admitted_and_nothing_else(db, guard, roles, observe):
    support, analyst = roles
    log = observe({support: SUPPORT, analyst: ANALYST})
    policy = suggested(log)
    assert "secret" not in log.read_text() + policy.read_text()
    assert command("policy", "replay", policy, log).exit_code == 0

    watch(db)
    proxy = guard(policy.read_text())
    for role, workload in (support, SUPPORT), (analyst, ANALYST):
        assert [reply for reply in play(proxy, role, workload) if reply.errors] == []
    for role, sql, rule in (
        (support, "SELECT * FROM help.salaries", "not_allowed"),
        (support, "BEGIN; DELETE FROM help.customers WHERE id = 1; COMMIT", "not_allowed"),
        (support, "UPDATE help.tickets SET state = '' WHERE id = 1", "write_outside_transaction"),
        (analyst, "BEGIN; DELETE FROM help.tickets WHERE id = 1; COMMIT", "not_allowed"),
        (analyst, "SELECT generate_series(1, 10001)", "too_many_rows"),
    ):
        assert dial(proxy, role).sql(sql).rule == rule, sql
    assert db.value("SELECT count(*) FROM help.tickets") == 899

    for role, workload in (support, SUPPORT), (analyst, ANALYST):
        assert "guarded_by_policy_only" in findings(db, role, policy)
        db.execute(grants(db, role, policy))
        assert "guarded_by_policy_only" not in findings(db, role, policy)
        assert [reply for reply in play(proxy, role, workload) if reply.errors] == []
        assert "GRANT" not in grants(db, role, policy)


def findings(db, role, policy):
    report = json.loads(
        command("doctor", "--json", "--dsn", db.dsn_for(role), "--policy", policy).stdout
    )
    return [finding["id"] for finding in report["findings"]]


def grants(db, role, policy, *flags):
    done = command("policy", "grants", policy, "--dsn", db.admin_dsn, "--user", role, *flags)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_lone_writes_and_destruction_are_left_for_a_person(db, roles, observe):
    db.execute("INSERT INTO help.notes (body) VALUES ('kept')")
    harmful = [
        ["UPDATE help.tickets SET state = 'x' WHERE id = 1"],
        ["BEGIN", "DELETE FROM help.notes", "COMMIT"],
        ["BEGIN", "TRUNCATE help.salaries", "COMMIT"],
        ["SELECT * FROM help.misspelt"],
    ]
    log = observe({roles[0]: harmful})
    policy = suggested(log)
    (profile,) = tomllib.loads(policy.read_text())["profile"]
    assert (profile["allow"], profile["tables"]) == (["read", "write"], ["help.tickets"])
    comments = " ".join(line for line in policy.read_text().splitlines() if line.startswith("#"))
    for listed in "UPDATE help.tickets (1)", "DELETE help.notes with no WHERE", "help.salaries":
        assert listed in comments
    assert replayed(policy, log).keys() >= {
        ("write_outside_transaction", "help.tickets"),
        ("approval_required", "help.notes", "help.salaries"),
    }


def test_a_suggestion_keeps_the_shipped_journal_and_approvals(db, guard, roles, observe):
    seen = [*SUPPORT, ["SELECT count(*) FROM pg_stat_activity"]]
    policy = suggested(observe({roles[0]: seen})).read_text()
    watch(db)
    proxy = guard(policy)
    assert [reply for reply in play(proxy, roles[0], seen) if reply.errors] == []
    for work in "DELETE FROM help.notes", "INSERT INTO help.notes SELECT generate_series(99, 2000)":
        assert dial(proxy, roles[0]).sql(f"BEGIN; {work}; COMMIT").rule == "approval_required"
    assert dial(proxy, roles[0]).sql("SELECT pg_cancel_backend(0)").rule == "not_allowed"
    assert db.value("SELECT count(*) FROM pgguard.journal_rows") > 0


def test_observing_logs_every_rule_with_its_table(db, guard, roles):
    proxy = guard(mode="observe", max_rows_changed=100, require_where=True, tables=["help.t*"])
    sweep = "UPDATE help.tickets SET state = 'x'"
    play(proxy, roles[0], [[sweep], [f"BEGIN; {sweep} WHERE id = 1; TABLE help.notes; COMMIT"]])
    wait_until(lambda: len(proxy.audit()) == 2, "the audit log")
    rules = ["missing_where", "write_outside_transaction", "too_many_rows"]
    expected = [*[(rule, "help.tickets") for rule in rules], ("not_allowed", "help.notes")]
    wait_until(lambda: len(proxy.events("observed_refusal")) >= len(expected), "the log")
    logged = proxy.events("observed_refusal")
    assert [(event["rule"], event["table"]) for event in logged] == expected
    audited = [tuple(each.values()) for line in proxy.audit() for each in line["breaches"]]
    assert audited == expected
    assert db.value("SELECT count(*) FROM help.tickets WHERE state = 'x'") == 899


def test_a_log_of_the_release_is_accepted_with_a_word_on_what_it_lacks(roles, observe):
    log = observe({roles[0]: SUPPORT}, env=release.FIRST.env())
    assert "facts" not in log.read_text()
    policy = suggested(log)
    (profile,) = tomllib.loads(policy.read_text())["profile"]
    assert profile["write_tables"] == ["*.checkpoints", "help.notes", "help.tickets"]
    assert "first 20 statements" in policy.read_text()
    assert replayed(policy, log) == {}
    policy.write_text(policy_toml(max_rows_changed=100))
    assert replayed(policy, log) == {
        ("too_many_rows", "help.tickets"): 1,
        ("write_outside_transaction", "checkpoints"): 1,
    }


def test_logs_as_people_keep_them_give_the_same_answer(roles, observe, tmp_path):
    log = observe({roles[0]: SUPPORT})
    clean, expected = log.read_bytes(), suggested(log).read_text()
    log.write_bytes(b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n\r\n"))
    assert suggested(log).read_text() == expected
    (packed := tmp_path / "audit.jsonl.1.gz").write_bytes(gzip.compress(clean))
    assert suggested(packed).read_text() == expected

    log.write_bytes(clean + clean[:50])
    assert "1 lines were skipped as unreadable" in suggested(log).read_text()
    log.write_bytes(clean.decode().encode("utf-16"))
    for path, cause in (log, "not UTF-8"), (tmp_path / "absent", "No such file"):
        done = command("policy", "suggest", path)
        assert (done.exit_code, done.stdout, cause in done.stderr) == (2, "", True)


def test_a_name_from_a_log_stays_a_name(db, guard, observe):
    name = 'a*"\n[[profile]]'
    table = psycopg.sql.Identifier(name).as_string()
    db.execute(f"CREATE TABLE {table} (n int)")
    policy = suggested(observe({"agent": [[f"TABLE {table}"], [f"DELETE FROM {table}"]]}))
    assert len(tomllib.loads(policy.read_text())["profile"]) == 1
    client = dial(guard(policy.read_text()))
    client.each(f"TABLE {table}")
    assert client.sql("TABLE accounts").rule == "not_allowed"


def test_memory_does_not_grow_with_the_log(roles, observe):
    log = observe({roles[0]: SUPPORT[:3]})
    policy, lines = suggested(log), log.read_text()

    def peak(repeats):
        log.write_text(lines * repeats)
        tracemalloc.start()
        assert command("policy", "replay", policy, log).exit_code == 0
        assert command("policy", "suggest", log).exit_code == 0
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    assert peak(1000) < peak(10) + 200_000
