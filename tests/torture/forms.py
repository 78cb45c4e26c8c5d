"""The statements that programs are made of, with what each means, and the tables they use.

Every write inserts rows that carry its own tag and its transaction's id, so the data shows which
writes were kept, and together with which. Writes take turns among the views and among one to
three rows, so that a receipt's table and count point at one of the latest two dozen.
Chores carry no tag, so that their text repeats. Their tables show how many were kept.
"""

from dataclasses import dataclass

from torture import chores

VIEWS = 8
ROW_COUNTS = (1, 2, 3)
TENANT = "torture_tenant"
GATE = 7  # an advisory lock that the stage holds throughout
BULK = ", ".join(f"{number} + 1" for number in range(12_000))

SCHEMA = f"""{chores.SCHEMA}
CREATE TABLE effects (
    tag int NOT NULL,
    amount int NOT NULL DEFAULT 0 CHECK (amount < 100),
    late int UNIQUE DEFERRABLE INITIALLY DEFERRED,
    xid bigint NOT NULL DEFAULT txid_current()
);
INSERT INTO effects (tag, late) VALUES (0, 1);
CREATE TABLE forbidden (id int);
CREATE TABLE nothing (id int);
CREATE VIEW visible AS SELECT current_user::text AS scope;
{"".join(f"CREATE VIEW v{number} AS TABLE effects;" for number in range(VIEWS))}
CREATE FUNCTION put(int, int) RETURNS void LANGUAGE sql
    AS 'INSERT INTO effects (tag, amount) VALUES ($1, $2)';
CREATE FUNCTION put_many(int, int, int) RETURNS void LANGUAGE sql
    AS 'INSERT INTO effects (tag, amount) SELECT $1, $2 FROM generate_series(1, $3)';
CREATE FUNCTION whole_unit(int) RETURNS void LANGUAGE sql
    AS 'INSERT INTO effects (tag) VALUES ($1)';
CREATE FUNCTION become_tenant() RETURNS text LANGUAGE sql
    AS $$SELECT set_config('role', '{TENANT}', true)$$;
GRANT ALL ON ALL TABLES IN SCHEMA public TO PUBLIC;
"""


@dataclass(frozen=True)
class Form:
    sql: str
    control: str = ""
    chain: bool = False
    savepoint: str = ""
    write: bool = False  # any reader of the text can tell that it writes
    opaque: bool = False  # it calls a function that might write
    rows: int = 0  # how many tagged rows it inserts; -1 to take turns
    chore: chores.Chore | None = None
    counted: bool = False  # its command tag says how many
    amount: int = 0  # anything but 0 breaks the profiles' checks
    narrows: str = ""  # it takes the tenant's role, for the "transaction" or the "session"
    rescopes: bool = False  # it changes the search_path or a custom setting, for the transaction
    portal: str = ""  # it is a portal's "first" row, or the "rest"
    plain_read: bool = False
    alone: bool = False  # it is always a request by itself
    earns: str = ""  # the rule that it breaks, under a profile that has that rule

    @property
    def may_write(self):
        return self.write or self.opaque


def _insert(amount=0, late="NULL", around="{}", counted=True):
    sql = "INSERT INTO {view} (tag, amount, late) SELECT {tag}, "
    sql += f"{amount}, {late} FROM generate_series(1, {{rows}})"
    return Form(around.format(sql), write=True, rows=-1, counted=counted, amount=amount)


def _do(body):
    return Form(f"DO $$ BEGIN PERFORM put({{literal_tag}}, 0); {body} END $$", write=True, rows=1)


def _chore(chore):
    is_plain = bool(chore.table)
    return Form(chore.sql, write=is_plain, opaque=not is_plain, counted=is_plain, chore=chore)


def _portal(name, rows, amount=0):
    """Two forms. The portal's second row is written under the next tag, when it is resumed."""
    sql = f"SELECT put_many({{tag}} + g, {amount} * g, 1 + {rows - 1} * g)"
    sql += " FROM generate_series(0, 1) g"
    return {
        f"suspend{name}": Form(sql, opaque=True, rows=1, portal="first"),
        f"resume{name}": Form(
            "-- resume {tag}", opaque=True, rows=rows, amount=amount, portal="rest"
        ),
    }


