"""What an agent reads from a table with masked columns, and what it is refused."""

import json

import pytest

from support import wait_until
from support.masking import KEYS, TOKEN, Shop, leaked
from support.wire import Q

FORMS = [
    "SELECT * FROM customers WHERE id = 1",
    "SELECT public.customers.email FROM public.customers WHERE id = 1",
    'SELECT U&"\\0065mail" /* é */ FROM customers AS "é""x" WHERE "é""x".id = 1',
    "SELECT c.*, count(s.id) FROM customers c JOIN sales s ON customer_id = c.id GROUP BY c.id",
    "SELECT DISTINCT * FROM customers",
    "SELECT json_agg(c ORDER BY c.id) FROM (SELECT * FROM customers) c",
    "SELECT email, ctid, xmin FROM customers TABLESAMPLE SYSTEM (100)",
    "SELECT * FROM customers WHERE email = 'secret-ann@x.org' FOR UPDATE",
    "SELECT email AS system_user, 1 AS json FROM customers",
    "WITH RECURSIVE r AS (SELECT id, email FROM customers WHERE id = 1 UNION ALL "
    "SELECT c.id, c.email FROM r JOIN customers c ON c.id = r.id + 1) SELECT * FROM r",
    "COPY customers TO STDOUT",
    "COPY customers (id, email) TO STDOUT (FORMAT csv, HEADER)",
    "COPY (SELECT email FROM customers) TO STDOUT",
    "BEGIN; DECLARE k CURSOR FOR TABLE customers; FETCH 1 FROM k; COMMIT",
    "PREPARE p (text) AS SELECT * FROM customers WHERE email = $1; EXECUTE p ('secret-ann@x.org')",
]
REFUSED = [
    "SELECT id FROM customers WHERE email NOT LIKE 'secret%'",
    "SELECT id FROM customers WHERE NOT email = 'secret-ann@x.org'",
    "SELECT id FROM customers WHERE phone = 'secret1'",
    "SELECT id FROM customers WHERE email = name",
    "SELECT id FROM (SELECT * FROM customers) c WHERE email = 'secret-ann@x.org'",
    "SELECT e FROM (SELECT email FROM customers) c (e) ORDER BY 1",
    "SELECT c.to_jsonb FROM (SELECT * FROM customers) c",
    "SELECT c.to_jsonb FROM customers c",
    "SELECT (c).email FROM customers c",
    "SELECT j ->> 'email' FROM (SELECT to_jsonb(c) AS j FROM customers c) q",
    "SELECT j.* FROM (customers JOIN sales USING (id)) j",
    "SELECT DISTINCT born FROM customers",
    "SELECT email FROM customers UNION SELECT email FROM contacts",
    "SELECT rank() OVER (ORDER BY salary) FROM customers",
    "SELECT (SELECT 1 FROM json_each('{}') WHERE email > '') FROM (TABLE customers) c",
    "WITH RECURSIVE a AS (SELECT 1 FROM b WHERE email > ''), b AS (TABLE customers) TABLE a",
    "WITH RECURSIVE r (e) AS (SELECT '' UNION ALL SELECT email FROM customers, r WHERE e = '') "
    "TABLE r",
    "SELECT * FROM customers WHERE name = '" + "x" * 300_000 + "'",
]


def test_each_form_of_read_gives_the_token(agent):
    token = agent.sql("SELECT email FROM customers WHERE id = 1").value
    assert TOKEN.fullmatch(token)
    for sql in FORMS:
        reply = agent.sql(*sql.split("; ")).ok()
        assert not leaked(reply), sql
        assert any(token.encode() in message.body for message in reply.messages), sql


def test_what_needs_a_real_value_is_refused_with_the_columns_to_use(agent):
    for sql in REFUSED:
        error = agent.sql(sql).error
        assert error, sql
        assert (error.rule, error.sqlstate) == ("masked_column", "42501"), (sql[:200], error)
        assert "you may use id, tenant, name; email may only be" in error.message


def test_postgres_refuses_what_is_not_rewritten(agent):
    for sql in (
        "SELECT query_to_xml('SELECT email FROM customers', true, true, '')",
        "DO $$ BEGIN RAISE NOTICE '%', (SELECT max(email) FROM customers); END $$",
    ):
        reply = agent.sql(sql)
        assert (reply.sqlstate, leaked(reply)) == ("42501", [])


def test_a_lookup_finds_the_real_rows_within_row_security(shop, proxy):
    connection = proxy.connect(shop.role)
    for _ in range(2):
        for condition, value, ids in (
            ("email = %s", "secret-ann@x.org", [1, 3]),
            ("email = ANY (%s)", ["secret-bob@x.org", "other"], [2]),
            ("id = 4 OR email IN (%s, 'x')", "secret-bob@x.org", [2, 4]),
            ("email = %s", "nobody", []),
        ):
            sql = f"SELECT id FROM customers WHERE {condition} ORDER BY id"
            assert [row[0] for row in connection.execute(sql, [value], prepare=True)] == ids


def test_texts_of_one_shape_keep_their_own_constants(agent):
    for email, ids in (("secret-ann@x.org", ["1", "3"]), ("o''x", []), ("secret-bob@x.org", ["2"])):
        sql = f"SELECT id, {len(email)}.5, email FROM customers WHERE email = '{email}' ORDER BY id"
        assert [row[:2] for row in agent.sql(sql).rows] == [(n, f"{len(email)}.5") for n in ids]
    agent.sql("SELECT id, email FROM customers ORDER BY 1").ok()
    assert agent.sql("SELECT id, email FROM customers ORDER BY 2").error.rule == "masked_column"


