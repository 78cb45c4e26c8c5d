"""An undo leaves the database's own rules intact, and work is called undoable only if it is."""

import pytest

from support.journal import Journaled, undo, watch

BILLING = """
    CREATE TABLE clients (id int PRIMARY KEY, owed int, note text);
    CREATE TABLE invoices (id int PRIMARY KEY, client int, amount int, sent boolean, seen int);
    INSERT INTO clients VALUES (1, 0), (2, 0);
    INSERT INTO invoices VALUES (1, 1, 100, false), (2, 2, 100, false), (3, 2, 0, true);
    CREATE FUNCTION add_up(who int) RETURNS void LANGUAGE sql AS 'UPDATE clients SET owed = (
        SELECT coalesce(sum(amount), 0) FROM invoices WHERE sent AND client = who) WHERE id = who';
    CREATE FUNCTION bill() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN PERFORM add_up(coalesce(NEW.client, OLD.client)); RETURN NULL; END';
    CREATE TRIGGER bill AFTER INSERT OR UPDATE OR DELETE ON invoices
        FOR EACH ROW EXECUTE FUNCTION bill()
"""
DISAGREEING = """
    SELECT id FROM clients AS c
    WHERE owed <> (SELECT coalesce(sum(amount), 0) FROM invoices WHERE sent AND client = c.id)
"""
RAISE_DRAFT = "UPDATE invoices SET amount = 500 WHERE id = 1"
SEND = "UPDATE invoices SET sent = true WHERE id = 1"
SEATS = """
    CREATE TABLE seats (id int PRIMARY KEY, seat int); INSERT INTO seats VALUES (1, 7), (2, 8);
    CREATE FUNCTION once() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        IF EXISTS (SELECT FROM seats WHERE seat = NEW.seat AND id <> NEW.id) THEN
            RAISE 'seat % is booked twice', NEW.seat;
        END IF;
        RETURN NEW;
    END $$;
"""
REFUSE = "CREATE FUNCTION no() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'no'; END $$;"


def journaled(db, schema):
    db.connect().execute(schema)
    watch(db)
    return Journaled(db.connect())


@pytest.fixture
def billing(db):
    return journaled(db, BILLING)


def test_a_row_from_which_a_trigger_has_since_derived_data_is_a_conflict(db, billing, cli):
    receipt = billing.commit(RAISE_DRAFT)["id"]
    db.execute(SEND)
    (conflict,) = undo(db, receipt).conflicts
    assert (conflict.kind, conflict.key, conflict.trigger) == ("trigger", {"id": "1"}, "bill")
    assert (conflict.now["sent"], db.column(DISAGREEING)) == ("t", [])
    assert "--despite bill" in conflict.step
    assert "has a trigger bil." in cli("undo", receipt, "--despite", "bil").stderr
    assert cli("undo", receipt, "--despite", "bill", "--yes").exit_code == 0
    assert db.column(DISAGREEING) == [1]


@pytest.mark.parametrize("level", ["READ COMMITTED", "SERIALIZABLE"])
def test_undone_work_is_no_later_change_and_hides_none(db, billing, level):
    first = billing.begin("SAVEPOINT s", RAISE_DRAFT, "RELEASE s", level=level).commit()["id"]
    second = billing.begin(SEND, level=level).commit()["id"]
    db.execute("VACUUM (FULL, FREEZE) invoices, pgguard.journal_rows")
    assert undo(db, first).conflicts[0].later.receipt_id == second
    assert [undo(db, each).state for each in (second, first)] == ["undone", "undone"]

    first = billing.begin(RAISE_DRAFT, level=level).commit()["id"]
    db.execute(SEND)
    second = billing.begin("UPDATE invoices SET seen = 1 WHERE id = 1", level=level).commit()["id"]
    assert undo(db, second, first).state == "conflict"
    assert [undo(db, each).state for each in (second, first)] == ["undone", "conflict"]


