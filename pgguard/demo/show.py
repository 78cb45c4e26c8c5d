"""Plays every incident on a throwaway Postgres, directly and through a real proxy."""

from contextlib import ExitStack

from pgguard.console.server import in_background
from pgguard.console.settings import Settings
from pgguard.demo import playground, scenes
from pgguard.demo.bank import AGENT, INCIDENTS, create_bank
from pgguard.demo.display import Display
from pgguard.demo.postgres import Postgres
from pgguard.demo.processes import Folder, forget_postgres_environment
from pgguard.demo.proxy import Proxy
from pgguard.schema import watching
from pgguard.schema.admin import install


def run_demo(keep: bool) -> bool:
    """True if every guarded database ends up sound."""
    forget_postgres_environment()
    display = Display()
    with Postgres() as server, ExitStack() as running:
        console_url, flags = "", []
        if keep:
            settings = Settings(f"{server.url}/{playground.DATABASE}", port=0)
            console_url = running.enter_context(in_background(settings))
            folder = Folder()
            running.callback(folder.remove)
            passfile = folder.path / "pgpass"  # filled in once its database is there
            passfile.touch(0o600)
            flags = ["--console-url", console_url, "--passfile", str(passfile)]
        proxy = running.enter_context(Proxy(server.url, policy=_policy(), flags=flags))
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
            _create_database(server, playground.DATABASE, True)
            playground.keep_running(display, server, proxy, console_url, passfile)
        else:
            display.say("\nTo try your own SQL: pgguard demo --keep, or make demo FLAGS=--keep")
    return all(guarded.finding.sound for _, _, guarded in results)


def _policy() -> str:
    additions = {incident.name: incident.policy for incident in scenes.ALL}
    additions[playground.DATABASE] = playground.POLICY
    return "version = 1\n" + "".join(
        f'\n[[profile]]\nname = "{name}"\ndatabases = ["{name}"]\n{added}\n'
        for name, added in additions.items()
    )


def _create_database(server: Postgres, name: str, is_watched: bool) -> None:
    create_bank(server, name)
    with server.connect(name) as connection:
        subscriptions = (INCIDENTS / "subscriptions.sql").read_text(encoding="utf-8")
        connection.execute(f"SET ROLE {AGENT}; {subscriptions} RESET ROLE")
        install(connection)
        for table in watching.status(connection)[0] if is_watched else []:
            watching.change(connection, table.to_watch())


def _play(incident: scenes.Incident, server: Postgres, database: str, port: int) -> scenes.Run:
    _create_database(server, database, incident.is_undone)
    with server.connect(database) as observer:
        return scenes.play(incident, server.dsn(database, AGENT, port), observer)
