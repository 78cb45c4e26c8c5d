"""Takes back one statement: makes its objects again, in phases, and puts their data in between."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import groupby, islice
from typing import Final

import msgspec
import psycopg
from psycopg import errors, sql

from pgguard.restore import rows
from pgguard.restore.columns import Columns
from pgguard.restore.model import Definition, RestoreError, Result, Step, counted
from pgguard.restore.owners import Owners

# As in schema/functions/restore_definitions.sql.
_DATA: Final = 40
_FOREIGN_KEYS: Final = 80
_REQUIRED_PHASES: Final = (30, 70, 94)  # a table, its place among partitions, and its protection
_BATCH: Final = 50  # objects
_TAKEN: Final = ("42P06", "42P07", "42701", "42710", "42723")
_MISSING: Final = ("3F000", "42P01", "42703", "42704", "42830", "42883", "55000")
_PARTS: Final = ("default value", "table column", "position of sequence", "publication relation")
# These often belong to an administrator, and no restore waits for one.
_OF_OTHERS: Final = ("publication relation", "default acl")
DEPENDANTS: Final = sql.SQL("""
    SELECT pgguard.kept_definitions(jsonb_agg(jsonb_build_object(
        'class', 'pg_class'::regclass::int8, 'oid', attrelid::int8, 'column', attnum,
        'verb', 'retype', 'descends', true, 'even_if_new', true)), false, '{{}}')::text
    FROM unnest({}::text[], {}::text[]) AS retyped (host, name)
    JOIN pg_attribute ON attrelid = host::regclass AND quote_ident(attname) = name
