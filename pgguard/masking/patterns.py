"""A profile's `mask` and `mask_lookup`, as tests of names."""

import json
from collections.abc import Iterable
from functools import lru_cache
from typing import Final

from pgguard.policy.file.patterns import BOUNDARY, Globs, denying

_TO_LIKE: Final = str.maketrans({"*": "%", "?": "_", "_": r"\_", "\\": "\\\\"})


def _globs(patterns: Iterable[str]) -> Globs:
    return Globs([each.lower().replace(".", BOUNDARY) for each in patterns])


class Patterns:
    """They ignore case: a stray capital in the file must not leave a column in the clear."""

    def __init__(self, mask: tuple[str, ...], lookup: tuple[str, ...] = ()) -> None:
        self.mask = mask
        self._masked = _globs(mask)
        self._searchable = _globs(lookup)
        self._tables = denying([each.rpartition(".")[0] for each in mask])

    def may_cover(self, schema: str, table: str) -> bool:
        """An empty schema stands for any."""
        return self._tables.possibly(schema.lower(), table.lower())

    def masks(self, *name: str) -> bool:
        return self._masked.match(BOUNDARY.join(name).lower())

    def may_search(self, *name: str) -> bool:
        return self._searchable.match(BOUNDARY.join(name).lower())

    def for_like(self) -> str:
        """JSON: the three parts of each, for ILIKE."""
        return json.dumps([each.translate(_TO_LIKE).split(".") for each in self.mask])


patterns_of: Final = lru_cache(maxsize=64)(Patterns)
