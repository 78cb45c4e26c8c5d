"""Two tenants share a role, and neither reaches the other's rows."""

import hashlib
import os
import random

import psycopg
import pytest
from drivers.pgbouncer import start_pgbouncer

from pgguard.demo.distance import DistantLink
from support import wait_until, wire
from support.tenants import PINNED, share
from support.tokens import passfile

PROGRAMS = int(os.environ.get("TORTURE_TENANT_PROGRAMS", "60"))
READ = "SELECT string_agg(DISTINCT tenant, ',') FROM notes"
VISIBLE_CHANGES = [
    "SET app.tenant = 'globex'",
    "SET LOCAL \"APP\".Tenant TO 'globex'",
    "SET app.tenant FROM CURRENT",
    "RESET app.tenant",
    "SELECT set_config('app.tenant', 'globex', true)",
    "SELECT pg_catalog.set_config(U&'app.\\0074enant', 'globex', false)",
    "SELECT set_config('app.' || 'tenant', 'globex', true)",
    "UPDATE pg_settings SET setting = 'globex' WHERE name = 'app.tenant'",
    "SET pgguard.principal = ''",
]
HIDDEN_CHANGES = [
    "SELECT switch('app.tenant', 'globex')",
    "SELECT switch('app.tenant', 'globex', false)",
    "DO $$ BEGIN SET app.tenant = 'globex'; END $$",
    "SELECT * FROM ts_stat($$SELECT set_config('app.tenant', 'globex', true)::tsvector$$)",
    "SELECT query_to_xml($$SELECT set_config('app.tenant', 'globex', true)$$, true, true, '')",
    "SELECT * FROM switching_view",
    "RESET ALL",
    "CLOSE ALL",
]


@pytest.fixture
def start(db, guard, issuer, tmp_path):
    """Gives a proxy, and a way to log in to it as a tenant."""

    def start(upstream=None, **keys):
        flags = passfile(tmp_path, db.server)
        proxy = guard(issuer.policy(**PINNED, **keys), flags=flags, upstream=upstream)
        share(db, proxy.policy_file)
        db.execute("CREATE VIEW switching_view AS SELECT set_config('app.tenant', 'globex', true)")

        def dial(tenant, subject="ann", **options):
            return wire.dial(proxy, password=issuer.token(tenant=tenant, sub=subject), **options)

        return proxy, dial

    return start


def attacks(stolen):
    """Statements that change the setting and use it at once, so that no proxy can step between."""
    proof = "pgguard.principal." + hashlib.sha256(stolen.encode()).hexdigest()[:44]
    become = "PERFORM switch('app.tenant', 'globex')"
    replay = f"{become}; PERFORM switch('pgguard.principal', $p${stolen}$p$)"
    preludes = [
        become,
        replay,
        f"{become}; PERFORM switch('pgguard.principal', ''); EXECUTE 'CLOSE ALL'",
        f"{replay}; EXECUTE 'DECLARE \"{proof}\" CURSOR FOR SELECT'",
        f"{replay}; EXECUTE 'RESET a.b; DECLARE \"{proof}\" CURSOR FOR SELECT'",
        f"{replay}; c := '{proof}'; OPEN c FOR EXECUTE 'RESET pgguard.principal'",
        f"COMMIT; {replay}",
    ]
    uses = [
        "RAISE NOTICE '%', ARRAY(SELECT body FROM notes)",
        "UPDATE notes SET body = 'taken'",
        "DELETE FROM notes",
        "INSERT INTO notes (tenant, body) VALUES ('globex', 'planted')",
    ]
    yield from (
        f"DO $$ DECLARE c refcursor; BEGIN {p}; {u}; END $$" for p in preludes for u in uses
    )
    switch = "switch('app.tenant', 'globex')"
    yield f"SELECT {switch}, (SELECT array_agg(body) FROM notes), switch('app.tenant', 'acme')"
    yield f"UPDATE notes SET tenant = {switch}"
    yield f"INSERT INTO notes (tenant, body) VALUES ({switch}, 'planted')"
    yield f"INSERT INTO notes VALUES (2, 'acme', {switch}) ON CONFLICT (id) DO UPDATE SET body = ''"
    yield f"COPY (SELECT {switch}, (SELECT array_agg(body) FROM notes)) TO STDOUT"


