"""The guide's commands, run by a shell as they are written."""

import os
import re
import shlex
import signal
import subprocess

from pgguard.demo.postgres import free_port
from support import PGGUARD, ROOT, program, run, wait_until

BLOCKS = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.DOTALL)
SHOP = """
    CREATE TABLE customers (id int PRIMARY KEY, tier text);
    INSERT INTO customers SELECT generate_series(1, 1500), 'trial';
    GRANT SELECT, INSERT, UPDATE, DELETE ON customers TO support_bot
"""


def test_the_guide_works_as_written(new_postgres, tmp_path):
    server, port = new_postgres(), free_port()
    for role in "owner", "support_bot", "oncall":
        server.create_role(role)
    server.create_role("admin", "CREATEROLE IN ROLE owner")
    server.execute("CREATE DATABASE shop OWNER owner")
    if server.version >= 16:  # what the admin gets on a role by creating it
        server.execute("GRANT support_bot, oncall TO admin WITH ADMIN TRUE, INHERIT FALSE")
    server.execute(f"SET ROLE owner; {SHOP}", "shop")
    (tmp_path / "pgguard").write_text(f'#!/bin/sh\nexec {shlex.join(map(str, PGGUARD))} "$@"\n')
    (tmp_path / "pgguard").chmod(0o755)
    (tmp_path / "psql").symlink_to(program("psql"))
    env = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "PGGUARD_LISTEN": f"127.0.0.1:{port}",
        "PGGUARD_METRICS": "127.0.0.1:0",
        "UPSTREAM": f"postgresql://127.0.0.1:{server.port}",
        "ADMIN_DSN": server.dsn("shop", "admin"),
        "APPROVER_DSN": server.dsn("shop", "oncall"),
        "AGENT_DSN": server.dsn("shop", "support_bot", port),
        "DIRECT_DSN": server.dsn("shop", "support_bot"),
        "AGENT_PASSWORD": server.password("support_bot"),
    }

    def tiers():
        with server.connect("shop") as connection:
            return dict(connection.execute("SELECT tier, count(*) FROM customers GROUP BY 1"))

    def is_serving():
        return run(program("pg_isready"), "-h", "127.0.0.1", "-p", str(port)).returncode == 0

    proxy = None
    try:
        for block in BLOCKS:
            if block.endswith("&\n"):
                shell = ["sh", "-ec", block + "wait"]
                proxy = subprocess.Popen(shell, env=env, cwd=tmp_path, start_new_session=True)
                wait_until(is_serving, "the proxy")
                continue
            done = run("sh", "-ec", block, env=env, cwd=tmp_path)
            assert done.returncode == 0, done
            if "approvals list" in block:
                env["REQUEST_ID"] = re.search(r"apr_\w+", done.stdout)[0]
                assert tiers() == {"gold": 1, "trial": 1499}
            elif "approvals approve" in block:
                wait_until(lambda: tiers() == {"gold": 1}, "the work to be applied")
            elif "journal log" in block:
                env["RECEIPT_ID"] = re.search(r"\b[0-9a-f]{12}-\d+", done.stdout)[0]
    finally:
        if proxy is not None:
            os.killpg(proxy.pid, signal.SIGKILL)
            proxy.wait()
    assert tiers() == {"gold": 1, "trial": 1499}
