"""The database on which the incidents play out."""

from pathlib import Path
from typing import Final

from psycopg import sql

from pgguard.demo.postgres import Postgres

AGENT: Final = "agent"
INCIDENTS: Final = Path(__file__).with_name("incidents")


def create_bank(server: Postgres, name: str) -> None:
    """A new database with the incidents' tables, which the existing role `agent` owns."""
    server.execute(sql.SQL("CREATE DATABASE {}").format(sql.Identifier(name)))
    with server.connect(name) as connection:
        connection.execute(f"GRANT CREATE ON SCHEMA public TO {AGENT}; SET ROLE {AGENT}")
        connection.execute((INCIDENTS / "setup.sql").read_text(encoding="utf-8"))


def statements(incident: int) -> tuple[str, ...]:
    """An incident's file has one statement on each line."""
    (file,) = INCIDENTS.glob(f"{incident}-*.sql")
    lines = file.read_text(encoding="utf-8").splitlines()
    return tuple(line for line in lines if line and not line.startswith("--"))
