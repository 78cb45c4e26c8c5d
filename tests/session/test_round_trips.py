"""How often a client's work waits for the server, beyond what it would directly."""

from itertools import count

import pytest

from pgguard.demo.distance import DistantLink
from support.journal import watch
from support.wire import dial

LIMITS = {
    "max_rows_returned": 10_000,
    "lock_timeout": "10s",
    "statement_timeout": "30s",
    "idle_in_transaction_timeout": "1m",
    "transaction_timeout": "5m",
}
CHECKS = [
    {"name": "recorded", "tables": ["public.stock", "public.moves"], "together": True},
    {"name": "kept", "tables": ["public.stock"], "unchanged": "SELECT count(*) FROM public.stock"},
    {"name": "there", "tables": ["public.stock"], "after": "SELECT EXISTS (TABLE public.stock)"},
]
KEY = {"require_key": True}
GUARDS = {**KEY, **LIMITS, "max_rows_changed": 1000, "duplicate_window": "10m", "check": CHECKS}
# The most that each policy may add to a transaction.
POLICIES = {
    "default": ({}, 0),
    "limits": (LIMITS, 1),  # for deferred triggers, which a timeout must be able to stop
    "key": (KEY, 1),
    "after": ({"check": [CHECKS[0], CHECKS[2]]}, 1),
    "guards": (GUARDS, 2),
    "everything": ({**GUARDS, "journal": True, "approve_above_rows": 500}, 3),
}
numbers = count()


@pytest.fixture(params=POLICIES)
def trial(request, db, guard):
    keys, allowance = POLICIES[request.param]
    db.execute("""
        CREATE TABLE stock (id int PRIMARY KEY, n int); INSERT INTO stock VALUES (1, 0);
        CREATE TABLE moves (n int PRIMARY KEY); GRANT ALL ON stock, moves TO agent
    """)
    watch(db, "stock", "moves")
    with DistantLink(db.port, delay=0.02) as link:
        yield link, guard(upstream=link.url, **keys), "require_key" in keys, allowance


def job(is_keyed, rows):
    begin = f"BEGIN /* pgguard key='{next(numbers)}' */" if is_keyed else "BEGIN"
    moves = [f"INSERT INTO moves VALUES ({next(numbers)})" for _ in range(rows)]
    return [begin, "UPDATE stock SET n = n + 1 WHERE id = 1", *moves, "COMMIT"]


@pytest.mark.parametrize("extended", [False, True], ids=["simple", "extended"])
def test_guards_add_no_wait_to_a_read_and_a_fixed_few_to_a_transaction(db, trial, extended):
    link, proxy, is_keyed, allowance = trial
    with dial(proxy, extended=extended) as client:
        assert link.count(lambda: client.sql("SELECT n FROM stock WHERE id = 1").ok()) == 1
        added = {
            "statements": link.count(lambda: client.each(*job(is_keyed, 2))) - 5,
            "at once": link.count(lambda: client.sql(*job(is_keyed, 2)).ok()) - 1,
            "many at once": link.count(lambda: client.sql(*job(is_keyed, 40)).ok()) - 1,
        }
    assert max(added.values()) <= allowance, added
    assert db.value("SELECT n FROM stock") == 9
    assert db.value("SELECT count(*) FROM moves") == 3 * 44
