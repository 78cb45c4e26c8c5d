"""On generated schemas, `policy grants` gives a role no row or column that it lacked.

What the role can do is found by doing it, as each role that it can become, and rolling back.
"""

import random

import pytest

SCHEMAS_EACH = 15
COLUMNS = ("id", "tenant", "secret")
SHAPE = "(id int, tenant int, secret int)"
WRITES = ("INSERT", "UPDATE", "DELETE")

# An UPDATE or DELETE with no WHERE needs no SELECT, so a trigger tells which rows it reached.
PROBE = """
    CREATE SCHEMA probe; GRANT USAGE ON SCHEMA probe TO PUBLIC;
    CREATE FUNCTION probe.note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        PERFORM set_config('probe.rows', current_setting('probe.rows') || ' ' || OLD.id, true);
        RETURN NULL;
    END $$;
    CREATE FUNCTION probe.try(statement text) RETURNS text LANGUAGE plpgsql AS $$
    DECLARE reached text;
    BEGIN
        PERFORM set_config('probe.rows', '', true);
        IF statement LIKE 'SELECT%' THEN EXECUTE statement INTO reached;
        ELSIF statement ~ '^(INSERT|TRUNCATE)' THEN EXECUTE statement; reached := 'yes';
        ELSE EXECUTE statement; reached := current_setting('probe.rows');
        END IF;
        RAISE 'undo' USING ERRCODE = 'P0999';
    EXCEPTION WHEN SQLSTATE 'P0999' OR insufficient_privilege THEN RETURN reached;
    END $$
"""


def generate(chance, role, groups):
    """The statements that build a schema, and its tables with whether each holds rows itself."""
    holders = [role, *groups, *groups, "PUBLIC"]
    sql = ["CREATE SCHEMA app"]
    sql += [f"GRANT USAGE ON SCHEMA app TO {each}" for each in holders if chance.random() < 0.5]
    members = [role, *groups]
    for index, member in enumerate(members):
        sql.append(f"ALTER ROLE {member} {'NO' * (chance.random() < 0.2)}INHERIT")
        for group in [*members[index + 1 :], "pg_read_all_data", "pg_write_all_data"]:
            if chance.random() < (0.07 if group.startswith("pg_") else 0.6):
                sql.append(f"GRANT {group} TO {member}")
    tables = {}
    for number in range(3):
        parent, child = f"app.t{number}", f"app.t{number}_child"
        kind = chance.choice(["plain", "partitioned", "inherited"])
        partitioned = kind == "partitioned"
        sql.append(f"CREATE TABLE {parent} {SHAPE}" + " PARTITION BY LIST (id)" * partitioned)
        tables[parent] = not partitioned
        if kind != "plain":
            how = f"PARTITION OF {parent} DEFAULT" if partitioned else f"() INHERITS ({parent})"
            sql.append(f"CREATE TABLE {child} {how}")
            tables[child] = True
    for number, (table, holds_rows) in enumerate(tables.items()):
        if holds_rows:
            # A value names its row, whichever column it is read from.
            row = f"{number}00 + n"
            sql += [
                f"INSERT INTO {table} SELECT {row}, {row}, {row} FROM generate_series(0, 2) n",
                f"CREATE TRIGGER note BEFORE UPDATE OR DELETE ON {table} "
                "FOR EACH ROW EXECUTE FUNCTION probe.note()",
            ]
        if chance.random() < 0.15:
            sql.append(f"ALTER TABLE {table} OWNER TO {chance.choice(members)}")
        for privilege in "SELECT", *WRITES, "TRUNCATE":
            for holder in chance.sample(holders, chance.choice([0, 0, 1, 1, 2])):
                is_partial = privilege in ("SELECT", "INSERT", "UPDATE") and chance.random() < 0.5
                columns = f" ({', '.join(chance.sample(COLUMNS, 2))})" * is_partial
                sql.append(f"GRANT {privilege}{columns} ON {table} TO {holder}")
        if chance.random() < 0.5:
            sql.append(f"ALTER TABLE {table} ENABLE ROW LEVEL SECURITY")
            sql.append(f"CREATE POLICY base ON {table} USING (tenant % 100 < 2)")
            for each in range(chance.choice([0, 1, 1, 2])):
                kind = chance.choice(["PERMISSIVE", "RESTRICTIVE", "RESTRICTIVE"])
                sql.append(
                    f"CREATE POLICY p{each} ON {table} AS {kind} "
                    f"FOR {chance.choice(['ALL', 'ALL', 'SELECT', 'UPDATE', 'DELETE'])} "
                    f"TO {chance.choice([role, groups[0], groups[0], groups[-1], 'PUBLIC'])} "
                    f"USING (tenant % 100 = {chance.randrange(3)})"
                )
    return sql, list(tables)


