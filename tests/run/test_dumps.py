"""`pgguard run` restores pg_dump's plain output, untouched."""

import json
from io import BytesIO

import pytest

from pgguard.run.batches import BATCH_SEMICOLONS
from pgguard.run.file import read_unit
from support import ROOT, pgguard, program, run

CLINIC = r"""
    CREATE SCHEMA clinic;
    CREATE TYPE clinic.state AS ENUM ('booked', 'seen');
    CREATE TABLE clinic.patients (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, note text);
    CREATE TABLE clinic.visits (id serial, patient int REFERENCES clinic.patients, at date,
        state clinic.state) PARTITION BY RANGE (at);
    CREATE TABLE clinic.all_visits PARTITION OF clinic.visits DEFAULT;
    CREATE MATERIALIZED VIEW clinic.load AS SELECT count(*) FROM clinic.visits;
    CREATE FUNCTION clinic.two() RETURNS int BEGIN ATOMIC SELECT 1; SELECT 2; END;
    CREATE FUNCTION clinic.pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
    CREATE TRIGGER pass BEFORE INSERT ON clinic.visits FOR EACH ROW EXECUTE FUNCTION clinic.pass();
    ALTER TABLE clinic.visits ENABLE ROW LEVEL SECURITY;
    CREATE POLICY own ON clinic.visits USING (patient = 1);
    GRANT SELECT ON clinic.patients TO PUBLIC;
    COMMENT ON TABLE clinic.patients IS 'Zoë''s; list';
    INSERT INTO clinic.patients (note) VALUES (E'one\r\ntwo\rthree'), ('C:\new é'), (NULL),
        (E'\n\\restrict abc\nCOMMIT;\n');
    INSERT INTO clinic.visits (patient, at, state) VALUES (1, '2020-02-29', 'seen');
    SELECT lo_from_bytea(0, 'scan')
"""


def dump(db, *flags):
    dumped = run(program("pg_dump"), "--exclude-schema=pgguard", *flags, db.dsn, text=False)
    assert dumped.returncode == 0, dumped.stderr
    return dumped.stdout


def comparable(content):
    return [line for line in content.split(b"\n") if b"restrict " not in line or b"abc" in line]


@pytest.fixture
def source(new_db, db):
    source = new_db()
    for each in source, db:
        each.execute("DROP TABLE accounts, transfers, orders, credits, t")
    source.connect().execute(CLINIC)
    db.install_ledger()
    return source


def restore(proxy, content, tmp_path):
    (tmp_path / "dump.sql").write_bytes(content)
    result = pgguard("run", "--dsn", proxy.dsn, tmp_path / "dump.sql")
    assert result.stdout, result.stderr
    return result.returncode, json.loads(result.stdout)


@pytest.mark.parametrize("flag", ["--schema-only", "--inserts"])
def test_a_dump_is_restored_exactly_and_once(db, source, guard, tmp_path, flag):
    proxy = guard()
    flags = [flag, "--exclude-schema=public"]
    for outcome in "committed", "already_applied":
        status, report = restore(proxy, dump(source, *flags), tmp_path)
        assert (status, report["outcome"]) == (0, outcome), report
    assert comparable(dump(db, *flags)) == comparable(dump(source, *flags))


def test_the_shipped_policy_names_the_clause_that_it_refuses(db, source, guard, tmp_path):
    proxy = guard((ROOT / "config" / "migrations.toml").read_text())
    flags = ["--schema-only", "--table=clinic.patients"]
    db.execute("CREATE SCHEMA clinic AUTHORIZATION agent")
    status, report = restore(proxy, dump(source, *flags), tmp_path)
    assert status == 3
    assert 'ALTER TABLE ... OWNER TO: allow lacks "admin"' in report["error"]["message"]
    assert restore(proxy, dump(source, *flags, "--no-owner", "--no-privileges"), tmp_path)[0] == 0
    assert db.rows("TABLE clinic.patients") == []


def test_a_dump_that_was_saved_on_windows_is_the_same_dump(source):
    content = dump(source, "--inserts")
    saved = b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n")
    assert read_unit(BytesIO(saved), None).parts == read_unit(BytesIO(content), None).parts


def test_a_file_too_long_for_one_request_is_still_one_transaction(db, guard, tmp_path):
    db.install_ledger()
    proxy = guard()
    lines = [f"SELECT AS_{n} FROM (SELECT 1) one(as_{n});" for n in range(3 * BATCH_SEMICOLONS)]
    lines[0] = "BEGIN; INSERT INTO t VALUES (1);"
    lines[BATCH_SEMICOLONS - 3] = (
        "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT 1; SELECT 2; SELECT 3; END;"
    )
    status, report = restore(proxy, "\n".join([*lines, "SELECT nope; COMMIT;"]).encode(), tmp_path)
    assert (status, report["error"]["line"], db.ids()) == (1, len(lines) + 1, [])
    assert restore(proxy, "\n".join([*lines, "COMMIT;"]).encode(), tmp_path)[0] == 0
    assert (db.ids(), db.value("SELECT f()")) == ([1], 3)
