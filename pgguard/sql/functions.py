"""What calling a function can do, as far as its name tells."""

from enum import Enum
from importlib.resources import files
from typing import Final

from pgguard.sql.facts import NEWEST_VERSION, OLDEST_VERSION, Name


class Effect(Enum):
    HARMLESS = "harmless"
    UNKNOWN = "unknown"  # a user's function, which might write
    LASTING = "lasting"  # changes something, perhaps in spite of READ ONLY
    SETS = "sets"
    LOCKS = "locks"
    UNLOCKS = "unlocks"
    READS_TABLES = "reads_tables"  # that its arguments name
    RUNS_SQL = "runs_sql"  # that its arguments hold


# Long lists of constants are cut short before parsing, so no more arguments than this are counted.
MOST_COUNTED: Final = 4


class Form:
    """One way to call a built-in, as the header of builtins.txt describes it."""

    def __init__(self, spelled: str) -> None:
        arguments, _, versions = spelled.partition("@")
        oldest, _, newest = versions.partition("-")
        self._fewest = int(arguments[0])
        self._most = MOST_COUNTED if "+" in arguments else self._fewest
        self._takes_number = "n" in arguments
        self._oldest = int(oldest or OLDEST_VERSION)
        self._newest = int(newest or NEWEST_VERSION)

    def fits(self, arguments: int, starts_with_string: bool, version: int) -> bool:
        return (
            self._fewest <= min(arguments, MOST_COUNTED) <= self._most
            and self._oldest <= version <= self._newest
            and not (starts_with_string and self._takes_number)
        )


def _load_builtins() -> list[list[str]]:
    lines = files("pgguard.sql").joinpath("builtins.txt").read_text("ascii").splitlines()
    return [line.split() for line in lines if not line.startswith("#")]


def _forms_by_name() -> dict[str, list[Form]]:
    return {line[0]: [Form(each) for each in line[2:]] for line in _load_builtins() if line[2:]}


_IN_CATALOG: Final = {line[0]: Effect(line[1]) for line in _load_builtins()}
# Those that people call by name. The rest serve operators, types, indexes and aggregates.
_FORMS: Final = _forms_by_name()

# These only read.
_LEDGER_LOOK_UPS: Final = ("outcome", "approval", "is_approver", "applier", "approved_work")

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
    builtin = _IN_CATALOG.get(name)
    if builtin is not None and (schema == "pg_catalog" or (not schema and name in _FORMS)):
        return builtin
    if schema == "pgguard" and name in _LEDGER_LOOK_UPS:
        return Effect.HARMLESS
    if name.startswith("dblink"):
        return Effect.RUNS_SQL
    return _CONTRIB.get(name, Effect.UNKNOWN)


def is_harmless(function: Name) -> bool:
    return effect_of(function.schema, function.name) is Effect.HARMLESS


def is_builtin(name: str) -> bool:
    """Whether a call of this name, with no schema, is as a rule taken for Postgres's own."""
    return name in _FORMS


def is_namesake(name: str, arguments: int, starts_with_string: bool, version: int) -> bool:
    """Whether a call with no schema has a built-in's name, and yet is likely another function."""
    forms = _FORMS.get(name)
    if forms is None:
        return False
    for form in forms:  # noqa: SIM110
        if form.fits(arguments, starts_with_string, version):
            return False
    return True
