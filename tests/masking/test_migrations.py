"""The application's migrations run on a masked table, and an open session follows them."""

import asyncio
import re

import asyncpg

from support import wait_until
from support.masking import KEYS, TOKEN, leaked

READ = "SELECT * FROM customers WHERE id = 1"


def names(reply):
    return re.findall(
        r"([^\0]+)\0.{18}", reply.ok().bodies("T")[0][2:].decode("latin-1"), re.DOTALL
    )


def test_a_new_column_is_unreadable_until_it_is_granted(shop, agent):
    agent.each(READ)
    shop.db.execute("ALTER TABLE customers ADD note text DEFAULT 'hello'")
    for sql in (READ, "SELECT note FROM customers", "SELECT c FROM customers c"):
        error = agent.sql(sql).error
        assert error.rule == "masked_column"
        assert "public.customers.note is unreadable until it is granted" in error.message
    agent.each("SELECT id, email FROM customers")
    assert "GRANT SELECT (note), UPDATE (note) ON public.customers" in shop.script()
    shop.db.execute(re.search(r"GRANT [^;]*;", error.message)[0])
    assert agent.sql(READ).rows[0][-1] == "hello"

    shop.db.execute("ALTER TABLE customers ADD more int DEFAULT 7")
    shop.install("--widen")
    assert agent.sql(READ).rows[0][-1] == "7"


def test_a_session_follows_drops_renames_and_new_types(shop, agent):
    token = agent.sql(READ).rows[0][3]
    for migration, columns in (
        ("DROP salary", "id tenant name email phone born"),
        ("RENAME name TO title", "id tenant title email phone born"),
        ("ALTER email TYPE varchar(200), ALTER id TYPE bigint", "id tenant title email phone born"),
        ("DROP phone, ALTER born SET DEFAULT now()", "id tenant title email born"),
    ):
        shop.db.execute(f"ALTER TABLE customers {migration}")
        reply = agent.sql(READ)
        assert (names(reply), reply.rows[0][3]) == (columns.split(), token)
        lookup = "SELECT email FROM customers WHERE email = 'secret-ann@x.org' AND id = 1"
        assert agent.sql(lookup).value == token
    shop.db.execute("DROP TABLE customers")
    assert agent.sql(READ).sqlstate == "42P01"


def test_a_new_masked_column_or_key_waits_for_policy_grants(shop, guard):
    keys = {"mask": [*KEYS["mask"], "public.customers.ssn"]}
    agent = shop.install(**keys).client(guard(**{**KEYS, **keys}))
    agent.each(READ)
    for migration in ("ADD ssn text DEFAULT 'secret'", "RENAME id TO key"):
        shop.db.execute(f"ALTER TABLE customers {migration}")
        assert "pgguard policy grants" in agent.sql("TABLE customers").error.message
        shop.install(**keys)
        reply = agent.sql("TABLE customers")
        assert TOKEN.fullmatch(reply.rows[0][-1])
        assert not leaked(reply)


async def test_a_driver_prepares_its_statement_anew(shop, proxy):
    connection = await asyncpg.connect(proxy.dsn_for(shop.role))
    try:
        assert len(await connection.fetchrow(READ)) == 7
        for migration, count in (
            ("DROP salary", 6),
            (f"ADD note text; GRANT SELECT (note) ON customers TO {shop.role}", 7),
        ):
            await asyncio.to_thread(shop.db.execute, f"ALTER TABLE customers {migration}")
            assert len(await connection.fetchrow(READ)) == count
        await connection.prepare("SELECT * FROM leads")
        await connection.execute("SELECT 1")
        assert not connection.is_in_transaction()
    finally:
        await connection.close()


def test_a_read_that_waited_for_a_migration_follows_it_or_is_told_to_retry(shop, agent):
    agent.each(READ)
    with shop.db.server.connect(shop.db.name) as application:
        application.execute("BEGIN; ALTER TABLE customers DROP salary")
        agent.send(agent.request(READ))
        wait_until(shop.db.blocked)
        application.execute("COMMIT")
    reply = agent.read()
    if agent.extended:
        assert "next=retry" in reply.error.message
        reply = agent.sql(READ)
    assert (len(names(reply)), reply.statuses) == (6, "I")


def test_an_outdated_prepare_says_so_and_the_clients_own_mistakes_stay_its_own(shop, agent):
    agent.each(f"PREPARE p AS {READ}", "EXECUTE p")
    shop.db.execute("ALTER TABLE customers DROP salary")
    assert agent.sql("EXECUTE p").sqlstate == "0A000"
    assert agent.sql("SELECT *, salary FROM customers").sqlstate == "42703"
    for sql in (
        "SELECT id FROM customers WHERE email = 5",
        "INSERT INTO customers (born) VALUES (5)",
    ):
        assert "next=fix" in agent.sql(sql).error.message
