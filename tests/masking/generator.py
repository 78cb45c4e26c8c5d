"""Random statements over the shop. Many are invalid, or need real values: both must be handled."""

TABLES = {
    "customers": ["id", "tenant", "name", "email", "phone", "born", "salary"],
    "sales": ["id", "customer_id", "name", "total"],
    "contacts": ["id", "email"],
    "leads": ["id", "email"],
}
MASKED = {"email", "phone", "born", "salary"}
GUESSES = ["'secret-ann@x.org'", "'secret-bob@x.org'::text", "('nobody')", "NULL"]


class Generator:
    """A scope is a list of pairs: an alias, and its columns."""

    def __init__(self, random):
        self.random = random
        self.pick = random.choice
        self.count = 0

    def maybe(self, chance):
        return self.random.random() < chance

    def fresh(self):
        self.count += 1
        return self.pick([f"t{self.count}", f"t{self.count}", f'"T {self.count}é"', "c"])

    def column(self, scope, names=None):
        pairs = [(a, c) for a, columns in scope for c in columns if names is None or c in names]
        if not pairs:
            return "1"
        alias, column = self.pick(pairs)
        is_unique = sum(c == column for _, c in pairs) == 1
        return column if self.maybe(0.6 if is_unique else 0.1) else f"{alias}.{column}"

    def condition(self, scope, depth):
        number = self.column(scope, {"id", "total", "customer_id"})
        email = self.column(scope, {"email"})
        guess = self.pick(GUESSES)
        roll = self.random.random()
        if roll < 0.4:
            return f"{number} {self.pick(['<', '>=', '<>'])} {self.random.randint(1, 4)}"
        if roll < 0.62 and email != "1":
            return self.pick(
                [
                    f"{email} = {guess}",
                    f"{guess}=({email})",
                    f"{email} IN ({guess}, {self.pick(GUESSES)})",
                    f"{email} = ANY (ARRAY[{guess}])",
                ]
            )
        if roll < 0.72:
            masked = self.column(scope, MASKED)
            tests = ["IS NULL", "::text NOT LIKE 's%'", "::text > 'n'", f"= {email}", f"<> {guess}"]
            return f"{masked} {self.pick(tests)}"
        if depth <= 0:
            return "true"
        one, other = self.condition(scope, depth - 1), self.condition(scope, depth - 1)
        inner = self.select(scope, depth - 1)[0]
        single = self.select(scope, depth - 1, self.pick(["id", "id", "email"]))[0]
        forms = [f"({one} OR {other})", f"{one} AND {other}", f"NOT ({one})", f"EXISTS ({inner})"]
        return self.pick([*forms, f"NOT EXISTS ({inner})", f"{number} IN ({single})"])

    def item(self, outer, siblings, depth):
        alias = self.fresh()
        roll = self.random.random()
        if depth > 0 and roll < 0.3:
            is_lateral = self.maybe(0.3)
            sql, columns = self.query(outer + siblings * is_lateral, depth - 1)
            return f"{'LATERAL ' * is_lateral}({sql}) {alias}", alias, columns
        if roll > 0.96:
            return f"generate_series(1, 2) {alias} (id)", alias, ["id"]
        table = self.pick(["customers", "customers", *TABLES])
        columns = TABLES[table]
        if self.maybe(0.06):
            swapped = [columns[-1], *columns[1:-1], columns[0]]
            return f"{table} AS {alias} ({', '.join(swapped)})", alias, swapped
        name = self.pick([table, table, f"public.{table}", f'ONLY "{table}"'])
        return (name, table, columns) if self.maybe(0.3) else (f"{name} {alias}", alias, columns)

    def sources(self, outer, depth):
        sql, *first = self.item(outer, [], depth)
        scope = [tuple(first)]
        while len(scope) < 3 and self.maybe(0.35):
            other, *more = self.item(outer, scope, depth)
            left, right = self.column(scope, {"id"}), self.column([more], {"id", "customer_id"})
            scope.append(tuple(more))
            join = self.pick(["JOIN", "LEFT JOIN", "RIGHT JOIN", "FULL JOIN"])
            on = f"{scope[0][0]}.{left.split('.')[-1]} = {more[0]}.{right.split('.')[-1]}"
            sql += self.pick(
                [
                    f" {join} {other} ON {on}",
                    f" {join} {other} ON {on} AND {self.condition(scope, 0)}",
                    f" {join} {other} USING ({self.pick(['id', 'id', 'id', 'email'])})",
                    self.pick([f", {other}", f" NATURAL {join} {other}"]),
                ]
            )
        return sql, scope

    def target(self, scope, outer, depth):
        alias, columns = self.pick(scope)
        column = self.column(scope + outer * self.maybe(0.2))
        name = column.split(".")[-1]
        other = self.pick(["x", "email", "id", "name"])
        roll = self.random.random()
        if roll < 0.55:
            return self.pick([column, column, f"({column})"]), [name]
        if roll < 0.7:
            return f'{column} {self.pick(["AS ", ""])}"{other}"', [other]
        if roll < 0.8:
            return f"{alias}.*", columns
        if roll < 0.87:
            return "*", [each for _, columns in scope for each in columns]
        if roll < 0.93:
            return self.pick(
                [alias, f"to_jsonb({alias})", f"row_to_json({alias}.*)::text"]
            ) + " r", ["r"]
        if roll < 0.97 and depth > 0:
            table = self.pick(list(TABLES))
            key = self.column(scope, {"id"})
            return f"(SELECT {name} FROM {table} i WHERE i.id = {key})", [name]
        return f"length({column}::text)", ["length"]

    def targets(self, scope, outer, depth):
        made = [self.target(scope, outer, depth) for _ in range(self.random.randint(1, 3))]
        return ", ".join(sql for sql, _ in made), [name for _, names in made for name in names]

    def select(self, outer, depth, only=None):
        sources, scope = self.sources(outer, depth)
        where = f" WHERE {self.condition(scope + outer, depth)}" * self.maybe(0.6)
        if only:
            return f"SELECT {self.column(scope, {only})} FROM {sources}{where}", [only]
        if self.maybe(0.15):
            column = self.column(scope)
            group = self.pick([column, "1", "g", f"ROLLUP ({column})"])
            sql = f"SELECT {column} AS g, count(*) AS total FROM {sources}{where} GROUP BY {group}"
            return sql, ["g", "total"]
        targets, columns = self.targets(scope, outer, depth)
        return f"SELECT {'DISTINCT ' * self.maybe(0.12)}{targets} FROM {sources}{where}", columns

    def query(self, outer, depth):
        roll = self.random.random()
        if roll < 0.15:
            only = self.pick(["email", "email", "id", "born"])
            operation = self.pick(["UNION", "UNION ALL", "INTERSECT", "EXCEPT", "EXCEPT ALL"])
            left, right = (self.select(outer, depth, only)[0] for _ in range(2))
            return f"{left} {operation} {right}", [only]
        if roll < 0.3 and depth > 0:
            return self.over_cte(*self.query(outer, depth - 1))
        if roll < 0.32:
            return "TABLE customers", TABLES["customers"]
        return self.select(outer, depth)

    def over_cte(self, body, columns):
        name = self.pick(["w", "w", "customers"])
        scope = [(name, columns)]
        targets, columns = self.targets(scope, [], 0)
        where = f" WHERE {self.condition(scope, 0)}" * self.maybe(0.4)
        return f"WITH {name} AS ({body}) SELECT {targets} FROM {name}{where}", columns

    def read(self):
        """The text, and the result column that it is sorted by, if any."""
        sql, columns = self.query([], 2)
        if self.maybe(0.2):
            position = self.random.randrange(len(columns))
            return f"{sql} ORDER BY {position + 1}", position
        return sql, None

    def write(self):
        """<ann> stands for what the client has read from the email of row 1."""
        scope = [("c", TABLES["customers"])]
        joined = [*scope, ("s", TABLES["sales"])]
        where = self.condition(scope, 1)
        source = self.select([], 1, self.pick(["name", "name", "email"]))[0]
        own = self.pick(["<ann>", "<ann>", "c.email", "NULL", "'new'"])
        sql = self.pick(
            [
                f"UPDATE customers c SET name = {self.column(scope, {'name', 'email'})} || '!' "
                f"WHERE {where}",
                f"UPDATE customers c SET email = {own}, name = 'n' WHERE id IN (1, 3) AND {where}",
                f"UPDATE customers c SET (name, tenant) = ('n', 'a'), email = {own} WHERE {where}",
                "UPDATE customers c SET id = c.id + 10 FROM sales s WHERE s.id = c.id AND "
                + self.condition(joined, 1),
                f"DELETE FROM customers c WHERE {where}",
                f"DELETE FROM sales s USING customers c WHERE c.id = s.customer_id AND {where}",
                "INSERT INTO customers AS c (id, email, born) VALUES "
                f"(8, {self.pick(GUESSES[:2])}, '1978-08-08'), (9, DEFAULT, NULL)",
                "INSERT INTO customers AS c (id, name) VALUES (1, 'z'), (9, 'y') ON CONFLICT (id) "
                f"DO UPDATE SET name = excluded.name, email = {own} WHERE {where}",
                f"INSERT INTO leads AS c (id, email) SELECT 8, 'secret-lead1' FROM ({source}) q",
                f"INSERT INTO leads AS c SELECT 8, * FROM ({source}) q",
            ]
        )
        if " leads AS c" in sql or self.maybe(0.3):
            return sql
        targets, columns = self.targets(scope, [], 0)
        sql += f" RETURNING {targets}"
        return self.over_cte(sql, columns)[0] if self.maybe(0.2) else sql
