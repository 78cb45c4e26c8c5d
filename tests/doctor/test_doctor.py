import json

import psycopg
import pytest
import tomli_w
from click.testing import CliRunner
from drivers.pgbouncer import start_pgbouncer

from pgguard.cli.main import main
from support import wait_until
from support.journal import watch
from support.proxy import policy_toml


@pytest.fixture
def role(db):
    """A role with no privileges of its own, in a database that has a ledger."""
    db.install_ledger()
    db.execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    return db.create_role()


@pytest.fixture
def doctor(db, role, tmp_path):
    """Runs the command as `role`, and gives each finding's grade and objects by its id."""

    def run(**keys):
        arguments = ["doctor", "--json", "--dsn", db.dsn_for(role)]
        if keys:
            (tmp_path / "policy.toml").write_text(policy_toml(**keys))
            arguments += ["--policy", str(tmp_path / "policy.toml")]
        result = CliRunner().invoke(main, arguments, catch_exceptions=False)
        findings = json.loads(result.stdout)["findings"]
        assert all(finding["fix"] and "{" not in finding["fix"] for finding in findings)
        assert result.exit_code == any(finding["grade"] == "critical" for finding in findings)
        return {finding["id"]: (finding["grade"], finding["objects"]) for finding in findings}

    return run


def test_a_role_that_can_only_read_has_no_findings(db, role, doctor):
    db.execute(f"GRANT SELECT ON accounts TO {role}")
    assert doctor() == {}
    assert doctor(allow=["read"], tables=["public.*"]) == {}


def test_a_superuser_within_reach_of_set_role_is_the_one_finding(db, role, doctor):
    boss = db.create_role("SUPERUSER")
    db.execute(f"ALTER ROLE {role} NOINHERIT; GRANT {boss} TO {role}")
    assert doctor() == {"superuser": ("critical", [boss])}


def test_attributes_and_built_in_roles_are_graded(db, role, doctor):
    db.execute(
        f"""ALTER ROLE {role} BYPASSRLS CREATEROLE REPLICATION;
        GRANT pg_read_server_files, pg_signal_backend TO {role};
        GRANT EXECUTE ON FUNCTION lo_export TO {role}"""
    )
    assert doctor() == {
        "server_files": ("critical", ["lo_export(oid,text)", "pg_read_server_files"]),
        "bypassrls": ("critical", [role]),
        "createrole": ("critical", [role]),
        "replication": ("warning", [role]),
        "broad_roles": ("warning", ["pg_signal_backend"]),
    }


def test_owned_and_writable_tables_are_listed(db, role, doctor):
    db.execute(
        f"""ALTER TABLE t OWNER TO {role}; GRANT UPDATE (total) ON orders TO {role};
        CREATE SCHEMA own AUTHORIZATION {role};
        CREATE SCHEMA shut; CREATE TABLE shut.a (); GRANT ALL ON shut.a TO {role}"""
    )
    assert doctor() == {
        "ownership": ("warning", ["public.t", "schema own"]),
        "can_create": ("note", ["own"]),
        "writable_tables": ("note", ["public.orders", "public.t"]),
    }


def test_functions_that_reach_past_the_policy_are_listed_until_revoked(db, doctor):
    db.execute(
        """CREATE SCHEMA links; GRANT USAGE ON SCHEMA links TO PUBLIC;
        CREATE EXTENSION dblink SCHEMA links;
        CREATE FUNCTION boost() RETURNS int SECURITY DEFINER RETURN 1;
        CREATE FUNCTION public.lower(int) RETURNS int RETURN 1"""
    )
    assert doctor() == {
        "dblink": ("critical", ["links.dblink", "links.dblink_exec"]),
        "security_definer": ("warning", ["public.boost()"]),
        "shadowed_builtin": ("warning", ["public.lower(integer)"]),
    }
    db.execute(
        """REVOKE USAGE ON SCHEMA links FROM PUBLIC; REVOKE EXECUTE ON FUNCTION boost FROM PUBLIC;
        ALTER FUNCTION public.lower(int) STABLE"""
    )
    assert doctor() == {}


def test_a_writable_foreign_table_is_listed(db, role, doctor):
    db.execute(
        f"""CREATE FOREIGN DATA WRAPPER inert; CREATE SERVER nowhere FOREIGN DATA WRAPPER inert;
        CREATE FOREIGN TABLE far (id int) SERVER nowhere; GRANT INSERT ON far TO {role}"""
    )
    assert doctor()["foreign_writes"] == ("warning", ["public.far"])


def test_a_ledger_that_the_role_could_forge_is_critical(db, role, doctor):
    db.execute(f"GRANT DELETE ON pgguard.markers TO {role}")
    assert doctor() == {"ledger_writable": ("critical", ["pgguard.markers"])}


def test_a_missing_ledger_is_as_grave_as_the_profile_makes_it(db, doctor):
    db.execute("DROP SCHEMA pgguard CASCADE")
    assert doctor() == {"ledger_missing": ("warning", [db.name])}
    assert doctor(require_key=True) == {"ledger_missing": ("critical", [db.name])}
    assert doctor(allow=["read"]) == {"ledger_missing": ("note", [db.name])}


