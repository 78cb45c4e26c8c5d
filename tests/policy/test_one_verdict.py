"""`policy explain`, observe mode and enforcement agree on a whole transaction, under every key."""

import itertools

from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from policy.test_one_plan import CHECK, Listener, load

from pgguard.policy.decide.rules import Rules
from pgguard.policy.file.loading import PolicyError
from pgguard.policy.file.model import Profile, file_key
from pgguard.policy.review.explain import explain_text
from pgguard.session.services import Services
from support.clocked import Clocked
from support.journal import watch

# These choose a profile, a server, a mode or who is asking, and judge no statement.
NOT_RULES = {"name", "users", "databases", "mode", "upstream"}
NOT_RULES |= {"issuer", "claims", "settings", "audit_settings"}
# Each of these can stop a unit below.
DECISIVE = {
    "allow": [["read", "write"], ["read"]],
    "tables": [["*.small", "*.big", "*.t"]],
    "write_tables": [["*.small", "*.t"]],
    "deny_tables": [["*.big"]],
    "deny_functions": [["f"]],
    "require_where": [True],
    "require_key": [True],
    "max_rows_changed": [10],
    "destructive": ["approve", "refuse"],
    "approve_above_rows": [10],
    "approve_tables": [["*.small"]],
}
# These change how it is run or judged, or are limits that it stays within.
OTHERS = {
    "autocommit_writes": ["single", "allow"],
    "routines": [["f"]],
    "autocommit_tables": [["*.small"]],
    "phantom_transactions": ["allow"],
    "isolation": ["serializable"],
    "recovery": ["savepoint", "off"],
    "savepoint_grace": ["1h"],
    "failed_commit": ["silent"],
    "annotate_errors": [False],
    "duplicate_window": ["1ms"],
    "scope_settings": [[]],
    "journal": [True],
    "keep_destroyed": ["1MB"],
    "apply_approved": [True],
    "irreversible": ["allow"],
    "mask": [["*.orders.region"]],
    "mask_lookup": [[]],
    "approve_above_rows_per_hour": [1_000_000],
    "approve_additions": [False],
    "approval_expires": ["1s"],
    "approval_ignores": [["*.n"]],
    "temporary_objects": [True],
    "search_path": [["public"]],
    "max_rows_returned": [1000],
    "max_bytes_returned": ["1MB"],
    "lock_timeout": ["1h"],
    "statement_timeout": ["1h"],
    "idle_in_transaction_timeout": ["1h"],
    "transaction_timeout": ["1h"],
    "retry_attempts": [5],
    "retry_elapsed": ["1h"],
    "retry_cooldown": ["1s"],
    "retry_scope": ["session"],
    "check": [[CHECK]],
}
# With the rows that each changes, which explain cannot know.
STATEMENTS = {
    "SELECT count(*) FROM big": 0,
    "SELECT f()": 0,
    "INSERT INTO t VALUES ({n})": 1,
    "UPDATE small SET n = n + 1 WHERE id = 1": 1,
    "UPDATE small SET n = {n}": 2,
    "DELETE FROM big WHERE id > 5": 25,
    "INSERT INTO big SELECT generate_series(101, 120)": 20,
    "TRUNCATE spare": 0,
    "ALTER TABLE wide DROP note": 0,
    "ALTER TABLE wide ADD c{n} int": 0,
    "CREATE TEMP TABLE scratch{n} ()": 0,
}
TABLES = ["small", "big", "spare", "wide"]
RESET = """
    DROP TABLE IF EXISTS small, big, spare, wide;
    DELETE FROM pgguard.approval_requests;
    CREATE TABLE small (id int PRIMARY KEY, n int); INSERT INTO small VALUES (1, 0), (2, 0);
    CREATE TABLE big (id int PRIMARY KEY); INSERT INTO big SELECT generate_series(1, 30);
    CREATE TABLE spare AS SELECT 1 AS id; CREATE TABLE wide AS SELECT 1 AS id, 'a' AS note
"""
BY_COUNT = {"max_rows_changed": "too_many_rows", "approve_above_rows": "approval_required"}


def some_of(keys, most):
    pairs = st.sampled_from([(key, value) for key, values in keys.items() for value in values])
    return st.lists(pairs, min_size=1, max_size=most).map(dict)


def test_every_key_is_among_those_generated():
    assert {file_key(name) for name in Profile.model_fields} == NOT_RULES | {*DECISIVE, *OTHERS}


def test_all_three_agree(db):
    db.execute("CREATE FUNCTION f() RETURNS int LANGUAGE sql AS 'SELECT 1'")
    db.install_ledger()
    numbers = itertools.count(1)
    seen = set()

    def unit(statements):
        return ["BEGIN", *[each.format(n=next(numbers)) for each in statements], "COMMIT"]

    def refusals(keys, mode, statements):
        db.execute(RESET + "".join(f"; ALTER TABLE {t} OWNER TO agent" for t in TABLES))
        if keys.get("journal"):
            watch(db)
        listener = Listener()
        client = Clocked(db, Services(load(keys, mode), listener))
        reply = client.sql(*unit(statements))
        client.close()
        assert bool(reply.errors) == (mode == "enforce" and bool(listener.rules)), reply
        return listener.rules

    def explained(keys, statements):
        rules = Rules(load(keys, "enforce").profiles[0])
        verdicts = explain_text(rules, "; ".join(unit(statements)).encode(), False)
        asks = any("This needs approval" in verdict.reason for verdict in verdicts)
        return {verdict.rule for verdict in verdicts if verdict.rule} | (
            {"approval_required"} if asks else set()
        )

    units = st.lists(st.sampled_from([*STATEMENTS]), min_size=1, max_size=3, unique=True)

    @settings(max_examples=80)
    @given(some_of(DECISIVE, 2), some_of(OTHERS, 6), units)
    @example({"require_where": True}, {}, ["UPDATE small SET n = {n}"])
    @example({"max_rows_changed": 10}, {"journal": True}, ["DELETE FROM big WHERE id > 5"])
    @example({"approve_above_rows": 10}, {}, ["DELETE FROM big WHERE id > 5"])
    @example({"destructive": "refuse"}, {}, ["TRUNCATE spare"])
    @example({"require_key": True}, {}, ["INSERT INTO t VALUES ({n})"])
    @example({"deny_functions": ["f"]}, {}, ["SELECT f()"])
    def agree(decisive, others, statements):
        keys = decisive | others
        try:
            load(keys, "enforce")
        except PolicyError:
            assume(False)
        enforced = refusals(keys, "enforce", statements)[:1]
        observed = refusals(keys, "observe", statements)
        foretold = explained(keys, statements)
        assert bool(enforced) == bool(observed)
        assert set(enforced) <= set(observed)
        assert foretold <= set(observed)
        if sum(STATEMENTS[each] for each in statements) > 10:
            foretold |= {rule for key, rule in BY_COUNT.items() if key in keys}
        assert set(enforced) <= foretold
        seen.update(enforced or [None])

    agree()
    assert seen >= {None, "not_allowed", "missing_where", "key_required", "too_many_rows"}
    assert seen >= {"destructive", "approval_required"}
