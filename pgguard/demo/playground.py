"""What `pgguard demo --keep` leaves running: a database with something to decide and to undo."""

import shlex
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import Final

import psycopg

from pgguard.approvals import approvers
from pgguard.demo.bank import AGENT
from pgguard.demo.display import Display
from pgguard.demo.postgres import Postgres
from pgguard.demo.processes import LaunchError
from pgguard.demo.proxy import Proxy
from pgguard.demo.scenes import RAISE_LEGACY, WAIVE_NORTH

DATABASE: Final = "bank"
APPROVER: Final = "oncall"
POLICY: Final = (
    'journal = true\napprove_above_rows = 100\ndestructive = "approve"\napply_approved = true'
)


def keep_running(
    display: Display, server: Postgres, proxy: Proxy, console_url: str, passfile: Path
) -> None:
    guarded = server.dsn(DATABASE, AGENT, proxy.port)
    server.create_role(APPROVER, "CREATEROLE")
    with server.connect(DATABASE) as owner:
        owner.execute(f"GRANT {AGENT} TO {APPROVER} WITH ADMIN OPTION")
        approvers.add(owner, APPROVER)
    offset = proxy.log_size()
    passfile.write_text(f"*:*:{DATABASE}:{AGENT}:{server.password(AGENT)}\n")
    proxy.child.process.send_signal(signal.SIGHUP)
    proxy.wait_for_event(offset, "apply_login_works")
    with psycopg.connect(guarded, autocommit=True, application_name="demo") as agent:
        agent.execute(WAIVE_NORTH)
        with suppress(psycopg.errors.ObjectNotInPrerequisiteState):
            agent.execute(RAISE_LEGACY)

    psql = shlex.quote(str(server.binaries / "psql"))
    display.heading("Try it yourself")
    display.say("A fresh database has the same tables, a request to decide and a change to undo.")
    login = f"role {APPROVER}, password {server.password(APPROVER)}"
    display.command("The console, and its login:", f"{console_url}/\n  {login}")
    display.command("Through pgguard:", f"{psql} {guarded}")
    display.command("The request, which pgguard runs once you have approved it:", RAISE_LEGACY)
    display.command("Straight to Postgres:", f"{psql} {server.dsn(DATABASE, AGENT)}")
    display.command("Status page, with metrics at /metrics:", f"{proxy.metrics_url}/")
    display.command(
        "The policy, and how to reload it:", f"{proxy.policy_file}\n  kill -HUP {proxy.pid}"
    )
    with suppress(KeyboardInterrupt):
        display.say("\nCtrl-C stops the servers and deletes their data.")
        while server.running and proxy.child.running:
            time.sleep(0.5)
        raise LaunchError(f"{'pgguard' if server.running else 'Postgres'} has stopped")
