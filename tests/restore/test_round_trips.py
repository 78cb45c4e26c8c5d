"""After `restore` or `undo`, pg_dump prints what it did before."""

import pytest

SHOP = r"""
    CREATE SCHEMA shop;
    COMMENT ON SCHEMA shop IS 'The shop';
    GRANT USAGE ON SCHEMA shop TO pg_monitor;
    SET search_path = shop;
    CREATE TYPE mood AS ENUM ('sad', 'it''s ok');
    CREATE TYPE pair AS (a int, b text COLLATE "C");
    CREATE TYPE span AS RANGE (SUBTYPE = float8);
    CREATE DOMAIN positive AS int NOT NULL DEFAULT 1 CHECK (VALUE > 0);
    CREATE FUNCTION twice(int) RETURNS int LANGUAGE sql IMMUTABLE RETURN $1 * 2;
    CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RETURN NEW; END $$;
    CREATE TABLE customers (
        id serial PRIMARY KEY, name varchar(20) COLLATE "C" NOT NULL DEFAULT 'x', mood mood,
        email text UNIQUE, "Odd ""name"" %s{0}" json, home pair, level positive, tags int[],
        seen timestamptz, ratio float8, span span,
        doubled int GENERATED ALWAYS AS (twice(id)) STORED
    ) WITH (fillfactor = 70, toast.autovacuum_enabled = false);
    CREATE TABLE orders (
        id int GENERATED ALWAYS AS IDENTITY (START 10) PRIMARY KEY,
        customer int REFERENCES customers DEFERRABLE INITIALLY DEFERRED,
        total numeric(8, 2) DEFAULT 0 CHECK (total >= 0), note text, blob bytea
    );
    INSERT INTO customers VALUES
        (DEFAULT, 'Ann', 'it''s ok', E'a\\,"\n', '{"b": 1,  "a": null}', (1, 'x,y'), 2,
            '[0:1]={1,NULL}', '2024-01-02 03:04:05.678+02', '-0', '[1.5,2)'),
        (DEFAULT, '', NULL, NULL, 'null', (NULL, NULL), 3, '{}', 'infinity', 0.1, 'empty');
    INSERT INTO orders (customer, total, note, blob)
    VALUES (1, 1.25, 'é', '\x00ff'), (2, 7.5, NULL, ''), (1, 0, repeat('z', 9000), NULL);
    SET CONSTRAINTS ALL IMMEDIATE;
    ALTER TABLE orders ADD CONSTRAINT small CHECK (total < 5) NOT VALID,
        ALTER note SET STORAGE EXTERNAL, ALTER note SET STATISTICS 50;
    CREATE INDEX by_total ON orders (total DESC) WHERE total > 1;
    CREATE INDEX ON customers (twice(id), lower(name));
    CREATE STATISTICS together ON customer, total FROM orders;
    ALTER TABLE orders CLUSTER ON orders_pkey;
    CREATE TRIGGER stamp BEFORE UPDATE OF id ON orders FOR EACH ROW EXECUTE FUNCTION stamp();
    ALTER TABLE orders DISABLE TRIGGER stamp;
    COMMENT ON TABLE orders IS 'Orders'; COMMENT ON COLUMN orders.note IS 'Free';
    COMMENT ON CONSTRAINT small ON orders IS 'Small'; COMMENT ON INDEX by_total IS 'Sorted';
    GRANT SELECT ON orders TO pg_monitor WITH GRANT OPTION; GRANT UPDATE (note) ON orders TO PUBLIC;
    CREATE VIEW notes WITH (security_barrier) AS SELECT id, note FROM orders;
    CREATE VIEW first_notes AS SELECT note FROM notes WHERE id < 11;
    GRANT SELECT ON notes TO PUBLIC;
    CREATE MATERIALIZED VIEW names AS SELECT id, email FROM customers;
    CREATE UNIQUE INDEX ON names (id);

    CREATE TABLE secrets (tenant text, secret text, extra int);
    INSERT INTO secrets VALUES ('a', 'one', 1), ('a', 'one', 2), ('b', 'two', NULL);
    CREATE POLICY own ON secrets USING (tenant = current_user);
    CREATE POLICY never ON secrets AS RESTRICTIVE FOR DELETE TO pg_monitor USING (false);
    ALTER TABLE secrets ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY, REPLICA IDENTITY FULL;

    CREATE TABLE events (
        id int, day int, what text NOT NULL CHECK (what <> ''), customer int REFERENCES customers,
        PRIMARY KEY (id, day)
    ) PARTITION BY RANGE (day);
    CREATE TABLE early PARTITION OF events FOR VALUES FROM (0) TO (10);
    CREATE TABLE late PARTITION OF events DEFAULT PARTITION BY HASH (id);
    CREATE TABLE late_0 PARTITION OF late FOR VALUES WITH (MODULUS 1, REMAINDER 0);
    CREATE INDEX ON events (what);
    CREATE TRIGGER stamp BEFORE INSERT ON events FOR EACH ROW EXECUTE FUNCTION stamp();
    INSERT INTO events VALUES (1, 1, '10', 1), (2, 20, '020', 2), (3, 30, '30', NULL);

    CREATE UNLOGGED TABLE things (id int NOT NULL CHECK (id > 0), label text DEFAULT 'none');
    CREATE UNLOGGED TABLE tools (weight real) INHERITS (things);
    INSERT INTO things VALUES (1, 'a'); INSERT INTO tools VALUES (2, 'b', 1.5);
    CREATE RULE quiet AS ON DELETE TO things DO ALSO NOTIFY things;
    ALTER DEFAULT PRIVILEGES GRANT SELECT ON TABLES TO pg_read_all_stats;
    ALTER DEFAULT PRIVILEGES IN SCHEMA shop GRANT USAGE ON SEQUENCES TO pg_monitor;
    RESET search_path
"""
DESTRUCTION = [
    "DROP TABLE orders CASCADE",
    "DROP TABLE customers, secrets CASCADE",
    "DROP TABLE events",
    "DROP TABLE early",
    "DROP TABLE things CASCADE",
    "DROP TABLE tools",
    "DROP MATERIALIZED VIEW names",
    "DROP TYPE mood, pair, positive CASCADE",
    "DROP FUNCTION twice CASCADE",
    "ALTER TABLE orders DROP note CASCADE, DROP total",
    "ALTER TABLE orders DROP id CASCADE",
    'ALTER TABLE customers DROP "Odd ""name"" %s{0}"',
    "ALTER TABLE secrets DROP extra",
    "ALTER TABLE events DROP what",
    "ALTER TABLE things DROP label",
    "ALTER TABLE orders ALTER total TYPE int",
    "ALTER TABLE orders ALTER customer TYPE bigint",
    "ALTER TABLE secrets ALTER extra TYPE bool USING extra > 0",
    "ALTER TABLE events DROP CONSTRAINT events_what_check, ALTER what TYPE int USING what::int",
    "ALTER TABLE customers ALTER seen TYPE date; ALTER TABLE customers ALTER ratio TYPE int",
    "DROP VIEW notes CASCADE; ALTER TABLE orders ALTER note TYPE char(1) USING left(note, 1)",
    "ALTER TABLE orders DROP blob; DROP TABLE orders CASCADE",
    "ALTER TABLE orders ALTER total TYPE real; DROP TABLE orders CASCADE",
    "ALTER TABLE customers DROP mood; DROP TYPE mood",
    "TRUNCATE orders",
    "TRUNCATE events",
    "TRUNCATE customers CASCADE",
    "TRUNCATE things, orders RESTART IDENTITY",
    "TRUNCATE secrets, things",
    "DROP SCHEMA shop CASCADE",
    "DROP TABLE secrets; SAVEPOINT s; DROP TABLE events; ROLLBACK TO s",
]


@pytest.mark.parametrize("part", range(3))
def test_the_dump_is_as_before(site, part):
    site.set_up(SHOP, "customers", "orders", "events")
    before = site.dump()
    for work in DESTRUCTION[part::3]:
        receipt = site.commit("SET LOCAL search_path = shop", work)
        assert receipt["losses"], work
        site.take_back(receipt)
        assert site.dump() == before, work
