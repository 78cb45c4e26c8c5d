"""The Changes pages: finding a change, reaching all its rows, and taking it back."""

import csv
import io
import json
import re
from html import unescape

import pytest

from pgguard.console.downloads import cell
from pgguard.undo import records
from support.journal import add_approver, watch

ODD = [
    "=1+1",
    "007",
    "",
    None,
    'a,"b"\n\\',
    "@x",
    "-2+3",
    "1e5",
    "Mar 1",
    "\t=1",
    "é<b>",
    "'",
    "12",
]


@pytest.fixture
def notes(db, site):
    site.agent.execute("""
        CREATE TABLE notes (id int PRIMARY KEY, body text, seen int DEFAULT 0);
        INSERT INTO notes SELECT generate_series(1, 60)
    """)
    watch(db, "notes")


def keys(page):
    return [int(each) for each in re.findall(r'class="key">id <code><bdi>(\d+)', page.text)]


def href(page, label):
    found = re.search(rf'href="[./]*(/[^"#]*)[^"]*">{label}<', page.text)
    return found and unescape(found[1])


def receipts(visitor, query):
    page = visitor.get(f"/changes?{query}").text
    links = re.findall(r'<li><a href="\.(/changes/[^"]+)"', page)
    return [re.search(r"<dd><code>(.*?)<", visitor.get(each).text)[1] for each in links]


@pytest.mark.parametrize("is_netted", [True, False])
def test_every_row_of_a_change_can_be_reached(site, notes, monkeypatch, is_netted):
    monkeypatch.setattr(records, "MAX_NETTED_ROWS", 100 * is_netted)
    site.agent.commit("r-1", "UPDATE notes SET seen = 1", "UPDATE notes SET seen = 2 WHERE id = 9")
    visitor, path, seen = site.visitor(), "/changes/r-1", []
    assert "Rows 51 to " in visitor.get(href(visitor.get(path), "Last")).text
    while path:
        page = visitor.get(path)
        seen += keys(page)
        path = href(page, "Next")
    assert seen == [*range(1, 61), *[9] * (not is_netted)]


def test_changes_are_found_by_row_receipt_and_time(db, site, notes):
    for number, row in enumerate([7, 17, 7]):
        site.agent.commit(f"r-{number}", f"UPDATE notes SET seen = seen + 1 WHERE id = {row}")
        query = "UPDATE pgguard.journal_transactions SET recorded_at = %s WHERE receipt_id = %s"
        db.execute(query, [f"2125-03-0{number + 1} 10:00:00.5Z", f"r-{number}"])
    visitor = site.visitor()
    assert receipts(visitor, "table=notes&row=id%3D7") == ["r-2", "r-0"]
    assert receipts(visitor, "table=notes&row=7&to=2125-03-01") == ["r-0"]
    assert receipts(visitor, "receipt=r-1") == ["r-1"]
    assert receipts(visitor, "from=2125-03-02&to=2125-03-02+10:00:00+UTC") == ["r-1"]
    assert receipts(visitor, href(visitor.get("/changes/r-1"), "History")[9:]) == ["r-1"]
    for query, why in [
        ("row=7", "give its table too"),
        ("table=notes&row=seen%3D1", "by the primary key: id"),
        ("table=notes&row=seven", "invalid input syntax"),
        ("from=yesterday", "write a time as"),
        ("to=9999-12-31T23:59:59.9", "write a time as"),
    ]:
        page = visitor.get(f"/changes?{query}")
        assert (page.status, why in page.text) == (400, True)


def test_a_download_holds_every_value_whole_and_as_text(db, site, notes):
    values = [*ODD, "long " * 100]
    for number, value in enumerate(values, 1):
        db.execute("UPDATE notes SET body = %s WHERE id = %s", [value, number])
    site.agent.commit("r-1", "DELETE FROM notes")
    visitor = site.visitor()
    page = visitor.get("/changes/r-1")
    exact = json.loads(visitor.get(href(page, "Download all as JSON")).text)
    assert [each["before"]["body"] for each in exact] == values + [None] * (60 - len(values))
    sheet = visitor.get(href(page, "Download CSV"))
    assert sheet.headers["Content-Disposition"] == 'attachment; filename="r-1-public.notes.csv"'
    rows = list(csv.DictReader(io.StringIO(sheet.text.removeprefix("\ufeff"), newline="")))
    cells = [each["body before"] for each in rows]
    assert (len(rows), cells[:4]) == (60, ["'=1+1", "'007", "'", ""])
    assert [each.removeprefix("'") if each else None for each in cells[: len(values)]] == values


@pytest.mark.parametrize(
    "value", ["=A1", "+1", " =1", "\r=1", "1\n", "TRUE", "may-5", "1" * 16, "\uff1d1"]
)
def test_what_a_spreadsheet_would_reinterpret_is_marked_as_text(value):
    assert cell(value) == f"'{value}"


def test_no_page_or_download_shows_a_hidden_value(db, site, notes):
    reader = db.create_role()
    add_approver(db, reader)
    db.execute(f"GRANT SELECT (id, seen) ON notes TO {reader}")
    site.agent.commit("r-1", "UPDATE notes SET body = 'secret', seen = 41 WHERE id = 1")
    visitor = site.visitor()
    visitor.sign_in(reader, db.server.password(reader), db.name)
    for path in ["", "?table=notes&row=1", "/r-1", "/r-1/rows.csv", "/r-1/rows.json"]:
        text = visitor.get(f"/changes{path}").text
        assert (bool(re.search(r'[>"]41[<"]', text)), "secret" in text) == (True, False), path


def test_leaving_the_only_changed_column_undoes_nothing_and_says_so(db, site, notes):
    site.agent.commit("r-1", "UPDATE notes SET seen = 1 WHERE id = 1")
    db.execute("UPDATE notes SET seen = 2 WHERE id = 1")
    visitor = site.visitor()
    page = visitor.post("/changes/r-1", keep="seen", confirm="yes").text
    assert ("There is nothing to do" in page, "is undone" in page) == (True, False)
    db.execute("UPDATE notes SET seen = 1 WHERE id = 1")
    assert "The change is undone" in visitor.post("/changes/r-1", confirm="yes").text
    assert db.value("SELECT max(seen) FROM notes") == 0
