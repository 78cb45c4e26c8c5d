"""The same SQL in another schema, role or tenant is other work."""

import json

import pytest
from session.common import READ, keyed, refused, transact

from support import pgguard, release
from support.wire import Sync, X, dial

BUMP = "UPDATE counter SET n = n + 1"
LOG = "INSERT INTO credits (amount) VALUES (1)"
WINDOW = {"duplicate_window": "10m", "autocommit_writes": "single"}


@pytest.fixture(autouse=True)
def _tenants(db, ledger):
    for schema in "ab":
        db.execute(f"""
            CREATE SCHEMA {schema} AUTHORIZATION agent;
            CREATE TABLE {schema}.counter AS SELECT 0 AS n;
            GRANT ALL ON {schema}.counter TO agent
        """)


def counters(db):
    return db.column("TABLE a.counter UNION ALL TABLE b.counter")


def logged(db):
    return db.value("SELECT count(*) FROM credits")


def send(client, script):
    """Send the requests between bars, and return the rule that stopped them, if any did."""
    for request in script.split("|"):
        if (reply := client.sql(*request.split(";"))).errors:
            client.each("ROLLBACK")
            return reply.rule or reply.message
    return None


@pytest.mark.parametrize(
    "script",
    [
        "BEGIN | SET LOCAL search_path = {scope} | {work} | COMMIT",
        "SET SCHEMA '{scope}' | {work}",
        "BEGIN; SELECT set_config('search_path', '{scope}', true); {work}; COMMIT",
        "BEGIN | SET search_path = {scope} | {work} | RESET search_path | COMMIT",
        "BEGIN | DELETE FROM t | SET LOCAL search_path = {scope} | {work} | COMMIT",
    ],
    ids=["local", "session", "set_config", "reset before commit", "after a write"],
)
def test_work_under_another_search_path_is_no_repeat(db, guard, connect, script):
    client = connect(guard(**WINDOW))
    rules = [send(client, script.format(scope=scope, work=BUMP)) for scope in "aba"]
    assert (rules, counters(db)) == ([None, None, "already_applied"], [1, 1])


@pytest.mark.parametrize(
    "script",
    [
        "BEGIN | SET LOCAL app.tenant = '{scope}' | {work} | COMMIT",
        'SET "App".Tenant TO {scope} | {work}',
        "SELECT set_config('app.tenant', '{scope}', false) | BEGIN | {work} | COMMIT",
        "BEGIN | SET app.tenant = '{scope}' | {work} | RESET app.tenant | COMMIT",
        "BEGIN | SET LOCAL ROLE {scope} | {work} | COMMIT",
        "SET ROLE {scope} | {work}",
    ],
    ids=["local", "session", "set_config", "reset before commit", "local role", "role"],
)
def test_work_for_another_tenant_or_role_is_no_repeat(db, guard, connect, script):
    a, b = (db.create_role("ROLE agent") for _ in range(2))
    db.execute("GRANT ALL ON credits, credits_id_seq TO PUBLIC")
    client = connect(guard(**WINDOW))
    rules = [send(client, script.format(scope=scope, work=LOG)) for scope in (a, b, a)]
    assert (rules, logged(db)) == ([None, None, "already_applied"], 2)


def test_a_search_path_that_a_function_sets_is_part_of_the_scope(db, guard, connect):
    client = connect(guard(**WINDOW))
    rules = []
    for schema in "aba":
        db.execute(f"""
            CREATE OR REPLACE FUNCTION enter() RETURNS void LANGUAGE plpgsql
                AS 'BEGIN SET LOCAL search_path = {schema}; END'
        """)
        rules.append(transact(client, "SELECT enter()", BUMP).rule)
    assert (rules, counters(db)) == ([None, None, "already_applied"], [1, 1])


def test_a_setting_whose_name_is_bound_is_part_of_the_scope(db, guard):
    client = dial(guard(**WINDOW))
    rules = []
    for tenant in "aba":
        enter = X("SELECT set_config($1, $2, true)", "request.tenant", tenant)
        rules.append(client.run(X("BEGIN"), enter, X(LOG), X("COMMIT"), Sync).rule)
    assert (rules, logged(db)) == ([None, None, "already_applied"], 2)


@pytest.mark.parametrize("name", ["search_path", "app.tenant"])
def test_startup_options_are_part_of_the_scope(db, guard, name):
    proxy = guard(**WINDOW)
    logins = [{"options": f"-c {name}=a"}, {"options": f"--{name}=b"}, {name: "a"}]
    work = LOG.replace("credits", "public.credits")
    rules = [dial(proxy, **login).sql(work).rule for login in logins]
    assert (rules, logged(db)) == ([None, None, "already_applied"], 2)