def test_no_partial_undo_parts_derived_data_from_its_source(db, billing):
    receipt = billing.commit("UPDATE invoices SET amount = 9, seen = 1 WHERE id = 3")["id"]
    assert undo(db, receipt, tables=["invoices"]).state == "nothing_to_undo"
    assert undo(db, receipt, keep=["owed"]).state == "conflict"
    db.execute("UPDATE invoices SET sent = true WHERE id = 2")
    (conflict,) = undo(db, receipt).conflicts
    assert (conflict.columns, conflict.keep) == (["owed"], [])
    result = undo(db, receipt, skip_conflicts=True)
    assert {(each.table, each.reason) for each in result.left} == {
        ("public.clients", "conflict"),
        ("public.invoices", "linked"),
    }
    assert (result.state, db.column(DISAGREEING)) == ("nothing_to_undo", [])


@pytest.mark.parametrize("name", ["bill", "then_bill"])
def test_a_conflict_leaves_only_the_rows_that_a_trigger_ties_to_it(db, name):
    agent = journaled(db, BILLING.replace("TRIGGER bill", f"TRIGGER {name}"))
    receipt = agent.commit("UPDATE invoices SET amount = 7, sent = true")["id"]
    db.execute("UPDATE invoices SET seen = 1 WHERE id = 3")
    assert undo(db, receipt, skip_conflicts=True).state == "partly_undone"
    assert db.column("SELECT amount FROM invoices ORDER BY id") == [100, 7, 7]
    assert db.column("SELECT owed FROM clients ORDER BY id") == [0, 14]


def test_later_work_on_other_rows_conflicts_only_if_derived_data_now_depends_on_the_work(db):
    agent = journaled(db, BILLING.replace("sum(amount)", "max(amount)"))
    db.execute("UPDATE invoices SET sent = true WHERE id = 2")
    receipt = agent.commit("UPDATE invoices SET amount = 50 WHERE id = 3")["id"]
    db.execute("DELETE FROM invoices WHERE id = 2")
    (conflict,) = undo(db, receipt).conflicts
    assert "made owed of public.clients depend on these rows" in conflict.problem
    db.execute("INSERT INTO invoices VALUES (4, 2, 60, true)")
    assert undo(db, receipt).state == "undone"
    assert db.column("SELECT owed FROM clients ORDER BY id") == [0, 60]


def test_a_trigger_that_keeps_to_its_row_or_to_an_ignored_table_is_no_bar(db, cli):
    agent = journaled(
        db,
        """
        CREATE TABLE notes (id int PRIMARY KEY, a int, b int, stamp int DEFAULT 0);
        CREATE TABLE trail (what text); INSERT INTO notes VALUES (1, 0, 0);
        CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF TG_OP = 'UPDATE' AND NEW.a <> OLD.a THEN NEW.stamp := 1; END IF; -- update t
            RETURN NEW; END $$;
        CREATE FUNCTION log() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO trail VALUES (NEW::text); RETURN NULL; END';
        CREATE TRIGGER stamp BEFORE UPDATE ON notes FOR EACH ROW EXECUTE FUNCTION stamp();
        CREATE TRIGGER log AFTER UPDATE ON notes FOR EACH ROW EXECUTE FUNCTION log()
        """,
    )
    receipt = agent.commit("UPDATE notes SET a = 1")["id"]
    db.execute("SELECT pgguard.journal_store_pattern('ignore', 'public', 'trail')")
    db.execute("UPDATE notes SET b = 2")
    assert undo(db, receipt).state == "undone"
    assert (db.rows("TABLE notes"), len(db.rows("TABLE trail"))) == ([(1, 0, 2, 0)], 2)


