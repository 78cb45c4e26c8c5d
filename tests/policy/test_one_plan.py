"""`policy explain`, observe mode and enforcement give one verdict on a Query."""

import itertools

from hypothesis import example, given, settings
from hypothesis import strategies as st

from pgguard.policy.decide.rules import Rules
from pgguard.policy.file.loading import parse
from pgguard.policy.review.explain import explain_text
from pgguard.session.record.events import Observer
from pgguard.session.services import Services
from support.clocked import Clocked
from support.proxy import policy_toml

CHECK = {"name": "any", "tables": ["public.t"], "after": "SELECT true"}
PROFILES = st.fixed_dictionaries(
    {"autocommit_writes": st.sampled_from(["refuse", "single", "allow"])},
    optional={
        "recovery": st.just("savepoint"),
        "routines": st.just(["unit"]),
        "require_where": st.just(True),
        "deny_tables": st.just(["*.orders"]),
        "statement_timeout": st.just("1h"),
        "max_rows_changed": st.just(1000),
        "check": st.just([CHECK]),
    },
) | st.sampled_from([{"allow": ["read"]}, {"allow": ["read", "write"]}, {"require_key": True}])
# None of them fails, or needs a live session to be judged. {n} is new each time.
STATEMENTS = [
    "SELECT 1",
    "SELECT count(*) FROM orders",
    "SELECT f()",
    "SELECT unit()",
    "INSERT INTO t VALUES ({n})",
    "/* pgguard key='k{n}' */ INSERT INTO t VALUES ({n})",
    "DELETE FROM t",
    "CREATE TABLE t{n} ()",
    "DO $$ BEGIN END $$",
    "BEGIN",
    "BEGIN",
    "BEGIN /* pgguard key='k{n}' */",
    "COMMIT",
    "COMMIT",
    "COMMIT AND CHAIN",
    "ROLLBACK",
    "SAVEPOINT a",
    "SET LOCAL work_mem = '8MB'",
    "SET LOCAL pgguard.key = 'k{n}'",
    "SELECT set_config('app.tenant', 'a', true)",
    "PREPARE p{n} AS DELETE FROM t; EXECUTE p{n}",
    "SELEC 1",
]


class Listener(Observer):
    def __init__(self):
        self.rules = []

    def refused(self, vitals, refusal, *_):
        self.rules.append(refusal.rule.value)


def load(keys, mode):
    return parse(policy_toml(**keys, mode=mode).encode(), "policy")


def test_all_three_agree(db):
    db.install_ledger()
    for name in "f", "unit":
        db.execute(f"CREATE FUNCTION {name}() RETURNS int LANGUAGE sql AS 'SELECT 1'")
    numbers = itertools.count(1)
    seen = set()

    def first_refusal(keys, mode, statements, in_transaction):
        listener = Listener()
        client = Clocked(db, Services(load(keys, mode), listener))
        if in_transaction:
            client.each("BEGIN")
        reply = client.sql(*[each.format(n=next(numbers)) for each in statements])
        client.close()
        assert reply.rule == (listener.rules[0] if listener.rules and mode == "enforce" else None)
        assert not (reply.rule and reply.tags), "a part of a refused Query ran"
        return listener.rules[0] if listener.rules else None

    @settings(max_examples=250)
    @given(PROFILES, st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=5), st.booleans())
    @example({}, ["SELECT 1", "SAVEPOINT a", "SELECT f()"], False)
    def agree(keys, statements, in_transaction):
        text = "; ".join(each.format(n=next(numbers)) for each in statements)
        rules = Rules(load(keys, "enforce").profiles[0])
        verdicts = explain_text(rules, text.encode(), in_transaction)
        explained = next((verdict.rule for verdict in verdicts if verdict.rule), None)
        assert first_refusal(keys, "enforce", statements, in_transaction) == explained
        assert first_refusal(keys, "observe", statements, in_transaction) == explained
        seen.add(explained)

    agree()
    assert seen >= {None, "write_outside_transaction", "multi_statement_write", "not_allowed"}
    assert seen >= {"key_required", "missing_where", "unparsable"}
