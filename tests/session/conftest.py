from functools import partial

import pytest

from support.wire import dial


@pytest.fixture(params=["simple", "extended"])
def connect(request):
    """Like `dial`. A test that asks for it runs once in each protocol."""
    return partial(dial, extended=request.param == "extended")


@pytest.fixture
def ledger(db):
    db.install_ledger()


@pytest.fixture
def routines(db):
    """Writes that no parser can see, and a function that only reads."""
    db.execute("""
        CREATE FUNCTION debit(who int, amount int) RETURNS int LANGUAGE sql AS
            'UPDATE accounts SET balance = balance - amount WHERE id = who RETURNING balance';
        CREATE FUNCTION total() RETURNS bigint STABLE LANGUAGE sql AS
            'SELECT sum(balance) FROM accounts';
        CREATE PROCEDURE transfer(amount int) LANGUAGE plpgsql AS $$ BEGIN
            UPDATE accounts SET balance = balance - amount WHERE id = 1;
            UPDATE accounts SET balance = balance + amount WHERE id = 2;
        END $$;
        CREATE PROCEDURE commit_then_fail() LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO t VALUES (1);
            COMMIT;
            PERFORM 1 / 0;
        END $$
    """)


@pytest.fixture
def deferred(db):
    """Makes `common.ORPHAN` succeed, and then fail its commit."""
    db.execute("CREATE TABLE child (parent int REFERENCES t DEFERRABLE INITIALLY DEFERRED)")


@pytest.fixture
def tenant(db):
    """A role that `agent` may become, and that sees only the northern orders."""
    role = db.create_role("ROLE agent")
    db.execute(f"""
        GRANT SELECT ON orders TO {role};
        ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
        CREATE POLICY north ON orders TO {role} USING (region = 'north')
    """)
    return role