@pytest.mark.parametrize(
    "trigger",
    [
        "CONSTRAINT TRIGGER once AFTER INSERT ON seats DEFERRABLE INITIALLY DEFERRED",
        "TRIGGER once BEFORE INSERT ON seats",
    ],
)
def test_a_trigger_that_checks_other_rows_stays_on(db, trigger):
    agent = journaled(db, f"{SEATS} CREATE {trigger} FOR EACH ROW EXECUTE FUNCTION once()")
    db.execute("ALTER TABLE seats ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY")
    db.execute("CREATE POLICY few ON seats USING (id < 3)")
    receipt = agent.commit("DELETE FROM seats")
    assert receipt["undoable"]
    db.execute("INSERT INTO seats VALUES (3, 7)")
    (conflict,) = undo(db, receipt["id"]).conflicts
    assert str(conflict) == "public.seats (id = 1): seat 7 is booked twice"
    assert undo(db, receipt["id"], skip_conflicts=True).state == "partly_undone"
    assert db.rows("TABLE seats ORDER BY id") == [(2, 8), (3, 7)]


def test_a_trigger_that_is_newer_than_the_work_is_a_conflict(db, billing):
    db.execute("ALTER TABLE invoices DISABLE TRIGGER bill")
    while_off = billing.commit(RAISE_DRAFT)["id"]
    db.execute("ALTER TABLE invoices ENABLE TRIGGER bill")
    assert "bill is newer" in str(undo(db, while_off).conflicts[0])
    earlier = billing.commit("DELETE FROM t", "INSERT INTO t VALUES (1)")["id"]
    db.execute(REFUSE + "CREATE TRIGGER no BEFORE UPDATE ON t FOR EACH ROW EXECUTE FUNCTION no()")
    assert undo(db, billing.commit("INSERT INTO t VALUES (2)")["id"]).state == "undone"
    assert (undo(db, earlier).conflicts[0].trigger, db.ids()) == ("no", [1])
    assert (undo(db, earlier, despite=["no"]).state, db.ids()) == ("undone", [])


def test_an_enum_label_that_now_names_another_value_is_a_conflict(db):
    agent = journaled(
        db,
        """
        CREATE TYPE tier AS ENUM ('basic', 'pro plan');
        CREATE TABLE plans (id int PRIMARY KEY, tier tier, history tier[]);
        INSERT INTO plans VALUES (1, 'pro plan', NULL), (2, 'basic', '{basic,pro plan}'),
            (3, 'basic', '{basic}')
        """,
    )
    receipt = agent.commit("DELETE FROM plans")["id"]
    db.execute("ALTER TYPE tier RENAME VALUE 'pro plan' TO 'legacy'")
    db.execute("ALTER TYPE tier ADD VALUE 'pro plan'")
    result = undo(db, receipt, skip_conflicts=True)
    assert [(each.key["id"], each.columns) for each in result.conflicts] == [
        ("1", ["tier"]),
        ("2", ["history"]),
    ]
    assert db.column("SELECT id FROM plans") == [3]


TABLE = "CREATE TABLE a (id int PRIMARY KEY, v int); INSERT INTO a VALUES (1, 1), (2, 2);"
WORK = "INSERT INTO a VALUES (3, 3); UPDATE a SET v = 5 WHERE id = 1; DELETE FROM a WHERE id = 2"


