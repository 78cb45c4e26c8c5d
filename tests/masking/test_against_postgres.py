"""Each statement gets Postgres's rows with the masks put in, or masked_column.

TORTURE_MASKINGS makes the run longer, and TORTURE_SEED makes it another.
"""

import os
import re
from collections import Counter
from random import Random

from masking.generator import TABLES, Generator

from support.masking import ROWS, TOKEN, leaked
from support.wire import Describe, Q, Sync, X, connect

CASES = int(os.environ.get("TORTURE_MASKINGS", "400"))
SEED = int(os.environ.get("TORTURE_SEED", "0"))
RECORD, FIRST_OWN_TYPE = (2249).to_bytes(4), (16384).to_bytes(4)
ANN = "secret-ann@x.org"
STATE = " UNION ALL ".join(f"SELECT '{each}' || t::text FROM {each} t" for each in TABLES)


class Comparison:
    """The same statement through the proxy, and straight to Postgres as a role that sees it all."""

    def __init__(self, shop, proxy):
        self.db = shop.db
        self.agent = shop.client(proxy)
        self.direct = self.db.cleanup.enter_context(connect(self.db.dsn_for(shop.new_reader())))
        self.tally = Counter()
        read = "SELECT email, phone FROM customers ORDER BY id"
        rows = [each.run(Q(read)).ok().rows for each in (self.direct, self.agent)]
        self.tokens = dict(zip(sum(rows[0], ()), sum(rows[1], ()), strict=True))
        assert self.tokens.pop(None) is None
        assert all(map(TOKEN.fullmatch, self.tokens.values()))
        assert len(set(self.tokens.values())) == len(self.tokens)

    def with_masks(self, cell):
        cell = re.sub(r"secret-lead\d", "[masked]", cell or "")
        cell = re.sub(r"secret[\w@.-]+", lambda found: self.tokens[found[0]], cell)
        cell = re.sub(r"19\d\d-\d\d-\d\d", "2222-02-22", cell)
        return plain(re.sub(r"77700\d\d", "", cell))

    def send(self, client, sql, extended):
        if not extended:
            return client.run(Q(sql))
        values = ["secret-bob@x.org"] * ("'secret-bob@x.org'" in sql)
        return client.run(X(sql.replace("'secret-bob@x.org'", "$1"), *values), Describe("P"), Sync)

    def check(self, sql, extended, sorted_by=None, writes=False):
        before = writes and self.state()
        got = self.send(self.agent, sql.replace("<ann>", f"'{self.tokens[ANN]}'"), extended)
        # An error may quote the guess that the client itself has sent.
        assert not [m for m in leaked(got) if m.kind != "E" or b"invalid input" not in m.body], sql
        after = writes and self.state(reset=True)
        if got.error and got.error.rule == "masked_column":
            assert after == before, sql
            self.tally["refused"] += 1
            return
        wanted = self.send(self.direct, sql.replace("<ann>", f"'{ANN}'"), extended)
        assert after == (writes and self.state(reset=True)), sql
        if wanted.error or got.error:
            assert wanted.error, (sql, got)
            assert got.error, (sql, wanted)
            self.tally["invalid"] += 1
            return
        self.tally["masked" if leaked(wanted) else "answered"] += 1
        rows = [tuple(map(plain, row)) for row in got.rows]
        expected = [tuple(map(self.with_masks, row)) for row in wanted.rows]
        assert sorted(rows) == sorted(expected), sql
        assert got.tags == wanted.tags, sql
        assert columns(got) == columns(wanted), sql
        if sorted_by is not None:
            assert [row[sorted_by] for row in rows] == [row[sorted_by] for row in expected], sql

    def state(self, reset=False):
        rows = sorted(self.db.column(STATE))
        if reset:
            self.db.execute(ROWS)
        return rows


def plain(cell):
    return (cell or "").replace("null", "")


def columns(reply):
    """Each one's name and type. A row is a record where a column is too short for its mask."""
    found = re.findall(rb"([^\0]+)\0.{6}(.{4}).{8}", b"".join(reply.bodies("T"))[2:], re.DOTALL)
    return [(name, RECORD if oid >= FIRST_OWN_TYPE else oid) for name, oid in found]


def test_reads_get_the_rows_of_postgres_with_masks(shop, proxy):
    comparison = Comparison(shop, proxy)
    generator = Generator(Random(SEED))
    for number in range(CASES):
        sql, sorted_by = generator.read()
        comparison.check(sql, number % 2, sorted_by)
    print(comparison.tally)
    assert comparison.tally["masked"] > CASES / 12
    assert comparison.tally["refused"] > CASES / 20


def test_writes_change_the_rows_that_postgres_would(shop, proxy):
    comparison = Comparison(shop, proxy)
    generator = Generator(Random(SEED))
    for number in range(CASES // 2):
        comparison.check(generator.write(), number % 2, writes=True)
    print(comparison.tally)
    assert comparison.tally["masked"] > CASES / 40
    assert comparison.tally["answered"] > CASES / 20
