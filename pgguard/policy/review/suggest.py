"""A commented policy for each role: a shipped one, narrowed to what the role was seen to do."""

import json
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Final

from pgguard.policy.decide.catalogs import describes_structure
from pgguard.policy.file.model import ALL_KINDS
from pgguard.policy.file.patterns import denying
from pgguard.policy.file.shipped import shipped_keys
from pgguard.policy.file.values import MAX_COUNT, MAX_ITEMS, format_duration
from pgguard.policy.review.habits import Habits
from pgguard.sql.facts import Name

WIDTH: Final = 100
ROW_HEADROOM: Final = 2
TIME_HEADROOM: Final = 5
_SECONDS: Final = (30, 60, 300, 900, 3600, 6 * 3600, 86_400, 365 * 86_400)
# A pattern cannot hold these, or would read them as wildcards.
_UNSPELLABLE: Final = re.compile(r"""[*"',\[\]{}%|]|^\s|\s$""")
# Of a shipped policy's keys, these are decided from the traffic. All others are kept.
_LEARNT: Final = {
    *("name", "users", "databases", "allow", "tables", "write_tables", "temporary_objects"),
    *("autocommit_writes", "autocommit_tables", "max_rows_returned", "max_rows_changed"),
    *("approve_above_rows", "approve_above_rows_per_hour", "duplicate_window"),
    *("statement_timeout", "idle_in_transaction_timeout", "transaction_timeout"),
}
HOURLY_HEADROOM: Final = 10


def suggest(roles: dict[str, Habits], gaps: list[str]) -> str:
    attempts = sum(habits.attempts for habits in roles.values())
    lines = [
        *_comment(f"Suggested from {attempts:,} attempts. It admits what was seen, so a job that"
                  " did not run while the logs were written may be refused."),
        *_comment("Read each line that starts with DECIDE, then try it: pgguard policy replay"),
        *_comment("The journal and approvals need the ledger, which pgguard init sets up."),
        *[line for gap in gaps for line in _comment(gap)],
        "version = 1",
    ]  # fmt: skip
    for number, user in enumerate(sorted(roles), 1):
        lines += ["", *_profile(number, user, roles[user])]
    return "\n".join(lines) + "\n"


def _profile(number: int, user: str, habits: Habits) -> Iterator[str]:
    kinds = {"read", *habits.kinds, *["write"] * bool(habits.may_write)}
    writes = not kinds.isdisjoint(("write", "ddl", "admin"))
    base = "migrations" if "ddl" in kinds else "writer" if writes else "analyst"
    # The journal, approvals and row limits all need to see the commit.
    shipped = {} if habits.two_phase else shipped_keys(base)
    yield "[[profile]]"
    yield _key("name", user if _pattern(user) == user else f"role {number}")
    yield _key("users", [_pattern(user)])
    databases = sorted({_pattern(name) for name in habits.databases})
    yield _key("databases", databases if len(databases) <= MAX_ITEMS else ["*"])
    if habits.may_write and "write" not in habits.kinds:
        yield from _listing(
            '"write" is for these reads, which may write or lock:', habits.may_write
        )
    yield _key("allow", [kind for kind in ALL_KINDS if kind in kinds])
    for section in (
        _tables(habits, writes),
        _discipline(habits, writes, shipped),
        _kept(habits, base, shipped),
        _limits(habits, writes, shipped),
    ):
        if lines := list(section):
            yield from ["", *lines]
    if habits.refused:
        yield ""
        yield from _listing("These were refused, and nothing was learnt from them:", habits.refused)


def _tables(habits: Habits, writes: bool) -> Iterator[str]:
    named = {table for table in habits.read if not describes_structure(table.schema, table.name)}
    tables = _patterns(named | habits.written) or ["information_schema.*"]
    keys = [_key("tables", tables)]
    if writes:
        keys.append(_key("write_tables", _patterns(habits.written)))
    if habits.too_many_names or len(tables) > MAX_ITEMS:
        yield from _comment("It named more tables than a policy can list, so none is ruled out.")
    elif habits.hiding:
        yield from _listing("Table rules would refuse these, which hide names:", habits.hiding)
        yield from [f"# {line}" for key in keys for line in key.splitlines()]
    else:
        if any(pattern.startswith("*.") for pattern in tables):
            yield from _comment(
                '"*." is a name sent with no schema, which the login\'s search_path decides.'
            )
        yield from keys
    if habits.temporary_objects:
        yield _key("temporary_objects", True)