def test_the_functions_show_nothing_of_another_tenant(shop, agent):
    names = shop.db.column(
        "SELECT oid::regproc::text FROM pg_proc WHERE proname LIKE 'customers_email%%' ORDER BY 1"
    )
    token, find, latest = names
    assert agent.sql(f"SELECT {token}('customers', 5)").sqlstate == "42501"
    assert agent.sql(f"SELECT {latest}('customers', 5)").value is None
    assert agent.sql(f"SELECT * FROM {find}('customers', '{{secret-ann@x.org}}')").rows == [
        ("1",),
        ("3",),
    ]
    assert agent.sql(f"SELECT * FROM pgguard_mask_{shop.role}.secret").sqlstate == "42501"


def test_positions_and_the_audit_log_are_in_the_clients_text(agent, proxy):
    for sql, word in (
        ("SELECT 'é', *, email, nonsense FROM customers", "nonsense"),
        ("SELECT id FROM customers WHERE 'é' = lower(email)", "email"),
    ):
        assert agent.sql(sql).error.position == sql.index(word) + 1
        assert agent.run(Q(f"SELECT 'é'; {sql}")).error.position == sql.index(word) + 13
    agent.each("UPDATE customers SET name = 'x' WHERE id = 1 RETURNING email")
    wait_until(lambda: "RETURNING email" in json.dumps(proxy.audit()))
    assert "pgguard_mask" not in json.dumps(proxy.audit())


def test_a_name_means_the_table_that_the_session_would_find(shop, guard):
    shop.db.execute(f"""
        CREATE SCHEMA other; CREATE TABLE other.customers AS SELECT 1 AS id, 'open' AS email;
        GRANT USAGE ON SCHEMA other TO {shop.role}; GRANT SELECT ON other.customers TO {shop.role}
    """)
    agent = shop.install().client(guard(**KEYS, temporary_objects=True))
    read = "SELECT email FROM customers WHERE id = 1"
    token = agent.sql(read).value
    assert agent.sql("BEGIN", "SET LOCAL search_path = other", read).value == "open"
    assert agent.sql("ROLLBACK", read).value == token
    agent.each("CREATE TEMP TABLE customers AS SELECT 1 AS id, 'mine' AS email")
    assert agent.sql(read).value == "mine"


@pytest.mark.parametrize(
    "keys",
    [
        {"search_path": ["public"], "lock_timeout": "5s"},
        {"isolation": "serializable", "recovery": "savepoint"},
        {"allow": ["read"], "autocommit_writes": "refuse"},
    ],
)
def test_it_works_beside_other_keys(shop, guard, keys):
    proxy = guard(**{**KEYS, **keys})
    shop.install()
    for extended in (False, True):
        agent = shop.client(proxy, extended=extended, client_encoding="LATIN1")
        agent.encoding = "latin-1"
        for statements in (
            ["SELECT 'é', * FROM customers"],
            ["BEGIN", "TABLE leads", "COMMIT"],
        ) * 2:
            reply = agent.sql(*statements).ok()
            assert (reply.statuses, leaked(reply)) == ("I", [])
        assert agent.sql("SELECT 'é', email FROM customers").rows[0][0] == "é"


def test_each_type_has_its_mask_and_can_be_written_back(db, guard, tmp_path):
    shop = Shop(
        db,
        tmp_path,
        """
        CREATE EXTENSION citext; CREATE DOMAIN address AS text NOT NULL CHECK (VALUE LIKE '%@%');
        CREATE TABLE "Vault é" (
            region text, n smallint, note text, m_ci citext, m_char char(9), m_domain address,
            m_at timestamptz, m_time time, m_uuid uuid, m_json json, m_bytes bytea,
            lowered text GENERATED ALWAYS AS (lower(m_domain)) STORED, PRIMARY KEY (region, n)
        ) PARTITION BY LIST (region);
        CREATE TABLE vault_eu PARTITION OF "Vault é" DEFAULT;
        INSERT INTO "Vault é" SELECT 'eu', n, '', word, 'secret', 'secret@x', '1971-01-01', '10:00',
            gen_random_uuid(), '"secret"', NULL FROM unnest('{Secret,SECRET}'::text[])
            WITH ORDINALITY words (word, n)
        """,
    )
    keys = {**KEYS, "mask": ["public.vault é.m_*"], "mask_lookup": ["public.*.m_c*"]}
    shop.install(**keys)
    stored = db.rows('SELECT t::text FROM "Vault é" t ORDER BY n')
    agent = guard(**keys).connect(shop.role, options="-c TimeZone=Asia/Tokyo")
    first, second = agent.execute('SELECT * FROM "Vault é" ORDER BY n').fetchall()
    assert first[3:] == second[3:]
    assert all(TOKEN.fullmatch(first[index]) for index in (3, 4, 5, 11))
    assert [first[6].year, str(first[7]), first[8].hex[-12:], *first[9:11]] == [
        2222,
        "22:22:22.222000",
        b"masked".hex(),
        {"pgguard": "masked"},
        None,
    ]
    (row,) = agent.execute('SELECT to_jsonb(v) FROM "Vault é" v WHERE n = 1').fetchone()
    assert row["m_char"] == first[4]
    found = 'SELECT count(*) FROM "Vault é" WHERE '
    for condition, count in (
        ("m_ci = 'secret'", 2),
        ("m_ci = 'Secret'::text", 1),
        ("m_char = 'secret '", 2),
    ):
        assert agent.execute(found + condition).fetchone() == (count,)
    agent.execute(
        'UPDATE "Vault é" SET m_ci = %s, m_char = %s, m_domain = %s, m_at = %s, m_time = %s, '
        "m_uuid = %s, m_json = %s, m_bytes = %s WHERE n = 1",
        [*first[3:9], json.dumps(first[9], separators=(",", ":")), None],
    )
    assert db.rows('SELECT t::text FROM "Vault é" t ORDER BY n') == stored
