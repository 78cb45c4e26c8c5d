"""What work does, in a few words. The worst comes first."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

Effect = tuple[str, int, str]  # an action, its rows and its table
LossItem = Mapping[str, Any]  # as `policy.commit.losses.Item.as_json` gives it

MAX_PARTS: Final = 3
_HARM: Final = {"delete": 1, "update": 2, "insert": 3}  # what is destroyed outright has 0


def effects_of(changes: Mapping[str, Mapping[str, int]]) -> list[Effect]:
    """Deletes, updates, then inserts, and the largest of each first."""
    effects = [
        (action, rows, table)
        for table, actions in changes.items()
        for action, rows in actions.items()
        if rows
    ]
    return sorted(effects, key=lambda effect: (_HARM.get(effect[0], 0), -effect[1]))


def headline(
    effects: Sequence[Effect], destroyed: Sequence[str] = (), losses: Sequence[LossItem] = ()
) -> str:
    # A drop that the policy allows is among the losses alone, and is still the worst.
    outright = [each["what"] for each in losses if not _is_of_rows(each)]
    destroyed = list(dict.fromkeys([*destroyed, *outright]))
    parts = _parts(effects, destroyed)
    if len(parts) > MAX_PARTS:
        parts = _parts(_by_action(effects, destroyed), destroyed)
    if len(parts) > MAX_PARTS:
        rest = parts[MAX_PARTS - 1 :]
        deletes = " (with deletes)" * any(each.startswith("delete ") for each in rest)
        parts[MAX_PARTS - 1 :] = [f"{len(rest)} other changes{deletes}"]
    if len(parts) > 1:
        parts[-1] = f"and {parts[-1]}"
    text = ", ".join(parts) or "work that changes no rows"
    return text[:1].upper() + text[1:]


def _parts(effects: Sequence[Effect], destroyed: Sequence[str]) -> list[str]:
    parts = [*destroyed]
    for action, rows, table in effects:
        count = _counted(rows, "rows")
        sweep = f"{action} every row of {table}"
        if sweep in parts:
            parts[parts.index(sweep)] += f" ({count})"
        else:
            parts.append(f"{action} {count} in {table}")
    return sorted(parts, key=lambda part: _HARM.get(part.partition(" ")[0], 0))


def _by_action(effects: Sequence[Effect], destroyed: Sequence[str]) -> list[Effect]:
    """With the tables of one action as one, but for those that it sweeps."""
    merged: list[Effect] = []
    alike: dict[str, list[Effect]] = {}
    for effect in effects:
        if f"{effect[0]} every row of {effect[2]}" in destroyed:
            merged.append(effect)
        else:
            alike.setdefault(effect[0], []).append(effect)
    for action, group in alike.items():
        where = group[0][2] if len(group) == 1 else f"{len(group):,} tables"
        merged.append((action, sum(effect[1] for effect in group), where))
    return merged


def summary(effects: Sequence[Effect], destroyed: Sequence[str], losses: Sequence[LossItem]) -> str:
    """The headline, and what is at stake."""
    return ". ".join(filter(None, [headline(effects, destroyed, losses), at_stake(losses)]))


def at_stake(losses: Sequence[LossItem]) -> str:
    """Such as "1,200 rows and 300 values cannot be brought back"."""
    # A sweep whose rows are lost is counted again under each table that it reaches.
    if any(_is_of_rows(each) for each in losses):
        losses = [each for each in losses if " every row of " not in each["what"]]
    lost = [each for each in losses if not each.get("back_by")]
    kept = [each for each in losses if each.get("back_by")]
    parts = [f"{amount(lost)} cannot be brought back"] if lost else []
    if kept:
        parts.append(f"{amount(kept)} can be brought back")
    text = ", and ".join(parts)
    return text[:1].upper() + text[1:]


def _is_of_rows(loss: LossItem) -> bool:
    """Such as "delete rows of t", which the counts by table tell too."""
    return " rows of " in loss["what"]


def amount(losses: Sequence[LossItem]) -> str:
    parts = []
    for unit in ("rows", "values"):
        known = [each for each in losses if each["unit"] == unit and each.get("count") is not None]
        if known:
            about = "about " * (not all(each["exact"] for each in known))
            parts.append(about + _counted(sum(int(each["count"]) for each in known), unit))
    if any(each.get("count") is None for each in losses):
        parts.append("an unknown amount of data")
    return " and ".join(parts)


def _counted(count: int, plural: str) -> str:
    return f"{count:,} {plural[:-1] if count == 1 else plural}"
