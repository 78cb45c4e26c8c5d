"""A client's values reach Postgres and come back to that client, and go nowhere else."""

import hashlib
from contextlib import suppress

import psycopg
import pytest

from support import wait_until
from support.proxy import policy_toml

MARKER = "zq7marker"

STATEMENTS = [
    f"SELECT '{MARKER}', E'{MARKER}\\n', $tag${MARKER}$tag$, U&'{MARKER}', 'a'\n'{MARKER}'",
    f"SELECT 1 /* {MARKER} /* nested */ {MARKER} */ -- {MARKER}",
    f"SELECT '{MARKER}'::int",
    f"SELECT '{MARKER}",
    f"SELEC '{MARKER}' /* {MARKER}",
    f"SELECT 1 '{MARKER}'",
    f"INSERT INTO notes VALUES ('{MARKER}')",
    f"BEGIN; INSERT INTO notes VALUES ('{MARKER}'), ('{MARKER}'); COMMIT",
    f"BEGIN; DO $$ BEGIN RAISE NOTICE '{MARKER}'; RAISE '{MARKER}'; END $$; COMMIT",
    f"BEGIN; ALTER ROLE CURRENT_USER PASSWORD '{MARKER}'; ROLLBACK",
    f"BEGIN; COMMENT ON TABLE t IS '{MARKER}'; NOTIFY channel, '{MARKER}'; COMMIT",
    f"BEGIN; CREATE FUNCTION f() RETURNS text LANGUAGE sql AS 'SELECT ''{MARKER}'''; COMMIT",
    f"BEGIN; INSERT INTO t VALUES (9); PREPARE TRANSACTION '{MARKER}'",
    f"SET my.setting = '{MARKER}'",
    f"SET my.setting = {MARKER}",
    f"SET statement_timeout = '{MARKER}'",
    *2 * [f"BEGIN /* pgguard key='{MARKER}' */; INSERT INTO t VALUES (1); COMMIT"],
    f"BEGIN /* pgguard key='{MARKER}' digest='{MARKER}' */; INSERT INTO t VALUES (2); COMMIT",
    f"BEGIN; SET LOCAL pgguard.key = '{MARKER}2'; INSERT INTO t VALUES (3); COMMIT",
    f"BEGIN /* pgguard key={MARKER} */",
    "SELECT * FROM notes",
    "SHOW pgguard.history",
]


@pytest.mark.parametrize("mode", ["enforce", "observe"])
def test_a_marker_appears_in_no_log_metric_or_page(db, guard, mode):
    db.install_ledger()
    db.execute("CREATE TABLE notes (text text UNIQUE)")
    role = db.create_role("IN ROLE agent")
    db.execute(f"ALTER ROLE {role} PASSWORD '{MARKER}'")
    check = {"name": "c", "tables": ["public.t"], "after": f"SELECT '{MARKER}' <> ''"}
    proxy = guard(policy_toml(mode=mode, check=[check]), flags=["--log-level=debug"])

    with pytest.raises(psycopg.OperationalError):
        proxy.connect(role, password=f"wrong {MARKER}")
    agent = proxy.connect(role, password=MARKER, options=f"-c my.option={MARKER}")
    echoed = 0
    for sql in STATEMENTS:
        try:
            agent.execute(sql)
        except psycopg.DatabaseError as error:
            echoed += MARKER in str(error)
            agent.execute("ROLLBACK")
    with suppress(psycopg.DataError):
        agent.execute("SELECT %s::int", [MARKER])
    with agent.transaction():
        agent.execute("INSERT INTO notes VALUES (%s)", [f"{MARKER} parameter"])
        with agent.cursor().copy("COPY notes FROM STDIN") as copy:
            copy.write_row([f"{MARKER} row"])
    keyed = proxy.connect(role, password=MARKER, options=f"-c pgguard.key={MARKER}3")
    keyed.execute("BEGIN; INSERT INTO t VALUES (4); COMMIT")
    wait_until(
        lambda: proxy.audit() and proxy.audit()[-1]["session"] != proxy.audit()[0]["session"]
    )

    outputs = {path: proxy.get(path)[1] for path in ("/metrics", "/status.json", "/readyz", "/")}
    assert proxy.stop() == 0
    outputs |= {"log": proxy.log(), "stdout": proxy.stdout(), "audit": proxy.audit_file.read_text()}
    leaks = [
        (name, line)
        for name, text in outputs.items()
        for line in text.split("\n")
        if MARKER in line
    ]
    assert leaks == []

    assert echoed >= 5
    assert {f"{MARKER} parameter", f"{MARKER} row"} <= set(db.column("SELECT text FROM notes"))
    assert len(proxy.audit()) >= len(STATEMENTS)
    if mode == "enforce":
        assert hashlib.sha256(MARKER.encode()).hexdigest() in outputs["audit"]
