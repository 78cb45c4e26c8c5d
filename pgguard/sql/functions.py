"""What calling a function can do, as far as its name tells."""

from enum import Enum
from importlib.resources import files
from typing import Final

from pgguard.sql.facts import Name


class Effect(Enum):
    HARMLESS = "harmless"
    UNKNOWN = "unknown"  # a user's function, which might write
    LASTING = "lasting"  # changes something, perhaps in spite of READ ONLY
    SETS = "sets"
    LOCKS = "locks"
    UNLOCKS = "unlocks"
    READS_TABLES = "reads_tables"  # that its arguments name
    RUNS_SQL = "runs_sql"  # that its arguments hold


def _load_builtins() -> dict[str, Effect]:
    lines = files("pgguard.sql").joinpath("builtins.txt").read_text("ascii").splitlines()
    entries = [line.split() for line in lines if not line.startswith("#")]
    return {name: Effect(effect) for name, effect in entries}


_BUILTINS: Final = _load_builtins()

# Extensions that ship with Postgres. They can be installed in any schema.
_CONTRIB: Final = {
    **dict.fromkeys(
        ("connectby", "crosstab", "crosstab2", "crosstab3", "crosstab4", "xpath_table"),
        Effect.RUNS_SQL,
    ),
    **dict.fromkeys(
        ("get_raw_page", "bt_page_items", "pg_get_wal_block_info"), Effect.READS_TABLES
    ),
    **dict.fromkeys(
        (
            "autoprewarm_dump_now",
            "autoprewarm_start_worker",
            "heap_force_freeze",
            "heap_force_kill",
            "pg_buffercache_evict",
            "pg_buffercache_evict_all",
            "pg_buffercache_evict_relation",
            "pg_file_rename",
            "pg_file_sync",
            "pg_file_unlink",
            "pg_file_write",
            "pg_stat_statements_reset",
            "pg_truncate_visibility_map",
            "postgres_fdw_disconnect",
            "postgres_fdw_disconnect_all",
        ),
        Effect.LASTING,
    ),
}


def effect_of(schema: str, name: str) -> Effect:
    builtin = _BUILTINS.get(name)
    if builtin is not None and schema in ("", "pg_catalog"):
        return builtin
    if schema == "pgguard" and name == "outcome":  # the ledger's look-up, which only reads
        return Effect.HARMLESS
    if name.startswith("dblink"):
        return Effect.RUNS_SQL
    return _CONTRIB.get(name, Effect.UNKNOWN)


def is_harmless(function: Name) -> bool:
    return effect_of(function.schema, function.name) is Effect.HARMLESS


def is_builtin(name: str) -> bool:
    """Whether pg_catalog has a function of this name."""
    return name in _BUILTINS