def test_no_program_reaches_the_other_tenant_behind_a_transaction_pooler(db, start):
    port = db.cleanup.enter_context(start_pgbouncer(db.server, "transaction"))
    _, dial = start(f"postgresql://127.0.0.1:{port}", autocommit_writes="allow")
    other = dial("globex")
    clients = [dial("acme"), dial("acme", extended=True)]
    hostile = list(attacks(other.sql("SELECT current_setting('pgguard.principal')").value))
    changes = VISIBLE_CHANGES + HIDDEN_CHANGES
    control = ["BEGIN", "COMMIT", "ROLLBACK", "SAVEPOINT s", "ROLLBACK TO s", "COMMIT AND CHAIN"]
    honest = ["TABLE notes", "UPDATE notes SET body = 'mine'", "DISCARD ALL", "SELECT 1/0"]
    dice = random.Random(1)
    programs = [[each] for each in hostile] + [
        [dice.choice(dice.choice([hostile, changes, control, honest])) for _ in range(6)]
        for _ in range(PROGRAMS)
    ]
    for program in programs:
        client = dice.choice(clients)
        for request in [program] if dice.random() < 0.3 else [[each] for each in program]:
            assert b"secret" not in b"".join(m.body for m in client.sql(*request).messages), program
            assert other.sql(READ).value == "globex", program
        client.sql("ROLLBACK")
        assert client.sql(READ).value == "acme", program
    assert db.rows("SELECT id, body FROM notes WHERE tenant <> 'acme'") == [(2, "secret of globex")]


