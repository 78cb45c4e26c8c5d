"""Faults of every kind, one after another, under concurrent keyed transfers and chores."""

from collections import Counter
from contextlib import ExitStack

import pytest
import tomli_w
from torture import bank, chores, scale, shipped
from torture.storm import STATEMENT_TIMEOUT, Desk, Storm, Teller, Worker

from support import wait_until
from support.journal import watch
from support.link import Link

# A crash ends Postgres's processes but not the machine, so a commit needs its WAL written, which
# synchronous_commit ensures, and not synced.
DURABLE = {"synchronous_commit": "on", "fsync": "off"}
GIVES_UP_AFTER = 0.3
RESTOCK = chores.restock(3000)


@scale.sharded
@pytest.mark.timeout(300 + 5 * scale.FAULTS)
def test_no_fault_halves_doubles_or_misreports_a_transfer(
    request, new_postgres, new_db, guard, report, seed
):
    db = new_db(new_postgres(settings=DURABLE))
    db.execute(bank.SCHEMA + chores.SCHEMA + RESTOCK)
    watch(db)
    plain, checked, writer, migrator = users = [db.create_role() for _ in range(4)]
    limits = {"max_rows_changed": 3, "check": [bank.CONSERVED]}
    limits["statement_timeout"] = f"{STATEMENT_TIMEOUT * 1000:.0f}ms"
    profiles = [
        shipped.settings_of("writer") | {"users": [writer]},
        shipped.settings_of("migrations") | {"users": [migrator]},
        {"name": "checked", "users": [checked], **limits},
        {"name": "plain"},
    ]
    policy = tomli_w.dumps({"version": 1, "profile": profiles})
    counts = Counter()

    with ExitStack() as stack:
        back = stack.enter_context(Link(db.port))
        upstream = f"postgresql://127.0.0.1:{back.port}"
        proxies = [guard(policy, db=db, upstream=upstream) for _ in range(2)]
        fronts = [stack.enter_context(Link(proxy.port)) for proxy in proxies]
        desks = {user: Desk() for user in users}
        tellers = []
        for n, user in enumerate([plain, plain, writer, writer, checked, migrator]):
            styles = bank.BLOCK_STYLES if user == writer else bank.STYLES  # it refuses DO
            dsn = db.dsn_for(user, port=fronts[n % 2].port)
            tellers.append(Teller(user, dsn, desks[user], f"{seed}-{n}", styles))
        workers = [
            Worker(user, db.dsn_for(user, port=front.port), f"{seed}{user}")
            for user, front in zip([writer, migrator], fronts, strict=True)
        ]
        clients = tellers + workers
        # One retries while its earlier try may still be on its way.
        tellers[0].patience = GIVES_UP_AFTER
        storm = Storm(db, proxies, fronts, back, clients, seed)
        request.addfinalizer(storm.close)
        for client in clients:
            client.start()
            stack.callback(client.join, 60)
            stack.callback(setattr, client, "stopping", True)
        storm.await_progress()
        for name, strike in storm.faults(scale.FAULTS):
            strike()
            counts[f"fault: {name}"] += 1
            storm.await_progress()
            db.execute(RESTOCK + shipped.LET_AN_HOUR_PASS)

    for user in users:
        wait_until(lambda user=user: db.sessions(user) == [], "every session to end")
    for user in users:
        tries = [each for teller in tellers if teller.user == user for each in teller.tries]
        winners = bank.audit(db, user, tries)
        counts["transfers applied"] += len(winners)
        counts["transfers applied under a shipped policy"] += len(winners) * (user in users[2:])
        for each in tries:
            counts[f"told: {each.told}"] += 1
            if each.error:
                counts[f"error: {each.error.rule or each.error.sqlstate}"] += 1
            won = winners.get(each.key) == each.number
            counts["told nothing certain, and had committed"] += each.told == "unknown" and won
    bank.audit_chores(db, [each for worker in workers for each in worker.tries])
    counts.update(f"chore told: {each.told}" for worker in workers for each in worker.tries)

    if scale.IS_LONG:
        report(f"Faults on Postgres {db.server.version}, seed {scale.SEED}", counts)
    assert [client.failure for client in clients] == [None] * len(clients)
    assert counts["told: unknown"] >= scale.FAULTS / 4
    assert counts["told: already_applied"] >= scale.FAULTS / 4
    assert counts["told nothing certain, and had committed"] >= scale.FAULTS // 25
