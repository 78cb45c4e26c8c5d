"""Random schemas, statements on them, and dumps that share no code with the journal."""

from collections import Counter
from dataclasses import dataclass, field

LARGE = "(SELECT string_agg(md5(n::text), ',\"') FROM generate_series(1, 3000) n)"
VALUES = {
    "text": ["''", "'a,b'", "'\"'", r"'\'", r"',\,'", "'(x)'", "' '", r"E'é\n😀'", "'NULL'", LARGE],
    "char(3)": ["'a'", "''", "'abc'"],
    "bit(3)": ["'101'", "'000'"],
    "boolean": ["true", "false"],
    "numeric": ["1.0", "1.00", "'NaN'", "1e40"],
    "float8": ["'-0'", "0", "0.1::float8 + 0.2", "'NaN'", "'-Infinity'", "5e-324"],
    "float4": ["'-0'", "16777216", "1.1"],
    "money": ["1234.5", "'-0.01'"],
    "bytea": [r"'\x00ff5c22'", "''", f"convert_to({LARGE}, 'UTF8')"],
    "json": ["'null'", """'{"b": 1,  "a": 2, "a": "\\""}'""", "'[]'"],
    "jsonb": ["'null'", """'{"a": [1.0, ","]}'""", "'\"x\"'"],
    "int[]": ["'{}'", "'[0:1]={1,NULL}'", "'{{1,2},{3,4}}'"],
    "text[]": ["ARRAY['\"', NULL, 'NULL', ',']", r"ARRAY['\', '']"],
    "timestamptz": ["'2024-02-03 04:05:06.789012+07'", "'infinity'", "'0044-03-15 00:00Z BC'"],
    "date": ["'2024-02-03'", "'-infinity'"],
    "interval": ["make_interval(days => -1, hours => 2)", "'1 mon'", "'30 days'"],
    "tstzrange": ["'empty'", "'[2024-02-03 00:00Z,)'"],
    "point": ["point(0.1, 1e-7)", "point(0, 0)"],
    "xml": ["xmlparse(content 'a<b/>')", "xmlparse(content '')"],
    "regclass": ["'pg_class'", "'public.t'"],
    "s.mood": ["'ok'", "'so, \"so\"'"],
    "s.positive": ["1", "2"],
    "s.pair": ["ROW(NULL, NULL)", "ROW(1, 'a\"b')", "ROW(1, '')"],
}
PRELUDE = """
    DROP SCHEMA IF EXISTS s CASCADE; CREATE SCHEMA s; GRANT USAGE ON SCHEMA s TO agent;
    CREATE TYPE s.mood AS ENUM ('ok', 'so, "so"');
    CREATE DOMAIN s.positive AS int CHECK (VALUE > 0);
    CREATE TYPE s.pair AS (n int, t text);
    CREATE TABLE s.audit (action text, at timestamptz DEFAULT clock_timestamp());
    CREATE FUNCTION s.touch() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN NEW.n := coalesce(NEW.n, 0) + 100; RETURN NEW; END';
    CREATE FUNCTION s.log() RETURNS trigger LANGUAGE plpgsql AS
        'BEGIN INSERT INTO s.audit VALUES (TG_OP); RETURN NULL; END';
    CREATE FUNCTION s.again() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
        EXECUTE format('UPDATE %s SET n = -1 WHERE id = $1', TG_RELID::regclass) USING NEW.id;
        RETURN NULL;
    END $$
"""
TRIGGERS = [
    "BEFORE INSERT OR UPDATE ON {} FOR EACH ROW EXECUTE FUNCTION s.touch()",
    "AFTER INSERT OR UPDATE OR DELETE ON {} FOR EACH ROW EXECUTE FUNCTION s.log()",
    "AFTER UPDATE OR DELETE ON {} FOR EACH STATEMENT EXECUTE FUNCTION s.log()",
    "AFTER INSERT ON {} FOR EACH ROW EXECUTE FUNCTION s.again()",
]
ACTIONS = [
    "ON DELETE CASCADE ON UPDATE CASCADE",
    "ON DELETE CASCADE",
    "ON DELETE SET NULL ON UPDATE SET NULL",
    "ON DELETE RESTRICT ON UPDATE CASCADE",
    "DEFERRABLE INITIALLY DEFERRED",
]
KEYS = {"plain": ["id"], "identity": ["id"], "composite": ["id", "part"], "none": []}
IDS = 8


