"""n8n's Postgres node, in each of its ways to batch queries."""

import json

import pytest

from support.recipes import recipe

EMAILS = "SELECT email FROM customers WHERE id > 2 ORDER BY email"
INSERT = "INSERT INTO customers (email) VALUES ('{{ $json.email }}')"
TABLE = {"schema": "public", "table": "customers"}
TRANSACTION = {"queryBatching": "transaction"}
GOOD = [{"email": "c"}, {"email": "d"}]
BAD = [{"email": "e"}, {"email": "a@example.com"}]


@pytest.fixture
def n8n(guard, node):
    """Executes the node once for each set of parameters, and gives its rows or its error."""
    return lambda *runs, **keys: node(
        "workflow.mjs", guard(recipe("n8n", **keys)).dsn, json.dumps(runs)
    )


def test_a_batch_that_follows_its_refusal_commits_whole_or_not_at_all(db, n8n):
    *refusals, broken, _, read = n8n(
        {"query": INSERT, "items": BAD},
        {"query": INSERT, "items": BAD[:1]},
        {"query": INSERT, "items": BAD, "options": {"queryBatching": "independently"}},
        {"query": INSERT, "items": BAD, "options": TRANSACTION},
        {"query": INSERT, "items": GOOD, "options": TRANSACTION},
        {"query": EMAILS},
    )
    for refusal in refusals:
        assert "kept. If your tool has a transaction option" in refusal
    assert "duplicate key" in broken
    assert read == GOOD
    assert db.column(EMAILS) == ["c", "d"]


def test_a_key_on_each_query_of_a_batch_names_the_whole_batch(db, n8n):
    keyed = {"query": f"/* pgguard key='import-1' */ {INSERT}", "items": GOOD}
    keyless, untransacted, _, repeat = n8n(
        {"query": INSERT, "items": GOOD, "options": TRANSACTION},
        keyed,
        {**keyed, "options": TRANSACTION},
        {**keyed, "options": TRANSACTION},
        require_key=True,
    )
    assert "pgguard[key_required]" in keyless
    assert "COMMIT" not in keyless
    assert "pgguard[multi_statement_write]" in untransacted
    assert "pgguard[already_applied]" in repeat
    assert db.column(EMAILS) == ["c", "d"]


def test_the_nodes_own_operations_work_in_its_transaction(db, n8n):
    by_email = {"mappingMode": "autoMapInputData", "matchingColumns": ["email"]}
    mapped = {**TABLE, "columns": by_email, "options": TRANSACTION}
    chosen = {"values": [{"column": "email", "condition": "equal", "value": "d"}]}
    *_, selected = results = n8n(
        {**mapped, "operation": "insert", "items": GOOD},
        {**mapped, "operation": "update", "items": [{"email": "c", "credit": 5}]},
        {**mapped, "operation": "upsert", "items": [{"email": "e", "credit": 6}]},
        {**mapped, "operation": "deleteTable", "deleteCommand": "delete", "where": chosen},
        {**TABLE, "operation": "select", "returnAll": True},
    )
    assert [each for each in results if isinstance(each, str)] == []
    assert len(selected) == 4
    added = db.rows("SELECT email, credit FROM customers WHERE id > 2 ORDER BY 1")
    assert added == [("c", 5), ("e", 6)]
