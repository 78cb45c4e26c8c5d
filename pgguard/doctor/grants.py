"""The statements that narrow a role's privileges to its profile.

Unless asked to widen, a GRANT only gives back what the role inherited through a membership that is
revoked, column for column. A membership on which row security may rest is never revoked, so the
same row policies apply afterwards.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Final

from pgguard.doctor.findings import Connection, column
from pgguard.doctor.mask_setup import Masking, MaskingError
from pgguard.doctor.memberships import Memberships
from pgguard.doctor.privileges import PUBLIC, WHOLE, WRITES, Privileges, Table, read_tables
from pgguard.doctor.row_policies import RowSecurity
from pgguard.policy.decide.name_rules import NameRules
from pgguard.policy.file.model import Profile
from pgguard.sql.masking.scopes import SYSTEM_COLUMNS

MAX_NAMED: Final = 20
_JUDGED: Final = ("SELECT", *WRITES, "TRUNCATE")
# On a masked column: a foreign key can test a guess, and a trigger is handed the real row.
_REVEALING: Final = ("SELECT", "UPDATE", "REFERENCES", "TRIGGER")
_ROLE: Final = "SELECT quote_ident(rolname) FROM pg_roles WHERE rolname = %s"
_SUPERUSERS: Final = "SELECT quote_ident(rolname) FROM pg_roles WHERE rolsuper"


class GrantsError(Exception):
    """The message is for the user."""


@dataclass
class Script:
    """Statements and notes, each under its own heading."""

    memberships: list[str] = field(default_factory=list)
    revokes: list[str] = field(default_factory=list)
    grants: list[str] = field(default_factory=list)
    row_policies: list[str] = field(default_factory=list)
    from_public: list[str] = field(default_factory=list)  # these reach other roles too
    readable: set[str] = field(default_factory=set)  # the tables that the role can then read
    masking: list[str] = field(default_factory=list)  # what masking installs
    notes: list[str] = field(default_factory=list)


def align(connection: Connection, user: str, profile: Profile, widen: bool = False) -> Script:
    connection.read_only = True
    connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    connection.execute("SET LOCAL search_path = pg_catalog, pg_temp; SET LOCAL jit = off")
    connection.execute("SET LOCAL statement_timeout = '60s'; SET LOCAL quote_all_identifiers = off")
    return script_for(connection, user, profile, widen)


def script_for(connection: Connection, user: str, profile: Profile, widen: bool = False) -> Script:
    """The connection must have search_path = pg_catalog, pg_temp."""
    found = column(connection, _ROLE, user)
    if not found:
        raise GrantsError(f"the server has no role {user!r}")
    (role,) = found
    superusers = set(column(connection, _SUPERUSERS))
    if role in superusers:
        raise GrantsError(f"{role} is a superuser, whom no privilege limits: use another role")
    masking = Masking(connection, user, profile)
    script = _Alignment(connection, role, profile, superusers, masking).script(widen)
    try:
        script.masking = masking.statements(script.readable)
    except MaskingError as error:
        raise GrantsError(str(error)) from None
    script.notes += masking.notes()
    if profile.settings:
        _add_row_policies(script, connection, user, profile)
    return script


def _add_row_policies(script: Script, connection: Connection, user: str, profile: Profile) -> None:
    changes = RowSecurity(connection, user, profile.settings or ()).changes()
    if changes.statements and not any(column(connection, "SELECT to_regproc('pgguard.setting')")):
        script.notes.append(
            "These row policies need the ledger: run `pgguard ledger install` first."
        )
    script.row_policies = changes.statements
    script.notes += [
        f"A policy of {table} reads a pinned setting in a way that cannot be copied. Write one AS "
        "RESTRICTIVE that compares the table's column with (SELECT pgguard.setting('NAME'))."
        for table in changes.by_hand
    ]


class _Alignment:
    def __init__(
        self,
        connection: Connection,
        role: str,
        profile: Profile,
        superusers: set[str],
        masking: Masking,
    ) -> None:
        self._role = role
        self._masked = masking.holders
        self._lists_tables = bool(profile.tables)
        self._tables = read_tables(connection)
        self._privileges = Privileges(connection)
        self._memberships = groups = Memberships(connection, role)
        rules = NameRules(profile)
        self._permitted = {t.sql_name: _permitted(profile, rules, t) for t in self._tables}
        for name, holder in self._masked.items():
            if not holder.others:
                self._permitted[name] -= {"SELECT", "UPDATE"}
        self._too_wide = [
            group
            for group in groups.direct
            if (reach := groups.reach(group)) & superusers or self._with_excess(reach)
        ]
        self._left = [group for group in self._too_wide if not groups.bearing_on_rows(group)]
        # What only SET ROLE gave came with that role's row policies, so it is not given back.
        self._before = {PUBLIC, *groups.inherited()}
        self._after = {PUBLIC, *groups.inherited(without=self._left)}
        self._ever = {PUBLIC, *groups.reach(role)}

    def script(self, widen: bool) -> Script:
        script = Script(
            memberships=[sql for group in self._left for sql in self._memberships.revokes(group)],
            revokes=list(self._revokes(self._role)),
            from_public=list(self._revokes(PUBLIC)),
        )
        grants = [sql for table in self._tables for sql in self._grants(table, widen)]
        script.grants = list(dict.fromkeys([*self._schema_grants(widen), *grants]))
        script.readable = {t.sql_name for t in self._tables if self._will_read(t, widen)}
        script.notes = [*self._membership_notes(), *self._table_notes(script, widen)]
        return script

    def _excess(self, table: Table, roles: Iterable[str]) -> list[str]:
        held = self._privileges.held(table.sql_name, roles)
        excess: list[str] = [
            p for p in _JUDGED if p in held and p not in self._permitted[table.sql_name]
        ]
        if holder := self._masked.get(table.sql_name):
            reach = {WHOLE, *holder.masked}
            excess += [p for p in _REVEALING if reach & held.get(p, set()) and p not in excess]
        return excess

    def _unmasked(self, table: Table, privileges: dict[str, set[str]]) -> dict[str, set[str]]:
        """The same privileges, but on no masked column."""
        holder = self._masked.get(table.sql_name)
        if holder is None:
            return privileges
        narrowed = {}
        for privilege, columns in privileges.items():
            left = columns
            if privilege in _REVEALING:
                left = set(holder.others) if WHOLE in columns else columns - set(holder.masked)
            if privilege == "SELECT" and left and not table.is_view:
                # tableoid tells the rewritten SQL whether an outer join found a row.
                left |= set(SYSTEM_COLUMNS if WHOLE in columns else ["tableoid"])
            if left:
                narrowed[privilege] = left
        return narrowed

    def _kept(self, table: Table) -> dict[str, set[str]]:
        """What the role holds once the REVOKEs have run."""
        kept: dict[str, set[str]] = {}
        for role in self._after:
            revoked = self._excess(table, [role]) if role in (self._role, PUBLIC) else []
            for privilege, columns in self._privileges.held(table.sql_name, [role]).items():
                if privilege not in revoked:
                    kept.setdefault(privilege, set()).update(columns)
        return kept

    def _will_read(self, table: Table, widen: bool) -> bool:
        if table.is_partition:
            return "SELECT" in self._kept(table)
        return "SELECT" in self._had(table) or (widen and "SELECT" in self._lacking(table))

    def _added(self, table: Table) -> dict[str, set[str]]:
        """The columns that a masked table has gained since the role had SELECT on all of it."""
        holder = self._masked.get(table.sql_name)
        had = self._had(table)
        if holder is None or not had.get("SELECT", set()) >= set(SYSTEM_COLUMNS):
            return {}
        added = set(holder.others) - had["SELECT"]
        updates_all = had.get("UPDATE", set()) >= set(holder.others) - added
        return dict.fromkeys(("SELECT", "UPDATE")[: 1 + updates_all], added) if added else {}

    def _with_excess(self, roles: set[str]) -> list[Table]:
        return [table for table in self._tables if self._excess(table, roles)]

    def _revokes(self, grantee: str) -> Iterator[str]:
        for table in self._tables:
            if excess := self._excess(table, [grantee]):
                yield f"REVOKE {', '.join(excess)} ON {table.sql_name} FROM {grantee};"

    def _schema_grants(self, widen: bool) -> Iterator[str]:
        """Also those with no table: Postgres silently skips the operators of a closed schema."""
        can_enter = self._privileges.can_enter
        opened = {table.sql_schema for table in self._tables if widen and self._is_listed(table)}
        for schema in self._privileges.schemas:
            is_due = schema in opened or can_enter(schema, self._before)
            if is_due and not can_enter(schema, self._after):
                yield f"GRANT USAGE ON SCHEMA {schema} TO {self._role};"

    def _grants(self, table: Table, widen: bool) -> Iterator[str]:
        """A partition has none of its parent's row policies or column limits, so it gets none."""
        if table.is_partition:
            return
        privileges, role = self._privileges, self._role
        new = self._lacking(table) if widen else []
        given = self._lost(table) | self._unmasked(table, {each: {WHOLE} for each in new})
        for each in (given, self._added(table) if widen else {}):
            if clauses := _clauses(each):
                yield f"GRANT {clauses} ON {table.sql_name} TO {role};"
        for sequence in table.sequences if "INSERT" in (*self._had(table), *new) else ():
            is_due = (widen and self._is_listed(table)) or privileges.can_advance(
                sequence, self._before
            )
            if is_due and not privileges.can_advance(sequence, self._after):
                yield f"GRANT USAGE ON SEQUENCE {sequence} TO {role};"

    def _is_listed(self, table: Table) -> bool:
        """Whether widening applies to it. A child is used through its parent."""
        return self._lists_tables and bool(self._permitted[table.sql_name]) and not table.has_parent

    def _had(self, table: Table) -> dict[str, set[str]]:
        """Of what the profile permits."""
        held = self._privileges.held(table.sql_name, self._before)
        permitted = self._permitted[table.sql_name] & held.keys()
        return self._unmasked(table, {each: held[each] for each in permitted})

    def _lost(self, table: Table) -> dict[str, set[str]]:
        """What the profile permits, and goes with the revoked memberships or a masked column."""
        kept = self._kept(table)
        return {
            privilege: lost
            for privilege, columns in self._had(table).items()
            if WHOLE not in (remaining := kept.get(privilege, set()))
            and (lost := columns - remaining)
        }

    def _lacking(self, table: Table) -> list[str]:
        """What `tables` lists, and the role holds on no column by any route."""
        if not self._is_listed(table):
            return []
        held = self._privileges.held(table.sql_name, self._ever)
        permitted = self._permitted[table.sql_name]
        return [each for each in ("SELECT", *WRITES) if each in permitted and each not in held]

    def _membership_notes(self) -> Iterator[str]:
        groups = self._memberships
        for group in self._too_wide:
            if group not in self._left:
                tables = self._with_excess(groups.reach(group))
                yield (
                    f"The membership of {group} stays, because {groups.bearing_on_rows(group)}. "
                    f"It gives more than the profile allows on {_some(tables) or 'every table'}. "
                    "Revoke that from the group, or give the agent a group of its own."
                )
        if self._left:
            yield (
                "A membership may also carry functions, SET ROLE and privileges in other "
                "databases, none of which is given back."
            )

    def _table_notes(self, script: Script, widen: bool) -> Iterator[str]:
        tables, role = self._tables, self._role
        if not widen and (lacking := [each for each in tables if self._lacking(each)]):
            yield (
                "The profile allows more than the role's privileges do on these, which only "
                f"--widen changes: {_some(lacking)}."
            )
        for table in () if widen else tables:
            if added := _clauses(self._added(table)):
                yield (
                    f"{table.sql_name} has masked columns, so a new column is unreadable until you "
                    f"add --widen, or run: GRANT {added} ON {table.sql_name} TO {role};"
                )
        if partitions := [each for each in tables if each.is_partition and self._lost(each)]:
            yield f"Use these partitions through their parents from now on: {_some(partitions)}."
        if owned := sum(table.owner == role for table in tables):
            yield (
                f"The role owns {owned} of the tables, and can grant itself anything on them. "
                "Unless it runs migrations, use REASSIGN OWNED, and run this command again."
            )
        if passed_on := [each for each in tables if self._has_other_grantor(each)]:
            yield (
                "A role other than the owner granted a privilege on these, and its REVOKE must be "
                f"run as that role: {_some(passed_on)}."
            )
        narrowed = self._with_excess(self._before)
        unread = {t.sql_name for t in narrowed if "SELECT" not in self._permitted[t.sql_name]}
        if needy := [t for t in tables if self._had(t) and unread.intersection(t.policies_read)]:
            yield (
                "The row policies of these read a table that the profile forbids, and fail once "
                f"the role cannot read it: {_some(needy)}."
            )
        firing = [t for t in tables if t.has_triggers and "INSERT" in self._permitted[t.sql_name]]
        if firing and (script.revokes or script.memberships or script.from_public):
            yield (
                "A trigger runs with the role's privileges, unless it is SECURITY DEFINER. See "
                f"that those on these tables need none that is revoked: {_some(firing)}."
            )

    def _has_other_grantor(self, table: Table) -> bool:
        grants = self._privileges.grants(table.sql_name, [self._role])
        excess = self._excess(table, [self._role])
        return any(each.grantor != table.owner and each.privilege in excess for each in grants)


def _permitted(profile: Profile, rules: NameRules, table: Table) -> set[str]:
    if not rules.permits_table(table.name, changed=False):
        return set()
    if "write" in profile.allow and rules.permits_table(table.name, changed=True):
        return {"SELECT", *WRITES, *["TRUNCATE"] * ("ddl" in profile.allow)}
    return {"SELECT"}


def _clauses(privileges: dict[str, set[str]]) -> str:
    return ", ".join(
        each if WHOLE in columns else f"{each} ({', '.join(sorted(columns))})"
        for each in _JUDGED
        if (columns := privileges.get(each))
    )


def _some(tables: list[Table]) -> str:
    more = f" and {len(tables) - MAX_NAMED} more" * (len(tables) > MAX_NAMED)
    return ", ".join(each.sql_name for each in tables[:MAX_NAMED]) + more
