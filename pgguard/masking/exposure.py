"""Whether a role can read a masked column by any route, and the SQL that closes the route."""

from collections.abc import Iterator
from typing import Final

from msgspec import Struct

from pgguard.masking.patterns import Patterns
from pgguard.masking.queries import decode, sql
from pgguard.sql.masking.tables import literal

# The role chooses its search_path, and could put operators of its own first.
SAFE_SETTINGS: Final = "SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL jit = off"


class Holder(Struct):
    """A relation that holds masked values. All names but the first two are quoted for SQL."""

    schema: str
    name: str
    sql_name: str
    is_view_of_masked: bool  # any of its columns may give one away, so all count as masked
    masked: list[str]
    others: list[str]
    is_owned: bool
    is_whole_granted: bool
    readers: list[str]  # PUBLIC, the role, or others that it can become

    @property
    def is_exposed(self) -> bool:
        return self.is_owned or bool(self.readers)

    def __str__(self) -> str:
        if self.is_view_of_masked:
            return f"the view {self.sql_name}"
        return f"{self.sql_name} ({', '.join(self.masked)})"


class Exposure(Struct):
    role: str
    superusers: list[str]
    patterns_matched: list[int]
    holders: list[Holder]
    routes: dict[str, list[str]]

    def exposed(self) -> list[Holder]:
        return [each for each in self.holders if each.is_exposed or self.superusers]

    def remedy(self) -> list[str]:
        """The least that closes each route. `policy grants` also keeps what else they gave."""
        if self.role in self.superusers:
            return [f"ALTER ROLE {self.role} NOSUPERUSER;"]
        statements = [each for group in self.superusers for each in self._leave(group)]
        for holder in self.exposed():
            statements += self._close(holder)
        return list(dict.fromkeys(statements))

    def _leave(self, group: str) -> list[str]:
        return [f"REVOKE {each} FROM {self.role};" for each in self.routes.get(group, [])]

    def _close(self, holder: Holder) -> Iterator[str]:
        table, role = holder.sql_name, self.role
        if holder.is_owned:
            yield f"ALTER TABLE {table} OWNER TO CURRENT_USER;"
        for reader in holder.readers:
            if reader not in (role, "PUBLIC"):
                yield from self._leave(reader)
            elif reader == role and not holder.is_whole_granted:
                yield f"REVOKE SELECT ({', '.join(holder.masked)}), TRIGGER ON {table} FROM {role};"
            else:
                yield f"REVOKE SELECT, TRIGGER ON {table} FROM {reader};"
        if holder.is_whole_granted and holder.others:
            yield f"GRANT SELECT ({', '.join(holder.others)}) ON {table} TO {role};"


def exposure_query(patterns: Patterns, role: str | None = None) -> str:
    """With no role, it is for the session's own, and gives only the relations that it can read."""
    return sql(
        "exposure",
        role="SESSION_USER" if role is None else literal(role),
        patterns=literal(patterns.for_like()),
        only_exposed=str(role is None),
    )


def read_exposure(answer: bytes | str) -> Exposure:
    return decode(answer, Exposure)
