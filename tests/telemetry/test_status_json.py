"""What /status.json says of refusals and sessions."""

import json
from contextlib import suppress

import psycopg
import pytest

from pgguard.policy.file.loading import PolicyError, parse
from pgguard.telemetry import event_totals
from pgguard.telemetry.event_totals import Client, EventDetails, EventTotals
from pgguard.telemetry.reload_causes import without_secrets
from support import release
from support.proxy import policy_toml

DEBIT = "UPDATE accounts SET balance = balance - 1 WHERE id = 1"


def status(proxy):
    return json.loads(proxy.get("/status.json")[1])


def test_a_refusal_at_commit_shows_the_write_and_its_check_or_count(guard):
    check = {"name": "solvent", "tables": ["public.accounts"], "after": "SELECT 8675309 < 0"}
    proxy = guard(private=True, check=[check], max_rows_changed=2)
    hidden = "WITH x AS (INSERT INTO t SELECT generate_series(1, 5)) SELECT 1"
    for sql in DEBIT, hidden:
        with pytest.raises(psycopg.Error):
            proxy.connect().execute(f"BEGIN; {sql}; COMMIT")
    groups = {group["name"]: group for group in status(proxy)["event_groups"]}
    failed, capped = groups["check_failed"], groups["too_many_rows"]
    assert (failed["check"], failed["writes"]) == ("solvent", [DEBIT.replace("1", "?")])
    assert (capped["rows_changed"], "INSERT INTO t" in str(capped)) == (5, True)
    assert "8675309" not in proxy.get("/status.json")[1]


def test_everything_in_the_releases_document_is_still_there(guard):
    def shape(value):
        if isinstance(value, list):
            return {("[]", *path) for item in value for path in shape(item)}
        if isinstance(value, dict):
            keys = value.keys() - {"description"}
            return {(key, *path) for key in keys for path in shape(value[key])}
        return {(type(value).__name__,)}

    documents = []
    for proxy in guard(env=release.FIRST.env()), guard(private=True):
        agent = proxy.connect()
        for _ in range(3):
            with suppress(psycopg.Error):
                agent.execute(DEBIT)
        documents.append(status(proxy))
    old, new = documents
    assert shape(old) <= shape(new)
    assert (new["version"], len(new["events"])) == (1, len(old["events"]))


def test_an_agent_in_a_loop_pushes_out_neither_others_nor_its_first_cause():
    seen = EventTotals()
    quiet, loud = Client("quiet", "app", "", "a"), Client("loud", "app", "", "a")
    seen.add(quiet, EventDetails("refusal", "not_allowed"), 0)
    seen.add(loud, EventDetails("refusal", "check_failed"), 1)
    for number in range(1000):
        seen.add(loud, EventDetails("refusal", "transaction_failed"), 2)
        seen.add(loud, EventDetails("refusal", "missing_where", f"DELETE FROM t{number}"), 3)
    kept = {(total.who, total.name): total for total in seen.largest_first()}
    assert [total.count for total in kept.values()] == [1000, 1000, 1, 1]
    assert len(kept[loud, "missing_where"].examples) == event_totals.MAX_EXAMPLES
    assert [each.is_first_cause for each in kept[loud, "check_failed"].examples.values()] == [True]

    for number in range(1000):
        seen.add(
            loud._replace(application_name=str(number)), EventDetails("refusal", "not_allowed"), 4
        )
    totals = seen.largest_first()
    assert len(totals) == event_totals.MAX_TOTALS
    assert [total.count for total in totals[:2]] == [1000, 1000]
    assert {quiet, loud._replace(application_name="999")} <= {total.who for total in totals}


def cause_of(**keys):
    with pytest.raises(PolicyError) as raised:
        parse(policy_toml(**keys).encode(), "it's.toml")
    return str(raised.value), without_secrets(str(raised.value), "it's.toml")


def check(**keys):
    return {"check": [{"name": "c", "tables": ["public.t"], **keys}]}


@pytest.mark.parametrize(
    "keys",
    [
        {"statement_timeout": "30 sec"},
        {"allow": ["read only"], "tables": ["a, b"], "require_where": "yes please"},
        {f"unknown_{number}": 1 for number in range(4)},
        check(after="SELECT count(*) = 0 FROM accounts"),
        check(after="SELECT 1 FROM WHERE"),
    ],
)
def test_a_failed_reload_shows_its_whole_cause(keys):
    message, shown = cause_of(**keys)
    assert shown == message


@pytest.mark.parametrize(
    "keys",
    [
        check(after="SELECT 1 'a secret'"),
        check(after="SELECT 1 'secret'"),
        check(after="SELECT 'one\nsecret"),
        check(after=["SELECT 'secret'"]),
        check(after=["SELECT 'secret', \"x\"" + " " * 100]),
        check(conserves="sum(x) WHERE y = 'secret'"),
        {"check": ["SELECT 'secret'"]},
        {"upstream": ["postgresql://me:secret@db"]},
    ],
)
def test_a_failed_reload_shows_no_sql_of_a_check_and_no_url(keys):
    message, shown = cause_of(**keys, statement_timeout="30 sec")
    assert "secret" in message
    assert "secret" not in shown
    assert "'30 sec' is not a duration" in shown