@dataclass
class Table:
    name: str
    style: str
    partitioned: bool
    unique: bool
    columns: dict
    parents: list = field(default_factory=list)

    @property
    def key(self):
        return KEYS[self.style]

    @property
    def leaves(self):
        return [f"{self.name}_low", f"{self.name}_high"] if self.partitioned else [self.name]


class Schema:
    """Every table has `id`, `part`, `n` and `u`, and `r0` with `r0_part` for its first parent."""

    def __init__(self, random):
        self.random = random
        self.log = []
        self.tables = [self._table(number) for number in range(random.randint(1, 4))]
        keyed = [table for table in self.tables if table.key]
        for table in self.tables:
            table.parents = random.choices(keyed, k=random.randint(0, 2)) if keyed else []

    def _table(self, number):
        random = self.random
        style = random.choice(list(KEYS))
        partitioned = style != "identity" and random.random() < 0.2
        types = random.sample(list(VALUES), random.randint(1, 4))
        columns = {f'"C {place}%"': each for place, each in enumerate(types)}
        unique = not partitioned and random.random() < 0.5
        return Table(f"s.t{number}", style, partitioned, unique, columns)

    def definition(self):
        statements = [s for table in self.tables for s in self._create(table)]
        for table in self.tables:
            for place, parent in enumerate(table.parents):
                columns = ", ".join([f"r{place}", f"r{place}_part"][: len(parent.key)])
                statements.append(
                    f"ALTER TABLE {table.name} ADD FOREIGN KEY ({columns})"
                    f" REFERENCES {parent.name} {self.random.choice(ACTIONS)}"
                )
        self.log += statements
        return ";".join([PRELUDE, *statements, "GRANT ALL ON ALL TABLES IN SCHEMA s TO agent"])

    def _create(self, table):
        random, name = self.random, table.name
        identity = " GENERATED ALWAYS AS IDENTITY (START 100)" * (table.style == "identity")
        columns = [f"id int NOT NULL{identity}", "part text NOT NULL", "n int", "u int", "gone int"]
        columns += [f"{column} {kind}" for column, kind in table.columns.items()]
        columns += [f"r{n} int, r{n}_part text" for n in range(len(table.parents))]
        columns += ["twice int GENERATED ALWAYS AS (n * 2) STORED"] * (random.random() < 0.3)
        random.shuffle(columns)
        columns += [f"PRIMARY KEY ({', '.join(table.key)})"] * bool(table.key)
        columns += ["UNIQUE (u)"] * table.unique
        method = "PARTITION BY RANGE (id)" * table.partitioned
        yield f"CREATE TABLE {name} ({', '.join(columns)}) {method}"
        if table.partitioned:
            yield f"CREATE TABLE {name}_low PARTITION OF {name} FOR VALUES FROM (0) TO (5)"
        yield f"ALTER TABLE {name} DROP gone"
        if table.partitioned:
            yield f"CREATE TABLE {name}_high PARTITION OF {name} DEFAULT"
        for number, trigger in enumerate(TRIGGERS):
            if random.random() < 0.15:
                yield f"CREATE TRIGGER t{number} {trigger.format(name)}"

    def filling(self):
        inserts = [self._insert(t, n, linked=False) for t in self.tables for n in range(1, IDS - 2)]
        links = [self._link(t) for t in self.tables if t.parents for _ in range(4)]
        self.log += inserts + links
        return inserts + links

    def statements(self, count):
        kinds = [self._insert, self._update, self._update, self._delete, self._link, self._rekey]
        kinds += [self._swap, self._shift, self._reinsert, self._undone]
        chosen = [self.random.choice(kinds)(self.random.choice(self.tables)) for _ in range(count)]
        self.log += ["--", *chosen]
        return chosen

    def _id(self):
        return self.random.randint(1, IDS)

    def _where(self):
        some = [f"id = {self._id()}", f"id = {self._id()}", f"id > {self._id()}", "true"]
        return "WHERE " + self.random.choice(some)

    def _value(self, kind):
        return f"({self.random.choice([*VALUES[kind], 'NULL'])})::{kind}"

    def _reference(self, place, parent):
        chosen = f"FROM {parent.name} ORDER BY id, part OFFSET {self.random.randint(0, 4)} LIMIT 1"
        return {f"r{place}": f"(SELECT id {chosen})", f"r{place}_part": f"(SELECT part {chosen})"}

    def _insert(self, table, number=None, linked=True):
        number = number or self._id()
        row = {"id": number, "part": self.random.choice(["'a'", "'b,\"'"]), "n": 0, "u": number}
        row |= {column: self._value(kind) for column, kind in table.columns.items()}
        for place, parent in enumerate(table.parents if linked else []):
            row |= self._reference(place, parent)
        values = f"({', '.join(map(str, row.values()))})"
        twice = not (table.key or table.unique) and self.random.random() < 0.3
        return (
            f"INSERT INTO {table.name} ({', '.join(row)}) OVERRIDING SYSTEM VALUE"
            f" VALUES {', '.join([values] * (1 + twice))}"
        )

    def _set(self, table, values):
        assignments = ", ".join(f"{column} = {value}" for column, value in values.items())
        return f"UPDATE {table.name} SET {assignments} {self._where()}"

    def _update(self, table):
        column, kind = self.random.choice(list(table.columns.items()))
        return self._set(table, self.random.choice([{column: self._value(kind)}, {"n": "n + 1"}]))

    def _delete(self, table):
        return f"DELETE FROM {table.name} {self._where()}"

    def _link(self, table):
        if not table.parents:
            return self._update(table)
        return self._set(
            table, self._reference(*self.random.choice(list(enumerate(table.parents))))
        )

    def _rekey(self, table):
        new = (
            "DEFAULT" if table.style == "identity" else self.random.choice(["id + 10", self._id()])
        )
        return self._set(table, {"id": new})

    def _swap(self, table):
        one, other = self._id(), self._id()
        moves = [(one, -1), (other, one), (-1, other)]
        return ";".join(f"UPDATE {table.name} SET u = {new} WHERE u = {old}" for old, new in moves)

    def _shift(self, table):
        return ";".join(f"UPDATE {table.name} SET u = u + 1 WHERE u = {n}" for n in range(9, 2, -1))

    def _reinsert(self, table):
        number = self._id()
        return f"DELETE FROM {table.name} WHERE id = {number}; {self._insert(table, number)}"

    def _undone(self, table):
        return f"{self._delete(table)}; ROLLBACK TO s"

    def dump(self, connection):
        """By table: its rows by key, or counted if it has none. Values are in binary form."""
        shapes = {"s.audit": ([], ["action", "at"])}
        for table in self.tables:
            links = [f"r{n}{end}" for n in range(len(table.parents)) for end in ("", "_part")]
            columns = ["id", "part", "n", "u", *table.columns, *links]
            shapes |= dict.fromkeys(table.leaves, (table.key, columns))
        reads = [
            f"SELECT '{name}', ARRAY[{', '.join(f'md5(record_send(ROW({c})))' for c in columns)}]"
            f" FROM {name}"
            for name, (_, columns) in shapes.items()
        ]
        dump = {name: {} if key else Counter() for name, (key, _) in shapes.items()}
        for name, values in connection.execute(" UNION ALL ".join(reads)):
            key, columns = shapes[name]
            if key:
                dump[name][tuple(values[: len(key)])] = dict(zip(columns, values, strict=True))
            else:
                dump[name][tuple(values)] += 1
        return dump