def attempts(table):
    yield from (f"SELECT string_agg({each}::text, ' ') FROM {table}" for each in COLUMNS)
    yield from (f"UPDATE {table} SET {each} = 0" for each in COLUMNS)
    yield from (f"INSERT INTO {table} (tenant) VALUES ({n})" for n in range(3))
    yield from (f"INSERT INTO {table} (tenant, {each}) VALUES (0, 0)" for each in ("id", "secret"))
    yield f"DELETE FROM {table}"
    yield f"TRUNCATE {table}"


def abilities(db, role, tables):
    """For each role that it can become, the statements that work, with each row that they reach."""
    reach = "SELECT rolname FROM pg_roles WHERE pg_has_role(%s, oid, 'MEMBER')"
    statements = [each for table in tables for each in attempts(table)]
    found = {}
    for each in db.column(reach, [role]):
        db.execute(f"SET ROLE {each}")
        tried = db.rows("SELECT sql, probe.try(sql) FROM unnest(%s::text[]) sql", [statements])
        db.execute("RESET ROLE")
        found[each] = {(sql, row) for sql, rows in tried for row in (rows or "").split()}
    return found


def table_of(statement):
    return next(word for word in statement.split() if word.startswith("app."))


@pytest.mark.parametrize("seed", range(2))
def test_the_role_gains_nothing_and_keeps_what_the_profile_allows(db, grants, seed):
    db.execute(PROBE)
    role, *groups = [db.create_role() for _ in range(4)]
    scripts = ""
    for number in range(SCHEMAS_EACH):
        chance = random.Random(f"{seed} {number}")
        set_up, tables = generate(chance, role, groups)
        db.execute(";".join(set_up))
        listed = chance.sample(tables, chance.randint(1, len(tables)))
        written = chance.sample(listed, chance.randint(0, len(listed)))
        keys = {"tables": listed, "write_tables": written}
        if chance.random() < 0.25:
            listed, written, keys = tables, tables, {"tables": ["app.*"]}
        partitions = db.column("SELECT oid::regclass::text FROM pg_class WHERE relispartition")

        before = abilities(db, role, tables)
        script = grants(role, *["--revoke-public"] * chance.randint(0, 1), **keys)
        db.execute(script)
        after = abilities(db, role, tables)

        story = ";\n".join([*set_up, str(keys), script])
        for each, can in after.items():
            assert not can - before[each], story
        allowed = {
            (sql, row)
            for sql, row in before[role]
            if table_of(sql) in (listed if sql.startswith("SELECT") else written)
            and table_of(sql) not in partitions
            and not sql.startswith("TRUNCATE")
        }
        assert not allowed - after[role], story
        assert not any(f" ON {each} TO " in script for each in partitions), story
        scripts += script
        everyone = ", ".join([role, *groups])
        db.execute("DROP SCHEMA app CASCADE")
        db.execute(f"REVOKE {everyone}, pg_read_all_data, pg_write_all_data FROM {everyone}")
    for exercised in f"FROM {role};\nREVOKE", "stays, because", "GRANT SELECT (":
        assert exercised in scripts
