"""What a profile's `mask` needs in one database: the statements that install it, and its flaws."""

from collections.abc import Iterator, Set
from typing import Final

from pgguard.doctor.findings import Connection, column
from pgguard.masking import functions
from pgguard.masking.catalog import (
    TableFacts,
    describe_query,
    mask_of,
    read_description,
    schema_for,
)
from pgguard.masking.exposure import Exposure, exposure_query, read_exposure
from pgguard.masking.patterns import Patterns
from pgguard.policy.file.model import Profile
from pgguard.sql.facts import Name

MATCHES_NOTHING: Final = "These patterns of mask or mask_lookup match nothing, and may be misspelt."
MASKS_KEY: Final = (
    "These masked columns are in a primary key, so ORMs cannot find or save their rows."
)
NO_KEY: Final = (
    "These have no usable key, so their masked text reads as a fixed value, not a token."
)
NO_LOOKUP: Final = "These columns of mask_lookup do not become tokens, so they cannot be searched."

_OWNER: Final = """
    SELECT owner.oid IS NOT NULL, pg_has_role(owner.oid, agent.oid, 'USAGE'),
        n.oid IS NOT NULL, nspowner = owner.oid
    FROM pg_roles agent LEFT JOIN pg_roles owner ON owner.rolname = %(name)s
    LEFT JOIN pg_namespace n ON nspname = %(name)s WHERE agent.rolname = %(user)s
"""
_INSTALLED: Final = """
    SELECT proname, prosrc, oid::regprocedure::text FROM pg_proc
    WHERE pronamespace = to_regnamespace(%s) ORDER BY 3
"""
_GRANTED: Final = """
    SELECT format('%%I.%%I', nspname, relname), quote_ident(attname)
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid
    JOIN pg_namespace n ON n.oid = relnamespace, aclexplode(attacl)
    WHERE attacl IS NOT NULL AND NOT attisdropped AND grantee = to_regrole(%s) ORDER BY 1, 2
"""
_CLOSED_SCHEMAS: Final = """
    SELECT nspname FROM pg_namespace n WHERE NOT EXISTS (
        SELECT FROM pg_roles r
        WHERE pg_has_role(%s, r.oid, 'MEMBER') AND has_schema_privilege(r.oid, n.oid, 'CREATE'))
"""


class MaskingError(Exception):
    """The message is for the user."""


