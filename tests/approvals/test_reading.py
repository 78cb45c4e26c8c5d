"""What an approver reads of a request."""

from hashlib import sha256

import pytest

from pgguard.approvals import requests
from pgguard.approvals.reading import Piece
from pgguard.approvals.samples import Sample
from pgguard.evidence.headlines import headline
from pgguard.schema import stored_work as work
from pgguard.schema.stored_work import Copy, Ignored, StoredWork, parameter
from support.approvals import SCOPE, sample_of, work_of

VALUES = {
    "int2": "-7",
    "int4": "70000",
    "int8": "9007199254740993",
    "float8": "0.1",
    "numeric": "0.000000012300",
    "bool": "false",
    "text": "naïve 'x'",
    "varchar": "",
    "bytea": "\\x00ff",
    "uuid": "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11",
    "date": "2024-02-29",
    "time": "23:59:01.500000",
    "timestamp": "2024-02-29 12:00:00",
    "timestamptz": "2024-02-29 12:00:00+00:00",
    "interval": "14 months -3 days 0.5 seconds",
    "jsonb": '{"a": 1.10}',
    "json": '{"b":1, "a":2}',
    "inet": "10.0.0.1",
    "int4[]": "{{1,NULL},{3,4}}",
    "text[]": '{"a,b","NULL",c,"\\""}',
    "uuid[]": "{}",
    "mood": "glad",
    "mood[]": "{glad}",
    "cents": "1250",
}


def read(approver, request):
    return requests.contents(approver, requests.find(approver, request))


def test_binary_parameters_read_as_values(db, asker, approver):
    db.execute("CREATE TYPE mood AS ENUM ('glad'); CREATE DOMAIN cents AS int8")
    parameters = []
    for name, value in VALUES.items():
        query = f"SELECT %s::text::{name}, '{name}'::regtype::oid"
        cursor = approver.execute(query, [value], binary=True)
        parameters.append(
            parameter(cursor.pgresult.get_value(0, 0), cursor.fetchone()[1], True, "")
        )
    odd = [{"type": oid, "hex": "01"} for oid in (0, 20, 1700, 1007, 600, 999999)]
    request = asker().request(work_of((["SELECT f()"], [*parameters, None, *odd])))
    [write] = read(approver, request).writes
    shown = [each.text for each in write.runs[0].parameters]
    assert shown == [*VALUES.values(), None, *["(binary) 01"] * len(odd)]


def test_work_reads_back_with_its_repeats_data_and_ignored_values(asker, approver):
    sent = StoredWork()
    for number in range(3):
        values = [parameter(b"\xff%d" % number, 0, False, "utf-8"), Ignored("t.at", None)]
        sent.add_write(["UPDATE t SET a = $1, at = $2"], values, SCOPE)
    savepoint = sent.saved()
    for _ in range(2):
        sent.add_write(["undone ", Ignored("t.at", "1")], [], {})
        sent = savepoint.saved()
    for time in ("'09:00'", "'09:01'"):
        sent.add_write(["UPDATE t SET at = ", Ignored("t.at", time)], [], SCOPE)
    sent.add_write(["COPY t FROM STDIN"], [], SCOPE)
    data = Copy()
    for _ in range(100):
        data.add(b"1\n" * 1000)
    sent.add_copy(data, "utf-8")

    agent = asker()
    request = agent.request(sent)
    assert agent.ask(sent)[:2] == ("pending", request)
    batch, first, second, copy = read(approver, request).writes
    assert [run.parameters[0].text for run in batch.runs] == ["\udcff0", "\udcff1", "\udcff2"]
    assert batch.runs[0].parameters[1] == Piece(None, None, "t.at")
    assert [first.text, second.text] == [f"UPDATE t SET at = '09:0{n}'" for n in (0, 1)]
    assert copy.scope == SCOPE
    stored = copy.runs[0].copy
    assert (len(stored.text), stored.bytes) == (work.COPY_BYTES_SHOWN, 200_000)
    assert stored.sha256 == sha256(b"1\n" * 100_000).hexdigest()


def test_work_past_the_limit_keeps_its_digest(monkeypatch):
    digest = work_of("a" * 100, "b").digest()
    monkeypatch.setattr(work, "MAX_BYTES", 100)
    large = work_of("a" * 100, "b")
    assert (large.fits(), large.digest()) == (False, digest)


def test_work_that_no_proxy_stored_is_called_unreadable(db, asker, approver):
    request = asker().request(sample=[1])
    marked = '[{"sql": [{"ignored": "x"}], "scope": {}}]'
    for text in ["no", "{}", "[" * 10**5, '[{"copy": ""}]', '[{"hidden": 1}]', marked]:
        db.execute(f"UPDATE pgguard.approval_requests SET work = '{text}'")
        assert read(approver, request) == requests.Contents(None, [])


@pytest.mark.parametrize(
    ("grant", "columns"),
    [
        ("GRANT SELECT ON people TO {}", ["id", "pay"]),
        ("GRANT SELECT (id) ON people TO {}", ["id"]),
        ("GRANT INSERT ON people TO {}", []),
        ("GRANT SELECT ON people TO {}; ALTER TABLE people ENABLE ROW LEVEL SECURITY", []),
    ],
)
def test_a_sample_shows_only_what_the_approver_may_read(db, asker, approver, grant, columns):
    db.execute("CREATE TABLE people (id int PRIMARY KEY, pay int)")
    db.execute(grant.format(approver.info.user))
    before = {"id": "1", "pay": "900"}
    request = asker().request(sample=[sample_of("public.people", (before, None))])
    [sample] = read(approver, request).samples
    assert sample.rows == [{"before": {name: before[name] for name in columns}}]
    assert (sample.columns, sample.withheld) == (columns, "pay" not in columns)


def test_a_sample_of_any_shape_can_be_read(db, asker, new_approver):
    odd = {
        "table": "public.t",
        "columns": ["id", 5],
        "key": 1,
        "summary": [1, {"column": "id"}, {"column": "id", "groups": [1, {"kind": []}]}],
        "rows": [1, {}, {"after": {"id": []}, "inside": {"id": 1}}],
    }
    request = asker().request(sample=[1, {"table": 1}, {"table": "gone", "columns": ["a"]}, odd])
    assert read(new_approver("IN ROLE pg_read_all_data"), request).samples == [
        Sample("gone", [], [], [], True),
        Sample("public.t", ["id"], [], [{"after": {"id": "[]"}}], False),
    ]


def test_a_headline_tells_an_update_with_no_where_once():
    effects = [("update", 2100, "public.loans"), ("insert", 1, "public.log")]
    assert headline(effects, ["update every row of public.loans"]) == (
        "Update every row of public.loans (2,100 rows), and insert 1 row in public.log"
    )