def test_checks_that_guard_nothing_or_cannot_run_are_critical(db, role, doctor):
    db.execute(
        f"""CREATE VIEW v AS TABLE t; GRANT SELECT ON t TO {role};
        CREATE FUNCTION is_fine() RETURNS bool STABLE RETURN true;
        ALTER ROLE {role} SET track_counts = off"""
    )
    findings = doctor(
        check=[
            {"name": "typo", "tables": ["public.acounts", "public.v"], "together": True},
            {"name": "shut", "tables": ["public.t"], "unchanged": "SELECT 1 FROM public.orders"},
            {"name": "number", "tables": ["public.t"], "after": "SELECT count(*) FROM public.t"},
            {"name": "call", "tables": ["public.t"], "after": "SELECT is_fine() FROM public.t"},
            {"name": "fine", "tables": ["public.t"], "after": "SELECT '%' = '%' FROM public.t"},
        ]
    )
    assert findings["check_table_missing"] == ("critical", ["public.acounts", "public.v"])
    assert findings["track_counts_off"][0] == "critical"
    number, shut = findings["check_query_broken"][1]
    assert number.startswith("number: argument of IS TRUE must be type boolean")
    assert shut == "shut: permission denied for table orders"


def test_other_ways_to_a_denied_table_are_found(db, role, doctor):
    db.execute(
        f"""CREATE TABLE secrets (id int) PARTITION BY LIST (id);
        CREATE TABLE part PARTITION OF secrets DEFAULT;
        CREATE VIEW near AS TABLE part; CREATE VIEW far AS TABLE near; CREATE VIEW other AS TABLE t;
        GRANT SELECT ON secrets, part, far, other TO {role}"""
    )
    assert doctor(deny_tables=["public.secrets", "public.secrest"]) == {
        "denied_table_exposed": ("critical", ["public.far", "public.part"]),
        "guarded_by_policy_only": ("warning", ["public.secrets"]),
        "matches_nothing": ("warning", ["deny_tables: public.secrest"]),
    }


@pytest.mark.parametrize(
    ("set_up", "is_open"),
    [
        ("GRANT SELECT ON events TO {role}", False),
        ("GRANT ALL ON events, middle, leaf TO {role}", False),
        ("GRANT SELECT (id) ON events, middle, leaf TO {role}", False),
        ("GRANT SELECT (id) ON events, middle TO {role}; GRANT SELECT ON leaf TO {role}", True),
        ("GRANT SELECT ON events, middle, leaf TO {role}; GRANT DELETE ON leaf TO PUBLIC", True),
        ("{secure events}; GRANT SELECT ON events, leaf TO {role}", True),
        ("{secure events}; {secure middle}; GRANT SELECT ON events, middle, leaf TO {role};"
         "ALTER TABLE leaf ENABLE ROW LEVEL SECURITY", False),
        ("{secure middle}; {secure leaf}; GRANT SELECT ON events, leaf TO {role};"
         "GRANT SELECT ON middle TO {role}; ALTER TABLE leaf OWNER TO {role}", True),
        ("{secure events}; {secure middle}; {secure leaf}; CREATE POLICY b ON leaf USING (true);"
         "GRANT SELECT ON events, middle, leaf TO {role}", True),
    ],
)  # fmt: skip
def test_a_partition_that_is_more_open_than_its_parent_is_critical(
    db, role, doctor, set_up, is_open
):
    db.execute("""
        CREATE TABLE events (gone int, id int, secret text) PARTITION BY LIST (id);
        ALTER TABLE events DROP gone; CREATE INDEX ON events ((id + 1));
        CREATE TABLE middle PARTITION OF events DEFAULT PARTITION BY LIST (id);
        CREATE TABLE leaf PARTITION OF middle DEFAULT
    """)
    secure = {
        f"secure {table}": f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY; CREATE POLICY a ON "
        f"{table} USING (EXISTS (SELECT FROM t WHERE t.id = {table}.id))"
        for table in ("events", "middle", "leaf")
    }
    db.execute(set_up.format(role=role, **secure))
    assert doctor().get("child_more_open") == (("critical", ["public.leaf"]) if is_open else None)


def test_a_childs_own_columns_do_not_make_it_more_open(db, role, doctor):
    db.execute(f"""
        CREATE TABLE parent (id int, secret text); CREATE TABLE child (own text) INHERITS (parent);
        GRANT SELECT (id) ON parent TO {role}; GRANT SELECT (id, own) ON child TO {role}
    """)
    assert doctor() == {}
    db.execute(f"GRANT SELECT (secret) ON child TO {role}")
    assert doctor() == {"child_more_open": ("critical", ["public.child"])}


def test_a_pin_that_hides_a_schema_of_the_logins_own_path_is_critical(db, role, doctor):
    db.execute(f"CREATE SCHEMA {role} AUTHORIZATION {role}")
    assert doctor(search_path=["public"])["search_path_hides"] == ("critical", [role])
    assert "search_path_hides" not in doctor(search_path=[role, "public"])