def _discipline(habits: Habits, writes: bool, shipped: dict[str, Any]) -> Iterator[str]:
    if habits.framework_state:
        owners = " and ".join(sorted(set(habits.framework_state.values())))
        yield from _comment(f"The state of {owners}, which is written outside any transaction.")
    exempt = denying(shipped.get("autocommit_tables", ()))
    seen = {table for table in habits.written if exempt.surely(table.schema, table.name.lower())}
    if tables := {*habits.framework_state, *seen}:
        yield _key("autocommit_tables", _patterns(tables))
    if habits.lone_writes:
        heading = "DECIDE: these writes came outside any transaction, and will be refused."
        yield from _listing(heading, habits.lone_writes)
        yield from _comment("Have the agent send BEGIN and COMMIT, or let each commit alone:")
        yield "# " + _key("autocommit_writes", "single")
    if habits.lone_calls:
        heading = "DECIDE: these calls came outside any transaction. Any that writes is refused,"
        yield from _listing(f"{heading} unless you name it in routines.", habits.lone_calls)
    if habits.phantoms:
        yield from _comment(
            f"DECIDE: {habits.phantoms:,} times its tool committed a BEGIN that was left open, "
            "which will be refused. If the tool itself repeats BEGIN, as dbt does:"
        )
        yield "# " + _key("phantom_transactions", "allow")
    if habits.destructive:
        fate = "wait for approval" if shipped.get("destructive") == "approve" else "be refused"
        heading = f"DECIDE: these destroy data. If this profile reaches them, they will {fate}."
        yield from _listing(heading, habits.destructive)
    if window := shipped.get("duplicate_window"):
        yield from _comment(
            "A log holds no values, so it cannot show whether the role repeats work on purpose. "
            "If it never does, this refuses a retry of work that did commit:"
        )
        yield "# " + _key("duplicate_window", window)
    if writes and habits.two_phase:
        yield from _comment("It uses two-phase commit, which rules out the journal and approvals.")
        yield _key("require_where", True)
        yield _key("destructive", "refuse")


def _kept(habits: Habits, base: str, shipped: dict[str, Any]) -> Iterator[str]:
    keys = {name: value for name, value in shipped.items() if name not in _LEARNT}
    for name, used in ("deny_tables", habits.read), ("deny_functions", habits.called):
        keys[name] = [pattern for pattern in keys.get(name, ()) if not _denies(pattern, used)]
    if lines := [_key(name, value) for name, value in keys.items() if value != []]:
        yield from _comment(f"As in the shipped policy {base}.toml, which explains each.")
        yield from lines


def _denies(pattern: str, names: set[Name]) -> bool:
    denied = denying([pattern])
    return any(denied.possibly(each.schema.lower(), each.name.lower()) for each in names)


def _limits(habits: Habits, writes: bool, shipped: dict[str, Any]) -> Iterator[str]:
    largest = habits.largest
    yield from _comment("Each limit is well above the most that was seen, which follows it.")
    if writes and not habits.two_phase:
        if habits.cascades_unseen:
            yield from _comment("Cascades and triggers count too, and were not seen.")
        yield _rows("approve_above_rows", largest.rows_written, 100)
        if hourly := shipped.get("approve_above_rows_per_hour"):
            hourly = max(hourly, HOURLY_HEADROOM * _row_limit(largest.rows_written, 100))
            yield f"approve_above_rows_per_hour = {min(hourly, MAX_COUNT):_}  # not measured"
    if not habits.two_phase:
        yield _rows("max_rows_returned", largest.largest_result, 1000)
    yield _time("statement_timeout", largest.longest_statement_ms / 1000, 30)
    yield _time("idle_in_transaction_timeout", largest.longest_pause_ms / 1000, 60)
    yield _time("transaction_timeout", habits.longest_seconds, 300)


def _rows(key: str, seen: int, least: int) -> str:
    return f"{key} = {_row_limit(seen, least):_}  # {seen:,}"


def _row_limit(seen: int, least: int) -> int:
    steps = (step * 10**power for power in range(16) for step in (1, 2, 5))
    limit = next((each for each in steps if each >= max(seen * ROW_HEADROOM, least)), MAX_COUNT)
    return min(limit, MAX_COUNT)


def _time(key: str, seen: float, least: int) -> str:
    limit = next(
        (each for each in _SECONDS if each >= max(seen * TIME_HEADROOM, least)), _SECONDS[-1]
    )
    return f"{_key(key, format_duration(limit))}  # {seen:.3f}s"


def _patterns(tables: Iterable[Name]) -> list[str]:
    """Tables with one schema each, or past what a list holds, their whole schemas."""
    parts = {(_part(table.schema) or "*", _part(table.name)) for table in tables}
    if len(parts) > MAX_ITEMS:
        parts = {(schema, "*") for schema, _ in parts}
    kept = {(schema, name) for schema, name in parts if schema == "*" or ("*", name) not in parts}
    return [f"{schema}.{name}" for schema, name in sorted(kept)]


def _part(name: str) -> str:
    return _pattern(name).replace(".", "?") if name else ""


def _pattern(name: str) -> str:
    printable = "".join(each if each.isprintable() else "?" for each in name)
    return _UNSPELLABLE.sub("?", printable) or "?"


def _key(name: str, value: object) -> str:
    line = f"{name} = {json.dumps(value, ensure_ascii=False)}"
    if len(line) <= WIDTH or not isinstance(value, list):
        return line
    items = [f"    {json.dumps(item, ensure_ascii=False)}," for item in value]
    return "\n".join([f"{name} = [", *items, "]"])


def _comment(text: str, indent: str = "") -> list[str]:
    """A name from a log can hold a line break, which must not end the comment."""
    printable = "".join(each if each.isprintable() else "?" for each in text)
    return textwrap.wrap(
        printable, WIDTH, initial_indent=f"# {indent}", subsequent_indent=f"# {indent}"
    )


def _listing(heading: str, counts: Counter[str]) -> Iterator[str]:
    yield from _comment(heading)
    for what, count in counts.most_common():
        yield from _comment(f"{what} ({count:,})", "    ")