def test_a_retry_is_a_repeat_however_its_connection_came_to_the_scope(db, guard, connect):
    proxy = guard(**WINDOW)
    assert send(connect(proxy), f"SET app.tenant = 'a' | {LOG}") is None
    for script in (
        "BEGIN | SET LOCAL app.tenant = 'a' | {} | COMMIT",
        "SET app.tenant = 'b' | SELECT set_config('APP.TENANT', 'a', false) | {}",
        "SET app.other = 1 | RESET ALL | SET app.tenant = 'a' | {}",
        "BEGIN | SET LOCAL app.other = 1 | COMMIT | SET app.tenant = 'a' | {}",
        "SET app.tenant = 'a' | BEGIN | SET app.tenant = 'b' | ROLLBACK | {}",
        "SET app.tenant = 'a' | BEGIN; SAVEPOINT s; SET app.tenant = b; ROLLBACK TO s; {}; END",
        "SET app.tenant = 'a' | SET work_mem = '5MB' | SET application_name = again | {}",
    ):
        assert send(connect(proxy), script.format(LOG)) == "already_applied", script
    assert logged(db) == 1


def test_scope_settings_names_the_settings_that_count(db, guard, connect):
    client = connect(guard(scope_settings=["app.tenant*"], **WINDOW))
    script = "SET app.tenant_id = '{}' | SET app.request = {} | " + LOG
    rules = [send(client, script.format(tenant, number)) for number, tenant in enumerate("aba")]
    assert (rules, logged(db)) == ([None, None, "already_applied"], 2)


ENTERING = [
    "SET LOCAL app.tenant = '{}'",
    "SET app.tenant TO {}",
    "SELECT set_config('app.tenant', '{}', true)",
    "SET LOCAL search_path = {}, public",
]


@pytest.mark.parametrize("enter", ENTERING)
@pytest.mark.parametrize("level", ["READ COMMITTED", "REPEATABLE READ"])
def test_a_key_that_another_tenant_used_is_not_called_done(db, guard, connect, enter, level):
    proxy = guard()
    first, second = connect(proxy), connect(proxy)
    second.each(f"BEGIN ISOLATION LEVEL {level}", enter.format("b"), READ)
    transact(first, enter.format("a"), keyed(LOG)).ok()
    error = refused(second.sql(keyed(LOG)), "key_reused")
    assert (error.detail, "credits" in error.message) == (None, False)
    refused(transact(connect(proxy), enter.format("a"), keyed(LOG)), "already_applied")
    assert logged(db) == 1


def seen_by(client, enter):
    """The receipt's outcome, the writes in the history, and what the ledger says of the key."""
    client.each("BEGIN", enter)
    receipt, history = client.show("receipt"), client.show("history")
    status, stored = client.sql("SELECT * FROM pgguard.outcome('k')").ok().rows[0]
    client.each("ROLLBACK")
    return receipt["outcome"], "credits" in json.dumps(history), status, stored is not None


@pytest.mark.parametrize("enter", ENTERING)
def test_receipts_and_history_stay_with_their_tenant(guard, connect, enter):
    proxy = guard()
    worker = connect(proxy)
    transact(worker, enter.format("a"), keyed(LOG)).ok()
    assert worker.show("receipt")["outcome"] == "committed"
    for client in connect(proxy), worker:
        assert seen_by(client, enter.format("b")) == ("unknown", False, "key_reused", False)
        assert seen_by(client, enter.format("a")) == ("committed", True, "committed", True)
    assert connect(proxy).show("receipt")["outcome"] == "unknown"


def test_a_tenant_may_come_from_a_parameter_or_the_dsn_and_leaves_with_a_reset(guard):
    proxy = guard()
    worker = dial(proxy)
    enter = X("SELECT set_config('app.tenant', $1, true)", "a b")
    worker.run(X("BEGIN"), enter, X(LOG), X("RESET ALL"), X("COMMIT"), Sync).ok()
    tenants = [dial(proxy, options=f"-c app.tenant={each}") for each in (r"a\ b", "a")]
    outcomes = [client.show("receipt")["outcome"] for client in (*tenants, worker)]
    assert outcomes == ["committed", "unknown", "unknown"]


@pytest.fixture
def run(tmp_path):
    (tmp_path / "job.sql").write_text(BUMP)

    def run_in(proxy, schema, *flags, command=pgguard):
        dsn = proxy.dsn_for(options=f"-c search_path={schema}")
        done = command("run", "--dsn", dsn, *flags, tmp_path / "job.sql")
        receipt = json.loads(done.stdout)
        return receipt["error"]["rule"] if done.returncode else receipt["outcome"]

    return run_in


def test_a_file_runs_once_in_each_scope_but_a_key_serves_only_one(db, guard, run):
    proxy = guard()
    assert [run(proxy, schema) for schema in "aba"] == ["committed"] * 2 + ["already_applied"]
    assert [run(proxy, schema, "--key=k") for schema in "ab"] == ["committed", "key_reused"]
    assert counters(db) == [2, 1]


def test_a_file_that_the_release_ran_counts_as_run_in_every_scope(db, guard, run):
    db.execute("DROP SCHEMA pgguard CASCADE")
    release.FIRST.pgguard("ledger", "install", "--dsn", db.admin_dsn)
    assert run(guard(env=release.FIRST.env()), "a", command=release.FIRST.pgguard) == "committed"
    db.install_ledger()
    proxy = guard()
    assert [run(proxy, schema) for schema in "ab"] == ["already_applied"] * 2
    assert counters(db) == [1, 0]
