"""The statements that ask the server what a transaction did. They need no ledger.

Each probe is a file in sql/ that yields one value. As in psql, `:'argument'` and `:'relation'` are
its parameters, and `:name` stands for the text of another file. `RUN` runs it.
"""

import re
from pathlib import Path
from typing import Final

FIRST_TO_FLUSH: Final = 15  # the first Postgres that can be told to reset a backend's counters

_FOLDER: Final = Path(__file__).with_name("sql")
_CURSOR: Final = '"pgguard.catalog"'


def expand(sql: str, **texts: str) -> str:
    """With each `:name` replaced by that text, or else by that file."""
    return re.sub(r"(?<![:\w']):([a-z_]+)\b", lambda m: texts.get(m[1]) or text_of(m[1]), sql)


def text_of(name: str, **texts: str) -> str:
    sql = re.sub(r"--.*", "", (_FOLDER / f"{name}.sql").read_text(encoding="utf-8"))
    return " ".join(expand(sql, **texts).split())


def _probe(name: str) -> bytes:
    sql = text_of(name).replace("%", "%%")
    sql = sql.replace(":'argument'", "%1$L").replace(":'relation'", "%2$L")
    return f"SELECT FROM set_config('pgguard.answer', concat(({sql})), true)".encode()


ACCOUNT: Final = _probe("account")
CATALOG: Final = _probe("catalog")
CONTENTS: Final = _probe("contents")
COUNTERS: Final = _probe("counters")
COUNTERS_REACHED: Final = _probe("counters_reached")
FAMILIES: Final = _probe("families")
SEQUENCES: Final = _probe("sequences")
SETTING_ROUTINES: Final = _probe("setting_routines")
TARGET: Final = _probe("target")

RUN: Final = text_of("run").encode()
# A pooler makes up the pid in its cancel key, which is the argument here.
RUN_IF_POOLED: Final = RUN + (
    b" WHERE pg_catalog.pg_backend_pid() OPERATOR(pg_catalog.<>) $2::pg_catalog.int8"
)

_NOTE_CATALOG: Final = expand("pg_catalog.set_config('pgguard.catalog', :catalog_counters, true)")
# Its one row has the picture, or null if the catalog is as it was when last noted.
DECLARE_EARLIER: Final = f"""
    DECLARE {_CURSOR} NO SCROLL CURSOR FOR SELECT CASE
    WHEN pg_catalog.concat(pg_catalog.current_setting('pgguard.catalog', true),
        pg_catalog.current_setting('track_counts')) OPERATOR(pg_catalog.<>)
        pg_catalog.concat({_NOTE_CATALOG}, 'on') THEN ({RUN.decode()}) END""".encode()
FORGET_CATALOG: Final = b"SET LOCAL pgguard.catalog = ''"  # so that there is a picture
FETCH_EARLIER: Final = f"FETCH {_CURSOR}".encode()
CLOSE_EARLIER: Final = f"CLOSE {_CURSOR}".encode()

FLUSH_WHEN_IDLE: Final = b"pg_catalog.pg_stat_force_next_flush()"
# The catalog's counters, and the backend's pid. More columns may follow.
BEGIN: Final = f"SELECT {_NOTE_CATALOG}, pg_catalog.pg_backend_pid()".encode()

USED_XID: Final = text_of("used_xid").encode()
HAS_WRITTEN: Final = text_of(
    "has_written", otherwise="pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL"
).encode()
HAS_WRITTEN_BEYOND_XID: Final = text_of("has_written", otherwise=f"({USED_XID.decode()})").encode()