""")


@dataclass
class _Making:
    """An object, and the statements that it still lacks."""

    definition: Definition
    is_required: bool  # or else the restore goes on without it
    pending: list[tuple[int, str]] = field(default_factory=list)
    exists: bool = False
    obstacle: psycopg.Error | None = None  # of its next statement, which may yet succeed


class Rebuilding:
    def __init__(self, owners: Owners, step: Step, result: Result) -> None:
        self._owners = owners
        self._step = step
        self._result = result
        self._copies = [copy for copy in step.copies if copy.why_lost is None]
        self._abandoned: set[str] = set()  # relations that do not return, and so nor their parts
        self._makings: list[_Making] = []

    def run(self) -> None:
        step, copies = self._step, self._copies
        lost = {copy.name for copy in step.copies if copy.why_lost is not None}
        for copy in step.copies:
            if copy.why_lost is not None:
                what = f"the {'columns' if copy.loses == 'columns' else 'rows'} of {copy.name}"
                self._result.left_out.append(f"{what}: {copy.why_lost}")
        self._abandoned |= lost
        reshaped = [copy for copy in copies if copy.loses == "columns"]
        if any(copy.loses == "columns" and copy.name in lost for copy in step.copies):
            # A column cannot return to only some of a table's partitions.
            self._abandoned |= {copy.name for copy in reshaped}
            reshaped = []
        columns = Columns(self._owners, step, reshaped, self._result)
        for definition in step.objects:
            self._plan(definition, False)
        self._clear_dependants(columns)
        self._makings.sort(key=lambda each: -each.definition.depth)

        tables = [each for each in self._makings if each.definition.kind == "table"]
        self._work(lambda phase: phase < _DATA)
        if any(not each.exists for each in tables):
            # One may need the row type of a view.
            self._work(lambda phase: phase < _DATA or phase == 85)
        self._give_up(lambda phase: phase == 30)
        self._fill()
        columns.restore()
        self._work(lambda phase: True)
        # A function's body may rely on the path under which it was used.
        self._work(lambda phase: True, step.search_path)
        while any(each.pending for each in self._makings):
            self._give_up(lambda phase: True)
            self._work(lambda phase: True, step.search_path)

    def _plan(self, definition: Definition, is_required: bool) -> None:
        if definition.host in self._abandoned:
            return
        is_table = definition.kind == "table"
        if definition.is_labelled:
            self._result.left_out.append(f"the security label of {definition}: it was not kept")
        if not definition.statements and not definition.kind.endswith("column"):
            if is_required:
                raise RestoreError("conflict", f"{definition} depends on a retyped column")
            self._result.left_out.append(f"{definition}: pgguard keeps no such definition")
        elif definition.owner is None or not (is_table or self._owners.exists(definition.owner)):
            self._result.left_out.append(f"{definition}: its owner is gone")
        else:
            if definition.kind not in _OF_OTHERS:
                self._owners.require(definition.owner, definition)
            if definition.kind == "sequence" and "setval(" not in str(definition.statements):
                self._result.left_out.append(f"the position of {definition}: it was not readable")
            exists = definition.kind.endswith("column")
            first = 0 if exists else definition.statements[0][0]  # which creates it
            phased = [(max(phase, first), text) for phase, text in definition.statements]
            pending = sorted(phased, key=lambda each: each[0])
            self._makings.append(_Making(definition, is_required, pending, exists))

    def _clear_dependants(self, columns: Columns) -> None:
        """Postgres retypes no column that a view uses. What was there before returns as it was."""
        retyped = [(copy.name, column.name) for copy, column in columns.retyped()]
        if not retyped:
            return
        asked = DEPENDANTS.format(*map(list, zip(*retyped, strict=True))).as_string()
        found = self._owners.run(columns.owner_of[retyped[0][0]], asked, gives=True)
        today = msgspec.json.decode(found, type=list[Definition])
        for each in today:
            if each.removal is None and each.kind != "publication relation":
                raise RestoreError("conflict", f"{each} depends on a retyped column. Drop it first")
        today = [each for each in today if each.removal is not None]
        former = {str(each.definition): each for each in self._makings}
        for each in today:
            if str(each) in former:
                former[str(each)].is_required = True
            else:
                self._plan(each, each.kind != "default value")
        for each in sorted(today, key=lambda each: (each.depth, each.kind != "table constraint")):
            self._owners.require(each.owner or "", each)
            try:
                self._owners.run(each.owner or "", each.removal or "")
            except errors.UndefinedTable:
                continue  # it went with its view

    def _fill(self) -> None:
        whole = [copy for copy in self._copies if copy.loses != "columns" and copy.kind == "r"]
        filled = [copy for copy in whole if not copy.was_emptied]
        if filled:
            try:
                rows.insert(self._owners, self._step, filled)
            except psycopg.IntegrityError as error:
                raise RestoreError(
                    "conflict", f"the kept rows conflict with today's: {_cause(error)}"
                ) from error
        for copy in filled:
            count = counted(int((copy.counts or {}).get("0", 0)), "row")
            is_table = copy.loses == "table"
            self._result.data.append(
                f"table {copy.name}, with {count}" if is_table else f"{count} of {copy.name}"
            )

    def _work(self, is_due: Callable[[int], bool], path: list[str] | None = None) -> None:
        """Runs what it can, phase by phase, until nothing more succeeds."""
        has_progressed = True
        while has_progressed:
            has_progressed = False
            phases = sorted({phase for each in self._makings for phase, _ in each.pending})
            for phase in filter(is_due, phases):
                has_progressed |= self._try_together(phase)
                for making in self._makings:
                    while making.pending and making.pending[0][0] == phase:
                        if not self._try(making, path or []):
                            break
                        has_progressed = True

    def _try_together(self, phase: int) -> bool:
        """Confining a statement costs more than running it, so an owner's go in batches first."""
        due = [
            each
            for each in self._makings
            if each.pending and each.pending[0][0] == phase and each.obstacle is None
            if each.definition.host not in self._abandoned
        ]
        has_progressed = False
        for owner, group in groupby(due, lambda each: each.definition.owner or ""):
            while batch := list(islice(group, _BATCH)):
                texts = [text for each in batch for at, text in each.pending if at == phase]
                needs = list(
                    dict.fromkeys(need for each in batch for need in each.definition.needs)
                )
                try:
                    self._owners.run(owner, ";\n".join(texts), needs)
                except psycopg.Error as error:
                    if _is_fatal(error):
                        raise
                    continue
                has_progressed = True
                for making in batch:
                    making.pending = [each for each in making.pending if each[0] != phase]
                    self._note_made(making)
        return has_progressed

    def _note_made(self, making: _Making) -> None:
        definition = making.definition
        if not making.exists and definition.kind not in ("table", *_PARTS):
            refreshed = ", refreshed" * (definition.kind == "materialized view")
            self._result.objects.append(f"{definition}{refreshed}")
        making.exists = True

    def _try(self, making: _Making, path: list[str]) -> bool:
        """False if its next statement has to wait for something else."""
        definition = making.definition
        if definition.host in self._abandoned:
            making.pending = []
            return True
        phase, statement = making.pending[0]
        try:
            self._owners.run(definition.owner or "", statement, definition.needs, path=path)
        except psycopg.Error as error:
            if _is_fatal(error):
                raise
            making.obstacle = error
            if error.sqlstate in _MISSING:
                return False
            if phase == _FOREIGN_KEYS and isinstance(error, errors.ForeignKeyViolation):
                making.pending[0] = (phase, f"{statement} NOT VALID")
                self._result.left_out.append(f"the validation of {definition}: {_cause(error)}")
            else:
                self._fail(making)
            return True
        making.pending.pop(0)
        self._note_made(making)
        return True

    def _give_up(self, is_due: Callable[[int], bool]) -> None:
        """On the earliest statements that still wait, since others may be waiting for them."""
        waiting = [each for each in self._makings if each.pending and is_due(each.pending[0][0])]
        earliest = min([each.pending[0][0] for each in waiting], default=0)
        for making in waiting:
            if making.pending[0][0] == earliest:
                self._fail(making)

    def _fail(self, making: _Making) -> None:
        definition, error = making.definition, making.obstacle
        assert error is not None
        phase, statement = making.pending.pop(0)
        has_data = bool(self._copies)
        if error.sqlstate in _TAKEN and not making.exists:
            if definition.kind in ("schema", "extension"):
                making.pending = []  # the one that is there will do
                return
            if has_data and definition.kind not in _PARTS:
                raise RestoreError(
                    "name_taken",
                    f"the name of {definition} has been taken since ({_cause(error)}). Rename or"
                    " drop the new one first",
                )
        is_denied = isinstance(error, errors.InsufficientPrivilege)
        if is_denied and has_data and definition.kind not in _OF_OTHERS:
            raise RestoreError(
                "privilege",
                f'the role "{definition.owner}" cannot make {definition} again: {_cause(error)}',
            )
        if phase in _REQUIRED_PHASES or (making.is_required and not making.exists):
            rule = " A table returns with its row security, or not at all" * (phase == 94)
            raise RestoreError("conflict", f"{definition} cannot return: {_cause(error)}.{rule}")
        if making.exists:
            self._result.left_out.append(f"{statement}: {_cause(error)}")
            return
        making.pending = []
        self._result.left_out.append(f"{definition}: {_cause(error)}")
        if definition.kind in ("view", "materialized view"):
            self._abandoned.add(definition.host or "")


def _is_fatal(error: psycopg.Error) -> bool:
    """It tells of the connection, a lock or the server, and not of the statement."""
    return (error.sqlstate or "08").startswith(("08", "40", "53", "55P03", "57", "58"))


def _cause(error: psycopg.Error) -> str:
    parts = [error.diag.message_primary or str(error), error.diag.message_detail]
    return ". ".join(part.rstrip(".") for part in parts if part)
