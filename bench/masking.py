"""What `mask` costs a statement, by whether it names a masked table."""

from dataclasses import replace

from bench.report import Spread, duration, table
from bench.rig import NAME, PGGUARD, Rig, output_of
from bench.workloads import pgbench

ROWS = 100_000
MASK = 'mask = ["public.people.email"]\nmask_lookup = ["public.people.email"]\n'
PLAIN_ROLE, MASKED_ROLE = "bench_plain", "bench_masked"
READS = {
    "A table with no masked column": "SELECT abalance FROM pgbench_accounts WHERE aid = :id;",
    "A masked row, by its columns": "SELECT id, name, email FROM people WHERE id = :id;",
    "A masked row, by *": "SELECT * FROM people WHERE id = :id;",
}


def _set_up(rig: Rig) -> None:
    for role in (PLAIN_ROLE, MASKED_ROLE):
        rig.server.create_role(role)
    rig.server.execute(
        f"""
        CREATE TABLE people (id int PRIMARY KEY, name text, email text);
        INSERT INTO people SELECT n, 'name ' || n, n || '@example.com'
        FROM generate_series(1, {ROWS}) n;
        ANALYZE people;
        GRANT SELECT ON people, pgbench_accounts TO {PLAIN_ROLE}, {MASKED_ROLE}
        """,
        NAME,
    )
    policy = rig.folder / "masking.toml"
    policy.write_text(f'version = 1\n[[profile]]\nname = "{NAME}"\n{MASK}')
    login = ["--dsn", rig.server.dsn(NAME, NAME), "--user", MASKED_ROLE]
    script = output_of([rig.builds[PGGUARD], "policy", "grants", str(policy), *login])
    rig.server.execute(script, NAME)


def masking(rig: Rig) -> str:
    _set_up(rig)
    rows = []
    with rig.pgguard() as plain, rig.pgguard(policy=MASK) as masked:
        targets = [
            replace(each, dsn=rig.server.dsn(NAME, role, each.port, sslmode="disable"))
            for each, role in ((plain, PLAIN_ROLE), (masked, MASKED_ROLE))
        ]
        for title, read in READS.items():
            for protocol in ("simple", "extended", "prepared"):
                script = f"\\set id random(1, {ROWS})\n{read}\n"
                run = pgbench(f"--protocol={protocol}", script=script, clients=1)
                pairs = [[run(rig, each) for each in targets] for _ in range(rig.rounds)]
                latency = Spread.of([after.latency / before.latency for before, after in pairs])
                cpu = Spread.of([after.cpu / before.cpu for before, after in pairs])
                usual = Spread.of([before.latency for before, _ in pairs]).median
                rows.append([f"{title}, {protocol}", duration(usual), str(latency), str(cpu)])
    rig.server.execute("DROP TABLE people", NAME)
    header = ["", "Without mask", "Latency ratio", "pgguard's CPU ratio"]
    return table("A point read under `mask`, with one client", header, rows)
