"""Pages with much to show, and actions that are refused."""

import html
import json
import re

from hypothesis import given
from hypothesis import strategies as st

from pgguard.approvals import requests
from pgguard.approvals.text import visible
from pgguard.console.highlight import spans
from pgguard.schema.stored_work import Copy
from support.approvals import Asker, sample_of, work_of

PAST = """
    INSERT INTO pgguard.approval_requests (
        id, login, application, digest, ticket, created_at, expires_at, bytes, approved,
        decided_by, decided_at, reasons, changes, destroyed, work, ignored
    )
    SELECT 'apr_' || n, 'agent', '', n, n, at, at + interval '1 hour', 0, n % 2 = 0,
        'someone', at, '[]', '{"public.t": {"update": 5}}', '[]', '[]', '[]'
    FROM generate_series(1, 10000) AS n,
        LATERAL (SELECT now() - (n / 10 + 1) * interval '1 day' AS at) AS t;
    ANALYZE pgguard.approval_requests
"""


def test_a_page_of_ten_thousand_past_requests_reads_few_of_them(db, site):
    db.execute(PAST)
    waiting = site.agent.request()
    visitor, path, seen = site.visitor(), "/?status=denied", []
    for _ in range(3):
        text = visitor.get(path).text
        seen += re.findall(r'href="\./requests/(\w+)"', text)
        path = html.unescape(re.search(r'href="\.([^"]*)">Older', text)[1])
    denied = "SELECT id FROM pgguard.approval_requests WHERE NOT approved"
    denied += " ORDER BY created_at DESC, id DESC"
    assert seen == [waiting, *db.column(denied)[:75]]

    approver = db.connect(site.role)
    with approver.transaction():
        approver.execute("""
            SELECT pgguard.list_approvals(NULL, '{pending}', NULL, NULL, 200);
            SELECT pgguard.list_approvals(NULL, '{denied}', NULL, 'apr_5001', 26);
            SELECT pgguard.approvals_waiting()
        """)
        read = (
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = %s"
        )
        assert approver.execute(read, ["approval_requests"]).fetchone()[0] < 200


def test_work_that_is_too_long_for_its_page_says_so_and_can_be_read_whole(site):
    visitor = site.visitor()
    copy = work_of("COPY t FROM STDIN")
    data = Copy()
    data.add(b"1\n" * 5000 + b"the end\n")
    copy.add_copy(data, "utf-8")
    for work in [
        work_of(*[f"SELECT f({number})" for number in range(60)], "the end"),
        work_of(" " * 10**6 + "the end"),
        work_of(*[(["SELECT f($1)"], [{"text": text}]) for text in ["1"] * 2500 + ["the end"]]),
        copy,
    ]:
        path = f"/requests/{site.agent.request(work)}"
        page = visitor.get(path).text
        assert "only part of the work" in page
        assert len(page) < 50_000
        whole = visitor.get(f"{path}/sql")
        assert ("the end" in whole.text, whole.headers.get_content_type()) == (True, "text/plain")
    assert "only part of the work" not in visitor.get(f"/requests/{site.agent.request()}").text


def test_a_refused_action_says_why_and_keeps_the_note(db, site):
    visitor, request = site.visitor(), site.agent.request()
    path = f"/requests/{request}"
    for limit, why in [("10", "already changes 2500 rows"), ("many", "whole number")]:
        reply = visitor.post(path, decision="approve", up_to=limit, note="my note")
        assert (reply.status, why in reply.text, "my note" in reply.text) == (409, True, True)
    requests.decide(db.connect("postgres"), request, False)
    assert "postgres has already denied" in visitor.post(path, decision="approve").text
    assert site.agent.status(request)[0] == "denied"

    own = Asker(db.connect(site.role)).request()
    assert "This request is your own" in visitor.get(f"/requests/{own}").text
    assert "needs a superuser" in visitor.post("/sessions/pause", role="postgres").text
    site.agent.commit("r-1", "UPDATE accounts SET balance = 1", "INSERT INTO t VALUES (1)")
    assert "public.t is not watched" in visitor.get("/changes/r-1").text
    assert visitor.post("/changes/r-1", confirm="yes").status == 409
    assert db.balances() == [1, 1]
    for missing in ["/requests/none", "/changes/none", "/none"]:
        assert visitor.get(missing).status == 404


def test_an_undo_leaves_the_columns_that_its_plan_left(db, site):
    site.agent.execute("ALTER TABLE accounts ADD touched int DEFAULT 0")
    site.agent.commit("r-1", "UPDATE accounts SET balance = 1, touched = 1")
    db.execute("UPDATE accounts SET touched = 2")
    visitor = site.visitor()
    assert "2 conflicts" in visitor.post("/changes/r-1").text
    plan = visitor.post("/changes/r-1", keep=" touched,").text
    visitor.post(html.unescape(re.search(r'action="\.\.(/changes/[^"]*)"', plan)[1]), confirm="yes")
    assert db.rows("SELECT balance, touched FROM accounts ORDER BY id") == [(500, 2), (0, 2)]


@given(
    st.lists(st.sampled_from([*"'\"$\\ \né1", "--", "/*", "*/", "e'", "$a$", " SET ", "\udcff"]))
)
def test_colouring_never_changes_the_sql(pieces):
    sql = "".join(pieces)
    assert "".join(text for _, text in spans(sql)) == visible(sql)
    assert "".join(text for _, text in spans(sql, True)).split() == visible(sql).split()


def test_a_request_with_only_the_columns_of_format_2_is_shown(db, site):
    rows = [({"id": "1", "balance": "500"}, {"id": "1", "balance": "400"})]
    db.execute(f"""
        INSERT INTO pgguard.approval_requests (
            id, login, application, digest, ticket, created_at, expires_at, bytes,
            reasons, changes, destroyed, work, ignored, sample
        ) VALUES (
            'apr_1', 'agent', '', '1', '1', now(), now() + interval '1 hour', 0, '[]',
            '{{"public.accounts": {{"update": 1}}}}', '["drop table public.old"]',
            '[{{"sql": ["DROP TABLE old"], "scope": {{}}}}]', '[]',
            '{json.dumps([sample_of("public.accounts", *rows)])}'
        )
    """)
    text = site.visitor().get("/requests/apr_1").text
    for part in ["This destroys data", "drop table public.old", "<bdi>400</bdi>", "Approve</"]:
        assert part in text
    assert "brought back" not in text