class Masking:
    """The connection must have search_path = pg_catalog, pg_temp."""

    def __init__(self, connection: Connection, user: str, profile: Profile) -> None:
        self._connection = connection
        self._user = user
        self._profile = profile
        self._patterns = patterns = Patterns(profile.mask, profile.mask_lookup)
        self._schema = schema_for(user)
        self.exposure: Exposure = read_exposure(
            column(connection, exposure_query(patterns, user))[0]
        )
        self.holders = {each.sql_name: each for each in self.exposure.holders}
        named = [
            each
            for each in self.exposure.holders
            if not each.is_view_of_masked and patterns.may_cover(each.schema, each.name)
        ]
        query = describe_query([Name(each.schema, each.name) for each in named], user)
        described = read_description(column(connection, query)[0]).tables
        self.tables: dict[str, TableFacts] = {
            holder.sql_name: facts
            for holder, facts in zip(named, described, strict=True)
            if facts is not None and facts.masked(patterns)
        }

    def statements(self, readable: Set[str]) -> list[str]:
        """What brings the installation up to date, for the tables that the role can read."""
        connection, schema, role = self._connection, self._schema, self.exposure.role
        [(has_owner, is_member, has_schema, owns_schema)] = connection.execute(
            _OWNER, {"name": schema, "user": self._user}
        )
        if has_schema and not owns_schema:
            raise MaskingError(f"the schema {schema} must belong to the role {schema}: drop it")
        tables = {name: facts for name, facts in self.tables.items() if name in readable}
        changes = list(self._function_changes(tables))
        statements = []
        if changes:
            statements += [f"CREATE ROLE {schema} NOLOGIN;"] * (not has_owner)
            statements.append(f"GRANT {schema} TO SESSION_USER;")
            statements += [f"CREATE SCHEMA {schema} AUTHORIZATION {schema};"] * (not has_schema)
            statements.append(f"SET LOCAL ROLE {schema};")
            statements += [functions.create_secret(schema)] * (not has_schema)
            statements += [
                *changes,
                f"REVOKE ALL ON ALL FUNCTIONS IN SCHEMA {schema} FROM PUBLIC;",
                f"GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA {schema} TO {role};",
                f"GRANT USAGE ON SCHEMA {schema} TO {role};",
                "RESET ROLE;",
                f"REVOKE {schema} FROM SESSION_USER;",
            ]
        if self._profile.mask and tables and not is_member:
            statements.append(f"GRANT {role} TO {schema};")
        return [*statements, *self._privilege_changes(tables)]

    def _function_changes(self, tables: dict[str, TableFacts]) -> Iterator[str]:
        closed = set(column(self._connection, _CLOSED_SCHEMAS, self._user))
        wanted = functions.checks() if self.tables else []
        for facts in tables.values():
            wanted += functions.for_table(
                facts, self._patterns, self._schema, facts.schema in closed
            )
        installed = self._connection.execute(_INSTALLED, [self._schema]).fetchall()
        keep = {(each.name, each.body) for each in wanted}
        yield from (
            f"DROP FUNCTION {sql};" for name, body, sql in installed if (name, body) not in keep
        )
        have = {(name, body) for name, body, _ in installed}
        yield from (
            each.create(self._schema) for each in wanted if (each.name, each.body) not in have
        )

    def _privilege_changes(self, tables: dict[str, TableFacts]) -> Iterator[str]:
        held = set(self._connection.execute(_GRANTED, [self._schema]).fetchall())
        wanted = {
            (name, each)
            for name, facts in tables.items()
            if facts.key(self._patterns)
            for each in self.holders[name].masked
        }
        for verb, pairs in (("REVOKE", held - wanted), ("GRANT", wanted - held)):
            for table in sorted({table for table, _ in pairs}):
                columns = ", ".join(sorted(name for each, name in pairs if each == table))
                target = f"{'TO' if verb == 'GRANT' else 'FROM'} {self._schema}"
                yield f"{verb} SELECT ({columns}) ON {table} {target};"

    def unmatched(self) -> list[str]:
        """The patterns that match no column."""
        matched = self.exposure.patterns_matched
        masked = [
            (t.schema, t.name, c.name)
            for t in self.tables.values()
            for c in t.masked(self._patterns)
        ]
        return [
            *[each for index, each in enumerate(self._profile.mask) if index not in matched],
            *[
                each
                for each in self._profile.mask_lookup
                if not any(Patterns((each,)).masks(*name) for name in masked)
            ],
        ]

    def masked_keys(self) -> list[str]:
        return [
            f"{name}.{each.name}"
            for name, facts in self.tables.items()
            for each in facts.masked(self._patterns)
            if each.name in facts.primary_key
        ]

    def keyless(self) -> list[str]:
        """Each table whose text cannot become tokens, with the reason."""
        return [
            f"{name} ({_why_keyless(facts)})"
            for name, facts in self.tables.items()
            if not facts.key(self._patterns)
        ]

    def unsearchable(self) -> list[str]:
        patterns = self._patterns
        return [
            f"{name}.{each.name}"
            for name, facts in self.tables.items()
            for each in facts.masked(patterns)
            if patterns.may_search(facts.schema, facts.name, each.name)
            and not mask_of(facts, each, facts.key(patterns), True).searchable
        ]

    def notes(self) -> Iterator[str]:
        views = [h.sql_name for h in self.exposure.exposed() if h.is_view_of_masked]
        owned = [h.sql_name for h in self.exposure.exposed() if h.is_owned]
        for text, names in (
            (MATCHES_NOTHING, self.unmatched()),
            (MASKS_KEY, self.masked_keys()),
            (NO_KEY, self.keyless()),
            (NO_LOOKUP, self.unsearchable()),
            ("These views can show a masked value, so the role loses them.", views),
            ("The role owns these, which are masked, so its logins are refused.", owned),
        ):
            if names:
                yield f"{text[:-1]}: {', '.join(names)}."


def _why_keyless(facts: TableFacts) -> str:
    if facts.rows_go_by_role:
        return "its row security goes by current_user; write session_user in its policies"
    if facts.has_children:
        return "its key does not cover its inheritance children"
    return "it has no unmasked primary key, or unique index on NOT NULL columns"
