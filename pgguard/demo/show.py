"""Plays every incident on a throwaway Postgres, directly and through a real proxy."""

import shlex
import time
from contextlib import suppress
from typing import Final

from pgguard.demo import scenes
from pgguard.demo.bank import AGENT, create_bank
from pgguard.demo.display import Display
from pgguard.demo.postgres import Postgres
from pgguard.demo.processes import LaunchError, forget_postgres_environment
from pgguard.demo.proxy import Proxy
from pgguard.ledger.admin import install
from pgguard.ledger.journal import watching

PLAYGROUND: Final = "bank"


def run_demo(keep: bool) -> bool:
    """True if every guarded database ends up sound."""
    forget_postgres_environment()
    display = Display()
    with Postgres() as server, Proxy(server.url, policy=_policy()) as proxy:
        server.create_role(AGENT)
        display.say(
            f"Started a throwaway Postgres {server.version}, and pgguard in front of it. A scripted"
            " agent now makes each mistake straight on Postgres (left) and through pgguard (right),"
            " on a fresh database each time. Its SQL follows a >, with the real replies below."
        )
        results = []
        for number, incident in enumerate(scenes.ALL, 1):
            direct = _play(incident, server, f"{incident.name}_direct", server.port)
            guarded = _play(incident, server, incident.name, proxy.port)
            display.incident(number, incident, direct, guarded)
            results.append((incident, direct, guarded))
        display.summary(results)
        if keep:
            _keep_running(display, server, proxy)
        else:
            display.say("\nTo try your own SQL: pgguard demo --keep, or make demo FLAGS=--keep")
    return all(guarded.finding.sound for _, _, guarded in results)


def _policy() -> str:
    additions = {incident.name: incident.policy for incident in scenes.ALL} | {PLAYGROUND: ""}
    return "version = 1\n" + "".join(
        f'\n[[profile]]\nname = "{name}"\ndatabases = ["{name}"]\n{added}\n'
        for name, added in additions.items()
    )


def _create_database(server: Postgres, name: str) -> None:
    create_bank(server, name)
    with server.connect(name) as connection:
        install(connection)


def _play(incident: scenes.Incident, server: Postgres, database: str, port: int) -> scenes.Run:
    _create_database(server, database)
    with server.connect(database) as observer:
        if incident.is_undone:
            for table in watching.status(observer)[0]:
                watching.change(observer, table.to_watch())
        return scenes.play(incident, server.dsn(database, AGENT, port), observer)


def _keep_running(display: Display, server: Postgres, proxy: Proxy) -> None:
    _create_database(server, PLAYGROUND)
    psql = shlex.quote(str(server.binaries / "psql"))
    display.heading("Try it yourself")
    display.say("A fresh database has the same tables and a ledger, under the default policy.")
    display.command("Through pgguard:", f"{psql} {server.dsn(PLAYGROUND, AGENT, proxy.port)}")
    display.command("Straight to Postgres:", f"{psql} {server.dsn(PLAYGROUND, AGENT)}")
    display.command("Status page, with metrics at /metrics:", f"{proxy.metrics_url}/")
    display.command(
        "The policy, and how to reload it:", f"{proxy.policy_file}\n  kill -HUP {proxy.pid}"
    )
    with suppress(KeyboardInterrupt):
        display.say("\nCtrl-C stops both servers and deletes their data.")
        while server.running and proxy.child.running:
            time.sleep(0.5)
        raise LaunchError(f"{'pgguard' if server.running else 'Postgres'} has stopped")
