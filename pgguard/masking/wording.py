"""The refusal `masked_column`, which tells an agent what it may do instead."""

from collections.abc import Sequence
from typing import Final

from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.sql.masking.tables import Style, Table

MAX_TABLES_LISTED: Final = 3
MAX_COLUMNS_LISTED: Final = 60


def refusal_for(happened: str, tables: Sequence[Table], position: int = 0) -> Refusal:
    uses = [_uses(each) for each in tables[:MAX_TABLES_LISTED]]
    advice = " ".join([*uses, "If the work needs the real values, tell the user."])
    table = str(tables[0]) if tables else ""
    return Refusal(Rule.MASKED_COLUMN, happened, advice, position=position, key="mask", table=table)


def masked_use(style: Style, searchable: bool) -> str:
    """What may be done with a masked column."""
    if searchable:
        return "selected, grouped, or found by = or IN with a constant"
    return "selected or grouped" if style is Style.TOKEN else "selected"


def _uses(table: Table) -> str:
    usable = [each for each in table.columns if not each.obstacle]
    free = [each.name for each in usable if each.mask is None]
    by_use: dict[str, list[str]] = {}
    for each in usable:
        if each.mask is not None:
            by_use.setdefault(masked_use(each.mask.style, each.mask.searchable), []).append(
                each.name
            )
    clauses = [f"{_series(names)} may only be {use}" for use, names in by_use.items()]
    return f"In {table} you may use {'; '.join([_series(free) or 'no column', *clauses])}."


def _series(names: list[str]) -> str:
    more = len(names) - MAX_COLUMNS_LISTED
    return ", ".join(names[:MAX_COLUMNS_LISTED]) + f" and {more} more" * (more > 0)
