"""Following an error's `next` leads to success, or to stopping where nothing would."""

import re

from session.common import SLEEP, failed, insert, transact, wait_for_sleep

from support.wire import Bind, Execute, Parse, Sync, dial


def advice(reply, sqlstate):
    return re.search(r"\[pgguard: next=(\w+)", failed(reply, sqlstate).message)[1]


def test_a_statement_that_passed_the_servers_timeout_is_to_be_fixed(db, guard, connect):
    proxy = guard()
    limited = connect(proxy, options="-c statement_timeout=300")
    assert advice(limited.sql(SLEEP), "57014") == "fix"
    reply = transact(connect(proxy), insert(1), "SET LOCAL statement_timeout = 50", SLEEP)
    assert (advice(reply, "57014"), db.ids()) == ("fix", [])


def test_a_cancelled_statement_is_not_called_wrong(db, guard):
    client = dial(guard())
    client.send(client.request(SLEEP))
    wait_for_sleep(db)
    client.cancel()
    assert advice(client.read(), "57014") != "fix"


def test_a_statement_that_passed_the_temp_file_limit_is_to_be_fixed(db, guard, connect):
    db.execute(f"ALTER DATABASE {db.name} SET temp_file_limit = 0")
    client = connect(guard(), options="-c work_mem=64kB")
    reply = client.sql("SELECT count(*) FROM (SELECT generate_series(1, 99999) ORDER BY 1) s")
    assert advice(reply, "53400") == "fix"


def test_a_stale_plan_is_to_be_retried_and_other_unsupported_features_fixed(db, guard):
    client = dial(guard())
    client.run(Parse("TABLE t", "kept"), Sync).ok()
    client.each("PREPARE named AS TABLE t")
    db.execute("ALTER TABLE t ADD note text")
    assert advice(client.run(Bind(statement="kept"), Execute(), Sync), "0A000") == "retry"
    assert advice(client.sql("EXECUTE named"), "0A000") == "retry"
    assert advice(client.sql("SELECT * FROM elsewhere.public.t"), "0A000") == "fix"


def test_a_write_to_a_read_only_database_is_to_be_given_up(db, guard, connect):
    db.execute(f"ALTER DATABASE {db.name} SET default_transaction_read_only = on")
    client = connect(guard(autocommit_writes="single"))
    assert advice(transact(client, insert(1)), "25006") == "stop"
    assert advice(client.sql(insert(1)), "25006") == "stop"


def test_a_write_in_the_clients_own_read_only_transaction_is_to_be_fixed(guard, connect):
    reply = connect(guard()).sql("BEGIN READ ONLY", insert(1), "COMMIT")
    assert advice(reply, "25006") == "fix"


def test_a_write_to_a_standby_is_to_be_given_up(new_postgres, new_db, new_standby, guard):
    db = new_db(new_postgres())
    db.install_ledger()
    proxy = guard(db=new_standby(db.server).copy_of(db), max_rows_changed=9)
    for extended in False, True:
        client = dial(proxy, extended=extended)
        assert transact(client, "TABLE t").tags == ["COMMIT"]
        for sql in insert(1), "CREATE TABLE more ()", f"/* pgguard key='k' */ {insert(1)}":
            assert advice(transact(client, sql), "25006") == "stop", sql