def test_a_profile_that_holds_nothing_back_is_reported(db, role, doctor):
    db.execute(f"GRANT INSERT ON t TO {role}")
    assert doctor(allow=["read"])["guarded_by_policy_only"] == ("warning", ["public.t"])
    assert doctor(mode="observe")["observe_mode"] == ("warning", ["agents"])
    assert doctor(users=["somebody_else"])["no_profile"] == ("critical", [role])


def test_the_text_report_is_safe_for_a_terminal(db):
    db.execute('CREATE TABLE "a\x1b[2J" ()')
    result = CliRunner().invoke(main, ["doctor", "--dsn", db.dsn], color=True)
    assert result.exit_code == 0
    assert "Fix: REASSIGN OWNED BY agent" in result.output
    assert "\x1b[2J" not in result.output
    assert r"a\x1b[2J" in result.output


def test_a_login_that_fails_exits_2_without_showing_the_password(db):
    for dsn in (db.dsn.replace(db.password, "hunter2"), "hunter2"):
        result = CliRunner().invoke(main, ["doctor", "--dsn", dsn])
        assert result.exit_code == 2
        assert "hunter2" not in result.output


def test_behind_a_poolers_alias_the_profile_is_the_one_that_the_proxy_picks(db, guard, tmp_path):
    profiles = [{"name": name, "databases": [name]} for name in ("bank", "alias")]
    policy = tomli_w.dumps({"version": 1, "profile": profiles})
    with start_pgbouncer(db.server, "session") as port:
        proxy = guard(policy, upstream=f"postgresql://127.0.0.1:{port}")
        psycopg.connect(db.server.dsn("alias", "agent", proxy.port)).close()
        (opened,) = wait_until(lambda: proxy.events("session_opened"))
        arguments = ["--dsn", db.server.dsn("alias", "agent", port), "--policy", proxy.policy_file]
        report = json.loads(
            CliRunner().invoke(main, ["doctor", "--json", *map(str, arguments)]).stdout
        )
    assert (report["database"], report["profile"], opened["profile"]) == ("bank", "alias", "alias")


def test_the_keys_for_frameworks_are_held_against_the_database(db, role, doctor):
    db.execute(f"""
        CREATE SCHEMA closed;
        CREATE TABLE state (id int PRIMARY KEY);
        CREATE TABLE state_blobs (id int REFERENCES state ON DELETE CASCADE);
        GRANT SELECT, UPDATE ON t, orders TO {role};
        REVOKE TEMPORARY ON DATABASE {db.name} FROM PUBLIC
    """)
    found = doctor(
        search_path=["public", "closed", "missing"],
        write_tables=["public.t", "public.tt"],
        autocommit_tables=["public.state"],
        temporary_objects=True,
    )
    assert found["search_path_unusable"] == ("warning", ["closed", "missing"])
    assert found["guarded_by_policy_only"] == ("warning", ["public.orders"])
    assert found["matches_nothing"] == ("warning", ["write_tables: public.tt"])
    assert found["autocommit_table_reaches_further"] == ("warning", ["public.state"])
    assert found["temporary_not_granted"] == ("warning", [db.name])
    assert "autocommit_table_reaches_further" not in doctor(autocommit_tables=["public.state*"])


def test_applying_needs_connections_to_spare(db, role, doctor):
    keys = {"approve_tables": ["*.orders"], "apply_approved": True}
    assert doctor(**keys) == {}
    db.execute(f"ALTER ROLE {role} CONNECTION LIMIT 3")
    assert doctor(**keys) == {"too_few_connections": ("note", [role])}


def test_a_profile_that_asks_needs_a_ledger_and_someone_else_to_decide(db, role, doctor):
    keys = {"approve_tables": ["*.orders"], "approval_ignores": ["*.total"]}
    assert doctor(**keys) == {}
    db.execute("INSERT INTO pgguard.approvers VALUES (%s, 'postgres', now())", [role])
    assert doctor(approve_tables=["*.order"], approval_ignores=["*.totl"]) == {
        "agent_is_approver": ("critical", [role]),
        "ignores_nothing": ("note", ["*.totl"]),
        "matches_nothing": ("warning", ["approve_tables: *.order"]),
    }
    db.execute("DROP SCHEMA pgguard CASCADE")
    assert doctor(**keys)["approvals_missing"] == ("critical", [db.name])


def test_a_sum_that_the_journal_cannot_give_is_critical(db, doctor):
    def problems(table, name):
        check = {"name": "c", "tables": [f"public.{table}"], "conserves": name}
        return doctor(journal=True, check=[check]).get("conserves_broken", (None, []))[1]

    db.execute("GRANT SELECT ON accounts, orders TO PUBLIC; REVOKE SELECT ON t FROM agent")
    watch(db, "accounts", "t")
    assert problems("accounts", "balance") == []
    assert problems("accounts", "balanse") == ["c: public.accounts has no numeric column balanse"]
    assert problems("t", "id") == ["c: public.t hides id in some or all rows"]
    assert problems("orders", "region") == [
        "c: public.orders has no numeric column region",
        "c: public.orders is not watched",
    ]
