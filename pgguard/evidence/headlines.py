"""What work does, in a few words."""

from collections.abc import Mapping, Sequence

Effect = tuple[str, int, str]  # an action, its rows and its table


def effects_of(changes: Mapping[str, Mapping[str, int]]) -> list[Effect]:
    """Largest first."""
    effects = [
        (action, rows, table)
        for table, actions in changes.items()
        for action, rows in actions.items()
        if rows
    ]
    return sorted(effects, key=lambda effect: -effect[1])


def headline(effects: Sequence[Effect], destroyed: Sequence[str] = ()) -> str:
    parts = [*destroyed]
    for action, rows, table in effects:
        count = f"{rows:,} row{'s' * (rows != 1)}"
        sweep = f"{action} every row of {table}"
        if sweep in parts:
            parts[parts.index(sweep)] += f" ({count})"
        else:
            parts.append(f"{action} {count} in {table}")
    if len(parts) > 2:
        parts[1:] = [f"{len(parts) - 1} other changes"]
    text = ", and ".join(parts) or "work that changes no rows"
    return text[:1].upper() + text[1:]
