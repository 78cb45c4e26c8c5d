"""The summary of a trial's rows, as an approver reads it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgguard.approvals import requests
from pgguard.approvals.marking import differences
from pgguard.approvals.overview import overview
from pgguard.approvals.parameters import column_names
from pgguard.approvals.samples import action_of
from pgguard.approvals.wording import row_limit
from pgguard.evidence.headlines import at_stake, effects_of, headline
from support import journal
from support.approvals import work_of

TABLE = "public.people"
EVERY_ACTION = {TABLE: {"insert": 1, "update": 1, "delete": 1}}


@pytest.fixture
def agent(db, asker):
    agent = asker()
    agent.execute("""
        CREATE TABLE people (id int PRIMARY KEY, plan text, pay numeric, notes text, prefs jsonb);
        INSERT INTO people SELECT n, 'test', n * n, 'note ' || n,
            jsonb_build_object('n', n, 'tags', '["a"]'::jsonb, 'admin', false)
        FROM generate_series(1, 200) AS n
    """)
    journal.watch(db)
    return agent


@pytest.fixture
def trial(agent, new_approver):
    reader = new_approver("IN ROLE pg_read_all_data")

    def run(*statements, approver=reader):
        request = agent.request(work_of(*statements), sample=agent.rehearse(*statements))
        [sample] = requests.contents(approver, requests.find(approver, request)).samples
        return sample

    return run


def read(sample):
    seen = overview(effects_of(EVERY_ACTION), [sample])
    usual = [f"{each.column} {each.words}" for part in seen.parts for each in part.lines]
    return [(each.column, each.key) for each in seen.rare], usual


def test_one_odd_row_is_on_top_whatever_makes_it_odd(trial):
    for column, usual, odd, words in [
        ("plan", "'gold'", "'free'", "plan becomes 'gold'"),
        ("plan", "'p' || id", "NULL", "plan gets various values"),
        ("plan", "plan", "'free'", None),
        ("pay", "pay + 25", "pay + 26", "pay rises by 25"),
        ("pay", "pay * 1.1", "pay * 2", "pay rises by 10%, and becomes 1.1 to 44000.0"),
        ("pay", "pay * 1.1", "pay * 0.99", "pay rises by 10%, and becomes 1.1 to 44000.0"),
        ("pay", "50000 + id", "1e9", None),
        ("pay", "pay - 1", "'NaN'", "pay falls by 1"),
        ("notes", "notes || ' (moved)'", "'gone'", "notes gains ' (moved)' at its end"),
        ("prefs", """prefs || '{"x": 1}'""", """prefs || '{"x": 2}'""", "prefs changes alike"),
        (
            "prefs",
            "jsonb_set(prefs, '{n}', to_jsonb(-id))",
            """prefs || '{"n": 0, "admin": true}'""",
            "prefs changes in the same places",
        ),
    ]:
        value = f"CASE id WHEN 177 THEN {odd} ELSE {usual} END"
        other = ", pay = 0" * (usual == column)
        rare, lines = read(trial(f"UPDATE people SET {column} = {value}{other}"))
        assert (column, "id 177") in rare[:3], (value, rare)
        if words:
            assert (len(rare), lines) == (1, [words]), value


def test_work_with_nothing_odd_has_nothing_on_top(trial):
    for change in ["pay = pay * 1.05", "plan = md5(id::text)", "plan = 'p' || id % 15", "id = -id"]:
        assert read(trial(f"UPDATE people SET {change}"))[0] == [], change


def test_an_odd_row_is_seen_among_inserts_and_deletes(agent, trial):
    agent.execute("UPDATE people SET plan = 'paying' WHERE id = 150")
    rare, _ = read(
        trial(
            "DELETE FROM people",
            "INSERT INTO people SELECT n, 'new', CASE n WHEN 1099 THEN 1e7 ELSE n END"
            " FROM generate_series(1001, 1100) AS n",
        )
    )
    assert rare == [("pay", "id 1099"), ("plan", "id 150")]


def test_each_action_has_samples_and_a_row_written_twice_counts_once(trial):
    sample = trial(
        "INSERT INTO people SELECT generate_series(1001, 1100)",
        "UPDATE people SET plan = 'a' WHERE id <= 200",
        "UPDATE people SET plan = 'b' WHERE id <= 200",
        "DELETE FROM people WHERE id IN (199, 200)",
    )
    assert list(map(action_of, sample.rows)) == ["delete"] * 2 + ["update"] * 9 + ["insert"] * 9
    [plan] = [each for each in sample.summary if each.action == "update"]
    assert (plan.rows, plan.groups[0].before, plan.groups[0].after) == (198, "test", "b")


def test_an_update_of_the_key_is_no_delete(trial):
    [row] = trial("UPDATE people SET id = 0 WHERE id = 1").rows
    assert (row["before"]["id"], row["after"]["id"]) == ("1", "0")


def test_a_change_between_distant_ones_is_owned_up_to(agent, trial):
    agent.execute("UPDATE people SET notes = repeat('é ', 50000)")
    ends = "'<' || substr({}, 2, 99998) || '>'"
    for middle, is_told in [("notes", False), ("overlay(notes PLACING '!' FROM 50000)", True)]:
        [row] = trial(f"UPDATE people SET notes = {ends.format(middle)} WHERE id = 1").rows
        assert len(row["after"]["notes"]) < 1100
        assert (row["after"]["notes"][0], row["after"]["notes"][-1]) == ("<", ">")
        assert ("may differ" in row["after"]["notes"]) == is_told


def test_the_summary_leaves_out_what_the_approver_may_not_read(db, trial, approver):
    work = """UPDATE people SET plan = 'gold', pay = 987654, prefs = '{"pin": 987654}'"""
    db.execute(f"GRANT SELECT (plan) ON people TO {approver.info.user}")
    sample = trial(work, approver=approver)
    assert [(each.column, each.groups[0].key) for each in sample.summary] == [("plan", None)]
    assert "987654" not in str(sample)


@pytest.mark.parametrize("hidden", ["id", "pay"])
def test_a_right_guess_at_a_hidden_value_gives_the_same_summary(db, agent, hidden):
    readable = {"id", "plan", "pay", "notes", "prefs"} - {hidden}
    db.execute(f"""
        ALTER TABLE people OWNER TO postgres; REVOKE ALL ON people FROM agent;
        GRANT UPDATE, SELECT ({", ".join(readable)}) ON people TO agent
    """)
    for change in ("", ", plan = 'gold'"):
        right, wrong = (
            agent.rehearse(f"UPDATE people SET {hidden} = {guess}{change} WHERE notes = 'note 1'")
            for guess in (1, 777)
        )
        assert right == wrong
    assert [each["column"] for each in json.loads(right)[0]["summary"]] == ["plan"]


@given(*[st.lists(st.sampled_from(["word", " ", "x" * 30, ".", "é"]), max_size=30)] * 2)
def test_values_that_differ_never_read_alike(old, new):
    old, new = "".join(old), "".join(new)
    [(_, before, after)] = differences(old, new, None)
    assert (before == after) == (old == new)
    for spans, text in ((before, old), (after, new)):
        assert all(span.text in text for span in spans if span.differs)


@pytest.mark.parametrize(
    ("sql", "names"),
    [
        ("UPDATE t SET a = $2::int, b = b * $1 WHERE t.id IN ($3, $4)", ["b", "a", "id", "id"]),
        ("UPDATE t SET (a, b) = ($1, $2) WHERE $3 < c LIMIT", []),
        ("UPDATE t SET (a, b) = ($1, $2) WHERE $3 < c", ["a", "b", "c"]),
        ("UPDATE t SET a = CASE WHEN id = $1 THEN $2 END", ["id", "a"]),
        ("INSERT INTO t (a, b) VALUES ($1, $2) ON CONFLICT (a) DO UPDATE SET c = $3", "abc"),
        ("INSERT INTO t (a, b) SELECT p::int, q FROM (VALUES ($1, $2)) AS v (p, q)", "ab"),
        ("UPDATE t SET a = (SELECT f($2) FROM u WHERE k = $1)", ["k"]),
        ("INSERT INTO t VALUES ($1)", []),
    ],
)
def test_a_parameter_is_named_after_its_column(sql, names):
    assert column_names(sql) == dict(enumerate(names, 1))


def test_the_worst_action_leads_the_headline():
    changes = {f"t{n}": {"insert": 900, "update": 300} for n in range(3)} | {"u": {"delete": 1}}
    assert headline(effects_of(changes)) == (
        "Delete 1 row in u, update 900 rows in 3 tables, and insert 2,700 rows in 3 tables"
    )
    assert headline(effects_of(changes), ["update every row of t0", "drop table v"]) == (
        "Drop table v, delete 1 row in u, and 3 other changes"
    )
    allowed = [{"what": "delete rows of u"}, {"what": "drop table v"}]
    assert headline([("delete", 1, "u")], [], allowed) == "Drop table v, and delete 1 row in u"


def test_what_is_at_stake_claims_only_what_is_known():
    def item(what, count, back_by=None, exact=True):
        return {"what": what, "count": count, "unit": "rows", "exact": exact, "back_by": back_by}

    swept = [item("delete every row of t", 5), item("delete rows of t", 5)]
    assert at_stake([*swept, item("truncate u", None), item("drop v", 9000, "restore", False)]) == (
        "5 rows and an unknown amount of data cannot be brought back,"
        " and about 9,000 rows can be brought back"
    )


@pytest.mark.parametrize("text", ["2.000", "2,5", "20,00", "0", "-1", "²", "1e3", "9" * 30, ""])
def test_a_limit_that_could_be_misread_is_refused(text):
    with pytest.raises(ValueError, match="whole number"):
        row_limit(text)
