import pytest

from pgguard.sql.analysis import analyze
from pgguard.sql.facts import Dialect


@pytest.mark.parametrize(
    ("sql", "destroys", "restructures"),
    [
        ("DROP TABLE IF EXISTS s.a", "drops table s.a", False),
        ("DROP TABLE a, b, c, d, e CASCADE", "drops tables a, b, c and 2 more", True),
        ("TRUNCATE a", "truncates table a", False),
        ("TRUNCATE a CASCADE", "truncates table a", True),
        ("DROP SCHEMA s", "drops schema s", True),
        ("DROP DATABASE d", "drops database d", True),
        ("DROP OWNED BY r", "drops all that a role owns", True),
        ("ALTER TABLE a ADD x int, DROP y CASCADE", "drops column a.y", True),
        (
            "ALTER TABLE a DROP x, ALTER y TYPE int",
            "drops column a.x and changes the type of column a.y",
            False,
        ),
        ("ALTER TYPE pair DROP ATTRIBUTE x", "drops column pair.x", False),
        ("ALTER TABLE a ADD x int REFERENCES b ON DELETE CASCADE, DROP CONSTRAINT c", "", False),
        ("ALTER TABLE a RENAME TO b", "", False),
        ("ALTER FOREIGN TABLE a DROP x", "", False),
        ("DROP VIEW v", "", False),
        ("DROP INDEX i", "", False),
        ("DROP TYPE t CASCADE", "", True),
        ("DROP FUNCTION f", "", True),
        ("ALTER SCHEMA a RENAME TO b", "", True),
        ("ALTER FUNCTION f SET SCHEMA s", "", True),
        ("ALTER TYPE mood RENAME VALUE 'a' TO 'b'", "", True),
        ("ALTER TYPE mood ADD VALUE 'a'", "", False),
        ("CREATE FUNCTION f() RETURNS int RETURN 1", "", False),
        ("CREATE OR REPLACE FUNCTION f() RETURNS int RETURN 1", "", True),
        ("VACUUM FULL", "", True),
        ("VACUUM", "", False),
        ("DO $$ BEGIN UPDATE a SET dropped = replace(x, 'a', 'b'); END $$", "", False),
        ("DO $$ BEGIN Truncate a; END $$", "", True),
        ("DO E'BEGIN \\x44ROP TABLE a; END'", "", True),
        ("DO $$ BEGIN EXECUTE q; END $$", "", True),
        ("DO $$ BEGIN CREATE OR REPLACE VIEW v AS SELECT 1; END $$", "", True),
        ("DO LANGUAGE plperl $$ 1 $$", "", True),
        ("DELETE FROM a", "", False),
    ],
)
def test_what_a_statement_destroys_and_restructures(sql, destroys, restructures):
    (statement,) = analyze(sql.encode(), Dialect()).statements
    assert (statement.destroys, statement.restructures) == (destroys, restructures)


@pytest.mark.parametrize(
    ("sql", "sweeps"),
    [
        ("UPDATE s.t SET a = 1, (b, c) = (2, 3)", [("update", "s.t", ("a", "b", "c"))]),
        ("WITH d AS (DELETE FROM t) UPDATE u SET a = 1 WHERE b", [("delete", "t", ())]),
        ("MERGE INTO t USING u ON true WHEN MATCHED THEN DELETE", [("change", "t", ())]),
        ("CREATE RULE r AS ON INSERT TO u DO ALSO DELETE FROM t", []),
    ],
)
def test_a_change_to_every_row_is_told_with_its_table_and_columns(sql, sweeps):
    (statement,) = analyze(sql.encode(), Dialect()).statements
    assert [(each.verb, str(each.table), each.columns) for each in statement.sweeps] == sweeps
