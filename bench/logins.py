"""What a login with a token costs, beside one with SCRAM."""

from statistics import median
from time import perf_counter

import psycopg

from bench.report import Spread, duration, table
from bench.rig import NAME, Rig
from bench.usage import cpu_seconds
from pgguard.tokens import issuing

LOGINS = 100


def _log_in(dsn: str, pid: int, count: int) -> tuple[float, float]:
    """The time that each takes, and the proxy's CPU."""
    began, cpu = perf_counter(), cpu_seconds(pid)
    for _ in range(count):
        psycopg.connect(dsn).close()
    return (perf_counter() - began) / count, (cpu_seconds(pid) - cpu) / count


def logins(rig: Rig) -> str:
    key, public, passfile = (rig.folder / name for name in ("key", "key.pub", "pgpass"))
    issuing.generate_keys(key, public)
    claims = {"iss": NAME, "aud": NAME, "sub": NAME, "role": NAME}
    token = issuing.issue(issuing.read_private_key(str(key)), claims, 3600)
    passfile.write_text(f"*:*:*:{NAME}:{rig.server.password(NAME)}\n")
    passfile.chmod(0o600)
    policy = (
        f'issuer = "{NAME}"\n[[issuer]]\nname = "{NAME}"\naudience = "{NAME}"\nkeys = "{public}"'
    )
    rows = []
    for tls in (False, True):
        with (
            rig.pgguard(tls=tls) as scram,
            rig.pgguard(tls=tls, policy=policy, flags=["--passfile", str(passfile)]) as tokens,
        ):
            with_token = psycopg.conninfo.make_conninfo(tokens.dsn, password=token)
            sides = [(scram.dsn, scram.pid), (with_token, tokens.pid)]
            rounds = [
                [_log_in(*side, rig.sized(LOGINS)) for side in sides] for _ in range(rig.rounds + 1)
            ][1:]
        for index, what in enumerate(("Time", "pgguard's CPU")):
            pairs = [(old[index], new[index]) for old, new in rounds]
            medians = [duration(median(each)) for each in zip(*pairs, strict=True)]
            ratio = Spread.of([new / old for old, new in pairs])
            rows.append([f"{what}, {'with' if tls else 'without'} TLS", *medians, str(ratio)])
    return table("One login after another", ["", "SCRAM", "A token", "Ratio"], rows)