@pytest.mark.parametrize(
    "schema",
    [
        """CREATE SCHEMA lib; SET search_path = public, lib; ALTER SCHEMA lib OWNER TO agent;
        CREATE FUNCTION lib.fine(int) RETURNS boolean LANGUAGE sql AS 'SELECT true';
        CREATE FUNCTION helper(int) RETURNS boolean LANGUAGE sql AS 'SELECT fine($1)';
        CREATE FUNCTION ok(int) RETURNS boolean LANGUAGE plpgsql AS 'BEGIN RETURN helper($1); END';
        ALTER TABLE a ADD CHECK (ok(v))""",
        """ALTER TABLE a ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY;
        CREATE POLICY tenant ON a USING (current_setting('app.tenant', true) = 'x')""",
        "CREATE RULE copy AS ON DELETE TO a DO ALSO INSERT INTO t VALUES (OLD.id)",
        """CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN INSERT INTO t VALUES (NEW.id); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER note AFTER UPDATE ON a INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION note()""",
        """CREATE FUNCTION up() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            IF NEW.v < (SELECT max(v) FROM a) THEN RAISE 'too low'; END IF; RETURN NEW; END $$;
        CREATE TRIGGER up BEFORE UPDATE ON a FOR EACH ROW EXECUTE FUNCTION up()""",
    ],
    ids=["unqualified helper", "forced row security", "rule", "deferred trigger", "one-way check"],
)
def test_work_that_is_called_undoable_is_undone(db, schema):
    agent = journaled(db, TABLE + schema)
    definition = """
        SELECT relforcerowsecurity, ARRAY(SELECT ev_enabled FROM pg_rewrite WHERE ev_class = c.oid),
            ARRAY(SELECT tgenabled FROM pg_trigger WHERE tgrelid = c.oid ORDER BY oid)
        FROM pg_class AS c WHERE relname = 'a'
    """
    before = db.rows(definition)
    receipt = agent.commit("SET LOCAL search_path = public, lib; SET LOCAL app.tenant = x", WORK)
    result = undo(db, receipt["id"])
    assert (receipt["undoable"], result.conflicts, result.state) == (True, [], "undone")
    assert (db.rows("TABLE a ORDER BY id"), db.ids()) == ([(1, 1), (2, 2)], [])
    assert db.rows(definition) == before


@pytest.mark.parametrize(
    ("schema", "obstacle", "removal"),
    [
        (
            "ALTER TABLE a DROP CONSTRAINT a_pkey; CREATE PUBLICATION p FOR TABLE a",
            "the publication p, since public.a has no replica identity",
            "ALTER TABLE a REPLICA IDENTITY FULL",
        ),
        (
            REFUSE
            + "CREATE CONSTRAINT TRIGGER no AFTER DELETE ON a FOR EACH ROW EXECUTE FUNCTION no()",
            "the constraint trigger no on public.a",
            "DROP TRIGGER no ON a",
        ),
    ],
)
def test_an_undo_that_may_be_refused_is_not_promised_but_can_be_tried(
    db, schema, obstacle, removal
):
    receipt = journaled(db, TABLE + schema).commit("INSERT INTO a VALUES (3, 3)")
    assert receipt["why_not"] == f"an undo may be refused by {obstacle}"
    assert undo(db, receipt["id"]).state == "conflict"
    db.execute(removal)
    assert undo(db, receipt["id"]).state == "undone"


def test_a_constraint_that_the_old_rows_may_break_is_not_promised_to_pass(db):
    agent = journaled(db, TABLE + "ALTER TABLE a ADD CONSTRAINT big CHECK (v > 1) NOT VALID")
    assert agent.commit("INSERT INTO a VALUES (3, 3)")["undoable"]
    assert agent.commit("UPDATE a SET id = 4 WHERE id = 3")["undoable"]
    assert not agent.commit("UPDATE a SET v = 9 WHERE id = 1")["undoable"]
    assert "big on public.a, which is not validated" in agent.commit("DELETE FROM a")["why_not"]


def test_what_add_column_gave_a_row_is_no_later_change_also_after_a_rewrite(db):
    receipt = journaled(db, TABLE).commit("INSERT INTO a VALUES (3, 3), (4, 4), (5, 5)")["id"]
    db.execute("ALTER TABLE a ADD tier text DEFAULT 'a b', ADD at timestamptz DEFAULT now()")
    db.execute("VACUUM FULL a")
    assert undo(db, undo(db, receipt).receipt["id"]).state == "undone"
    db.execute("ALTER TABLE a DROP at, ADD token uuid DEFAULT gen_random_uuid()")
    db.execute("UPDATE a SET tier = 'gold' WHERE id = 4")
    assert undo(db, receipt, skip_conflicts=True).conflict_count == 1
    assert db.column("SELECT id FROM a ORDER BY id") == [1, 2, 4]
