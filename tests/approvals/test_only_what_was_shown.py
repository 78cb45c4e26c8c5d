"""Random work is approved, the world then changes, and the work is sent again.

TORTURE_EFFECTS sets the number of rounds, and TORTURE_SEED the seed.
"""

import random
from collections import Counter

import psycopg
import pytest
from approvals.effect_oracle import Effect, snapshot
from torture.scale import EFFECTS, SEED

from support import journal
from support.approvals import request_in

SCHEMA = """
    DROP TABLE orders CASCADE;
    CREATE TABLE stock (id int PRIMARY KEY, tag text, n int, note text, day date, at timestamptz);
    CREATE TABLE orders (id serial PRIMARY KEY, name text, made timestamptz DEFAULT now());
    CREATE TABLE lines (
        id serial PRIMARY KEY, order_id int REFERENCES orders ON DELETE CASCADE, quantity int);
    CREATE TABLE rate (r int)
"""
RESET = """
    DELETE FROM pgguard.approval_requests;
    TRUNCATE stock, orders, lines, rate;
    INSERT INTO stock SELECT g, '#' || g, g % 4, 'a, "' || g % 3 FROM generate_series(1, 12) AS g;
    INSERT INTO orders (id, name) VALUES (-1, 'old'), (-2, 'older');
    INSERT INTO lines VALUES (-1, -1, 1), (-2, -2, 1);
    INSERT INTO rate VALUES (2)
"""
RESET_SESSION = """
    RESET DateStyle; RESET TimeZone; SET app.step = 1;
    BEGIN; DELETE FROM picked WHERE true; INSERT INTO picked VALUES (2), (3), (5), (13); COMMIT
"""
WHERE = [
    "id <= {k}",
    "n = {k} % 4",
    "id > 200 + {k}",
    "id IN (TABLE picked)",
    "id IN (SELECT id FROM stock ORDER BY n, id LIMIT {k})",
    "id % 3 = current_setting('app.step')::int",
]
SET = [
    "n = n + {k}",
    "n = n * (SELECT min(r) FROM rate)",
    "n = n + current_setting('app.step')::int",
    "n = (SELECT max(id) FROM picked), note = NULL",
    "note = note || '!', at = now()",
    "day = '01/02/2024'",
    "at = '2024-01-02 03:00'",
    "id = id + 100 * (SELECT min(r) FROM rate)",
]
STATEMENTS = [
    *["UPDATE stock SET {set} WHERE {where}"] * 5,
    *["DELETE FROM stock WHERE {where}"] * 2,
    "INSERT INTO stock (id, n) SELECT DISTINCT id, {k} FROM picked"
    " ON CONFLICT (id) DO UPDATE SET n = excluded.n",
    "INSERT INTO stock (id, day) SELECT 20 + {k}, '03/04/2024' ON CONFLICT DO NOTHING",
    "WITH new AS (INSERT INTO orders (name) SELECT id FROM picked RETURNING *)"
    " INSERT INTO lines (order_id, quantity)"
    " SELECT id, name::int % (SELECT min(r) FROM rate) FROM new",
    "INSERT INTO lines (order_id, quantity) SELECT min(id), {k} FROM orders",
    "DELETE FROM orders WHERE name = 'old'",
]
DATA_CHANGES = [
    "UPDATE stock SET n = n + {k} WHERE id % 5 = {k} % 5",
    "UPDATE stock SET note = 'new' WHERE id = {k}",
    "DELETE FROM stock WHERE id <= {k} / 2",
    "INSERT INTO stock VALUES (13, '#13', 1), (0, '#0', 2) ON CONFLICT DO NOTHING",
    "UPDATE rate SET r = {k} + 1",
    "DELETE FROM rate",
    "UPDATE lines SET order_id = -1",
    "DELETE FROM orders WHERE id = -2",
]
SESSION_CHANGES = [
    "SET DateStyle = 'ISO, DMY'",
    "SET TimeZone = 'Asia/Tokyo'",
    "SET app.step = 2",
    "BEGIN; UPDATE picked SET id = id + 1 WHERE id < {k}; COMMIT",
    "BEGIN; DELETE FROM picked WHERE id < {k}; COMMIT",
]


def fill(chance, template):
    template = template.replace("{set}", chance.choice(SET))
    return template.replace("{where}", chance.choice(WHERE)).format(k=chance.randint(1, 9))


def send(agent, work):
    """The effect that the work would have, and the refusal of its commit, if any."""
    effect = None
    try:
        with agent.transaction():
            before = snapshot(agent)
            for statement in work:
                agent.execute(statement)
            effect = Effect(before, snapshot(agent))
    except psycopg.Error as error:
        return effect, str(error)
    return effect, None


@pytest.mark.timeout(120 + EFFECTS)
def test_nothing_commits_beyond_what_was_shown(db, desk, guard):
    db.connect().execute(SCHEMA)
    journal.watch(db)
    agent = guard(approve_tables=["public.*"], journal=True).connect()
    agent.prepare_threshold = None  # a prepared date would keep the DateStyle that it was read in
    agent.execute("BEGIN; CREATE TEMP TABLE picked (id int); COMMIT")
    seed, rounds = SEED, EFFECTS
    outcomes = Counter()
    for number in range(rounds):
        chance = random.Random(f"{seed} {number}")
        db.execute(RESET)
        agent.execute(RESET_SESSION)
        work = [fill(chance, each) for each in chance.choices(STATEMENTS, k=chance.randint(1, 3))]
        shown, refusal = send(agent, work)
        if not shown:
            continue
        desk.approve(request_in(refusal))

        changes = chance.sample(DATA_CHANGES + SESSION_CHANGES, chance.randint(0, 4))
        for change in changes:
            (db if change in DATA_CHANGES else agent).execute(fill(chance, change))
        before = snapshot(desk.connection)
        tried, refusal = send(agent, work)
        committed = Effect(before, snapshot(desk.connection))

        story = (seed, number, work, changes, refusal)
        assert committed.beyond(shown) == [], story
        assert not (refusal and committed), story
        assert changes or refusal is None, story
        if tried:
            outcomes["beyond" if tried.beyond(shown) else "held" if refusal else "committed"] += 1
    print(outcomes)
    assert min(outcomes["beyond"], outcomes["committed"]) > rounds / 6, outcomes
    assert outcomes["held"] <= rounds / 20, outcomes
