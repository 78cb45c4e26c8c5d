"""Exact answers about which names lists of patterns have in common.

All the patterns run together as one automaton. Names that leave it in the same state match the
same patterns, so a walk over its states meets every case, with an example of each.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Final

from pgguard.policy.file.model import Profile
from pgguard.policy.file.patterns import BOUNDARY, joined

# About a second's work. Only many patterns with several wildcards each come near it.
MAX_STEPS: Final = 2_000_000

# The patterns still in the running: the number of each one's list, and its unmatched rest.
State = frozenset[tuple[int, str]]


class TooIntricateError(Exception):
    """The patterns overlap in too many ways to go through."""


def cases(lists: Sequence[Iterable[str]]) -> dict[frozenset[int], str]:
    """Each set of lists that some name matches, by index, with the shortest such name."""
    start = _settle((index, pattern) for index, group in enumerate(lists) for pattern in group)
    found: dict[frozenset[int], str] = {}
    seen: set[State] = set()
    queue = deque([(start, "")])
    steps = 0
    while queue:
        state, name = queue.popleft()
        expected = {rest[0] for _, rest in state if rest} - {"*", "?"}
        other = next(c for c in map(chr, count(ord("x"))) if c.isalpha() and c not in expected)
        for character in [other, *sorted(expected)]:
            steps += len(state)
            if steps > MAX_STEPS:
                raise TooIntricateError
            after = _advance(state, character)
            if after not in seen:
                seen.add(after)
                queue.append((after, name + character))
                found.setdefault(frozenset(i for i, rest in after if not rest), name + character)
    return found


def _advance(state: State, character: str) -> State:
    wild = character != BOUNDARY
    return _settle(
        (index, rest if rest[0] == "*" else rest[1:])
        for index, rest in state
        if rest and (rest[0] == character or (wild and rest[0] in "*?"))
    )


def _settle(positions: Iterable[tuple[int, str]]) -> State:
    """Adds the positions at which a leading * has matched nothing."""
    return frozenset(
        (index, form) for index, rest in positions for form in (rest, rest.lstrip("*"))
    )


def reaching_beyond(patterns: Iterable[str], others: Iterable[str]) -> list[str]:
    """Those schema.name patterns that match a name which none of `others` does."""
    known = set(others)
    fresh = [pattern for pattern in dict.fromkeys(patterns) if pattern not in known]
    if not fresh or not known:
        return fresh
    matches = cases([[joined(pattern)] for pattern in fresh] + [[joined(p) for p in known]])
    beyond = {index for matched in matches if len(fresh) not in matched for index in matched}
    return [fresh[index] for index in sorted(beyond)]


@dataclass(frozen=True)
class ExampleLogin:
    user: str
    database: str


def logins(profiles: Sequence[Profile]) -> list[tuple[ExampleLogin, list[int]]]:
    """An example of every kind of login, with the indexes of the profiles that it matches."""
    users = cases([profile.users for profile in profiles])
    databases = cases([profile.databases for profile in profiles])
    if len(users) * len(databases) > MAX_STEPS:
        raise TooIntricateError
    found: dict[frozenset[int], ExampleLogin] = {}
    for by_user, user in users.items():
        for by_database, database in databases.items():
            if (matched := by_user & by_database) not in found:
                found[matched] = ExampleLogin(user, database)
    return [(login, sorted(matched)) for matched, login in found.items()]
