"""Real stacks under the policies of docs/recipes.md. `make stacks` installs and runs them."""

import json
import os
from pathlib import Path

import pytest

from support import ROOT, missing, pgguard, program, run

HERE = Path(__file__).parent


@pytest.fixture(autouse=True)
def shop(db):
    """A database that is not the demo's."""
    db.install_ledger()
    db.execute("DROP TABLE accounts, transfers, orders, credits, t")
    db.connect().execute("""
        CREATE TABLE customers (id serial PRIMARY KEY, email text UNIQUE, credit int DEFAULT 0);
        INSERT INTO customers (email, credit) VALUES ('a@example.com', 10), ('b@example.com', 20)
    """)
    assert pgguard("journal", "watch", "--dsn", db.admin_dsn, "*.*").returncode == 0


@pytest.fixture
def vectors(db):
    if not db.rows("SELECT FROM pg_available_extensions WHERE name = 'vector'"):
        missing("pgvector")
    db.execute("CREATE EXTENSION vector")


@pytest.fixture
def tool(tmp_path):
    """Runs a program of the stacks' in a scratch folder, and gives its output."""

    def start(path, *arguments, **env):
        path = ROOT / ".tools" / path
        if not path.exists():
            missing(f"{path.name} (from scripts/install-stacks)")
        command = [program("node"), path] if "stacks-node" in path.parts else [path]
        # Nothing is inherited, which keeps a developer's own tracing and profiles out.
        env |= {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "DO_NOT_TRACK": "1"}
        done = run(*command, *arguments, cwd=tmp_path, env=env)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return start


@pytest.fixture
def python(tool):
    """Runs one step of a file in programs/, and gives the JSON that it prints."""
    return lambda name, *arguments: json.loads(
        tool("stacks-python/bin/python", "-I", HERE / "programs" / name, *arguments)
    )


@pytest.fixture
def node_modules(tmp_path):
    folder = ROOT / ".tools" / "stacks-node" / "node_modules"
    (tmp_path / "node_modules").symlink_to(folder if folder.exists() else missing("stacks-node"))


@pytest.fixture
def node(tmp_path, node_modules):
    def step(name, *arguments):
        copy = tmp_path / name  # beside node_modules
        copy.write_text((HERE / "programs" / name).read_text())
        done = run(program("node"), copy, *arguments, cwd=HERE, env={})
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return step