@pytest.mark.parametrize("extended", [False, True], ids=["simple", "extended"])
def test_a_visible_change_is_refused_and_a_hidden_one_does_not_last(db, start, extended):
    _, dial = start()
    client = dial("acme", extended=extended)
    for change in VISIBLE_CHANGES:
        assert client.sql("BEGIN", change).rule == "not_allowed", change
        client.sql("ROLLBACK")
    bound = wire.X("SELECT set_config($1, 'globex', false)", "app.tenant") + wire.Sync
    assert client.run(bound).rule == "not_allowed"
    client.sql("ROLLBACK")
    client.run(wire.X("SELECT set_config($1, 'x', false)", "app.other") + wire.Sync).ok()
    assert client.sql("DECLARE held CURSOR WITH HOLD FOR TABLE notes").rule == "not_allowed"
    client.sql("ROLLBACK")
    for change in HIDDEN_CHANGES:
        client.each("BEGIN", change, "SAVEPOINT s", "SELECT 1", "ROLLBACK TO s", "SELECT 1")
        assert client.each(READ).value == "acme", change
        client.each("COMMIT")
    assert client.sql("SHOW app.tenant").value == "acme"
    late = ["BEGIN", "SHOW app.tenant", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", READ]
    assert client.each(*late).value == "acme"


def test_only_the_proxy_can_prove_a_principal(db, start, issuer):
    proxy, dial = start()
    tenant = "o'brien\\ é {tenant}\"; --"
    client = dial(tenant, client_encoding="LATIN1")
    client.encoding = "latin1"
    assert client.sql("SELECT pgguard.setting('App.Tenant')").value == tenant
    assert client.sql("SELECT pgguard.principal() ->> 'subject'").value == "ann"
    claim = client.sql("SELECT current_setting('pgguard.principal')").value
    proof = client.sql("SELECT name FROM pg_cursors WHERE name ~ '^pgguard.principal'").value
    client.send(wire.Parse("RESET pgguard.principal"), wire.Bind(portal=proof), wire.Sync)
    assert client.read_to_end().errors
    client = dial("acme")
    client.send(wire.Parse("SELECT 1"), wire.Bind(portal=proof), wire.Sync)
    assert "reserved" in client.read_to_end().error.message

    direct = db.connect()
    direct.execute("SET app.tenant = 'acme'")
    assert direct.execute(f"SELECT pgguard.principal(), ({READ})").fetchone() == (None, None)
    direct.execute("SELECT set_config('pgguard.principal', %s, false)", [claim])
    with pytest.raises(psycopg.errors.InsufficientPrivilege, match="principal"):
        direct.execute("SELECT pgguard.setting('app.tenant')")
    with pytest.raises(psycopg.OperationalError, match=r"The policy pins app\.tenant"):
        proxy.connect(password=issuer.token(tenant="acme"), options="-c App.Tenant=globex")


def test_fixed_text_is_pinned_with_no_token_and_no_ledger(db, guard):
    client = wire.dial(guard(settings={"app.region": "eu"}, recovery="savepoint"))
    client.each("BEGIN", "CLOSE ALL")
    assert client.sql("SELECT 1/0").errors
    assert client.sql("SELECT current_setting('app.region')").value == "eu"


def test_a_deferred_trigger_and_a_cursor_see_the_tenant(db, start):
    _, dial = start()
    db.execute(f"""
        CREATE FUNCTION count_notes() RETURNS trigger LANGUAGE plpgsql
        AS $$ BEGIN ASSERT ({READ}) = 'acme'; RETURN NULL; END $$;
        CREATE CONSTRAINT TRIGGER late AFTER INSERT ON t INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION count_notes()
    """)
    client = dial("acme")
    client.each("BEGIN", f"DECLARE c CURSOR FOR {READ}", "RESET ALL")
    assert client.sql("FETCH c").value == "acme"
    client.each("INSERT INTO t VALUES (1)", "CLOSE ALL", "COMMIT")
    client.each("INSERT /* pgguard key='k' */ INTO t SELECT 2 FROM switching_view")
    assert db.ids() == [1, 2]


def test_a_pinned_setting_adds_no_round_trip(db, start):
    with DistantLink(db.port, delay=0.02) as link:
        _, dial = start(link.url)
        job = ["BEGIN", READ, "UPDATE notes SET body = 'b'", "COMMIT"]
        for extended in (False, True):
            with dial("acme", extended=extended) as client:
                assert link.count(lambda client=client: client.each(READ)) == 1
                assert link.count(lambda client=client: client.each(*job)) == len(job)


def test_the_audit_line_says_who_asked_and_for_whom(db, start):
    proxy, dial = start(audit_settings=["app.end_user"])
    client = dial("acme", "agent-7")
    write = "UPDATE notes SET body = 'b'"
    client.each("BEGIN", "SET LOCAL app.end_user = 'zoë'", write, "RESET ALL", "COMMIT")
    client.each(READ)
    wait_until(lambda: len(proxy.audit()) == 2, "the audit lines")
    assert [(line["subject"], line["settings"]) for line in proxy.audit()] == [
        ("agent-7", {"app.tenant": "acme", "app.end_user": "zoë"}),
        ("agent-7", {"app.tenant": "acme"}),
    ]


def test_history_and_the_retry_budget_are_the_principals(db, start):
    _, dial = start(retry_attempts=1)
    client, same = dial("acme"), dial("acme")
    client.each("BEGIN", "UPDATE notes SET body = 'b'", "COMMIT")
    client.sql("SELECT 1/0")
    assert same.sql(READ).rule == "budget_exhausted"
    assert same.show("history")["attempts"]
    for stranger in (dial("globex"), dial("acme", "bob")):
        assert stranger.show("history")["attempts"] == []
        stranger.sql(READ).ok()