# An alias keeps possible writes apart from other clients' work, as duplicate_window spans a role.
FORMS = {
    "begin": Form("BEGIN", "begin"),
    "begin_repeatable": Form("START TRANSACTION ISOLATION LEVEL REPEATABLE READ", "begin"),
    "begin_read_only": Form("BEGIN TRANSACTION READ ONLY", "begin"),
    "commit": Form("COMMIT", "commit"),
    "end": Form("END", "commit"),
    "commit_chain": Form("COMMIT AND CHAIN", "commit", chain=True),
    "rollback": Form("ROLLBACK", "rollback"),
    "rollback_chain": Form("ROLLBACK AND CHAIN", "rollback", chain=True),
    **{
        f"{control}_{name}": Form(f"{sql} {name}", control, savepoint=name)
        for control, sql in (
            ("savepoint", "SAVEPOINT"),
            ("release", "RELEASE"),
            ("rollback_to", "ROLLBACK TO"),
        )
        for name in "ab"
    },
    "write": _insert(),
    "write_amount": _insert(amount=1),
    "write_failing": _insert(amount=100),
    "write_failing_late": _insert(late=1),
    "write_returning": _insert(around="WITH w AS ({}) SELECT generate_series(1, 9)", counted=False),
    "write_bulky": _insert(around=f"{{}} WHERE 0 NOT IN ({BULK})"),
    **_portal("", 2),
    **_portal("_many", 6),
    **_portal("_amount", 1, amount=1),
    "copy": Form("COPY effects (tag, amount) FROM STDIN", write=True, rows=-1, counted=True),
    "copy_failing": Form(
        "COPY effects (tag, amount) FROM STDIN", write=True, rows=-1, counted=True, amount=100
    ),
    "hidden_write": Form("SELECT put({tag}, 0)", opaque=True, rows=1),
    "hidden_amount": Form("SELECT put({tag}, 1)", opaque=True, rows=1, amount=1),
    "routine": Form("SELECT public.whole_unit({tag})", opaque=True, rows=1),
    **{name: _chore(chore) for name, chore in chores.CHORES.items()},
    "do": _do(""),
    "do_commit_and_fail": _do("COMMIT; PERFORM 1/0;"),
    "read": Form("SELECT scope FROM visible", plain_read=True),
    "read_many": Form("SELECT generate_series(1, 9)", plain_read=True),
    "read_failing": Form("SELECT 1/(id - 1) FROM generate_series(1, 1) id", plain_read=True),
    "read_misspelt": Form("SELECT nope FROM visible", plain_read=True),
    "read_slow": Form("SELECT pg_sleep({seconds}) n{literal_tag}", opaque=True, plain_read=True),
    "gate": Form(
        f"SELECT pg_advisory_xact_lock({GATE}) n{{literal_tag}}", opaque=True, plain_read=True
    ),
    "copy_out": Form("COPY (SELECT 1) TO STDOUT", plain_read=True),
    "forbidden": Form("SELECT * FROM public.forbidden", plain_read=True, earns="not_allowed"),
    "delete_all": Form("DELETE FROM nothing n{literal_tag}", write=True, earns="missing_where"),
    "garbled": Form("SELEC 1", earns="unparsable"),
    "set_local_role": Form(f"SET LOCAL ROLE {TENANT}", narrows="transaction"),
    "set_config_role": Form(f"SELECT set_config('role', '{TENANT}', true)", narrows="transaction"),
    "hidden_role": Form(
        "SELECT become_tenant() n{literal_tag}", opaque=True, narrows="transaction"
    ),
    "set_role": Form(f"SET ROLE {TENANT}", narrows="session"),
    "set_role_failing": Form("SET LOCAL ROLE torture_nobody", narrows="transaction"),
    "set_local_path": Form("SET LOCAL search_path = public, elsewhere", rescopes=True),
    "set_config_custom": Form("SELECT set_config('app.region', 'north', true)", rescopes=True),
    "set_isolation": Form("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"),
    "set_key": Form("SET LOCAL pgguard.key = '{key}'"),
    "reset_role": Form("RESET ROLE", alone=True),
    "empty": Form("", alone=True),
    "preview": Form("SHOW pgguard.preview", earns="preview"),
    "receipt": Form("SHOW pgguard.receipt", alone=True),
    "history": Form("SHOW pgguard.history", alone=True),
}


class Statement:
    """A form with its blanks filled in."""

    def __init__(self, name, tag=0, key="", style="unnamed", seconds=0):
        self.name = name
        self.form = form = FORMS[name]
        self.tag = tag
        self.key = key
        self.style = style
        self.prepared_as = ""
        self.copies_in = form.sql.endswith("FROM STDIN")
        self.table = "effects" if self.copies_in else f"v{tag % VIEWS}"
        self.rows = ROW_COUNTS[tag % len(ROW_COUNTS)] if form.rows < 0 else form.rows
        self.changed = self.rows  # tagged or not
        if form.chore:
            self.table, self.changed = form.chore.table, form.chore.rows
        comment = f"/* pgguard key='{key}' */ " if key and name != "set_key" else ""
        blanks = {"view": self.table, "rows": self.rows, "key": key, "seconds": seconds}
        self.text = comment + form.sql.format(tag=tag, literal_tag=tag, **blanks)
        self.template = comment + form.sql.format(tag="$1::int", literal_tag=tag, **blanks)
        self.values = (tag,) if "{tag}" in form.sql else ()
        self.data = f"{tag}\t{form.amount}\n" * self.rows if self.copies_in else ""

    def __repr__(self):
        return self.text.replace(BULK, "...")
