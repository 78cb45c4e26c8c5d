"""The server's errors for a masked table, as they would be for the client's own text."""

from typing import Final

from pgguard.masking.wording import refusal_for
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.session.context import Context
from pgguard.session.state.masks import Masks
from pgguard.session.state.queue import Definition, Expected, Run
from pgguard.sql.facts import Kind, Statement
from pgguard.wire import errors
from pgguard.wire.errors import Error

_CONTEXT: Final = b"W"
_TABLE_CHANGED: Final = b"masked_table_changed"
# What a prepared statement meets when its rewrite no longer fits the table.
_OUTDATED: Final = ("42703", "42846", "42883")
_MAY_BE_OUTDATED: Final = ("42", "0A", "21")
_UNMASKABLE: Final = (
    "The statement needs a column that the role cannot read, in a place where pgguard puts no mask."
)


def translate(s: Context, masks: Masks, head: Expected, error: Error) -> Refusal | None:
    """Mends the error, or gives the refusal that it stands for."""
    statement = _statement_of(head)
    if statement is None:
        return None
    tables = masks.masked_among((statement.body or statement).tables)
    is_concerned = masks.concerns(statement)
    raised = error.fields.get(errors.CONSTRAINT)
    if error.sqlstate.startswith(_MAY_BE_OUTDATED):
        masks.forget()
    if raised == Rule.MASKED_COLUMN.value.encode():
        return refusal_for(s.dialect.decode(error.message), tables)
    if not is_concerned:
        return None
    if masks.copy is not None and masks.copy.has_seen_a_mask:
        return refusal_for("The COPY data holds a mask, and a mask is never stored.", tables)
    if error.fields.get(errors.ROUTINE) == b"aclcheck_error" and _CONTEXT not in error.fields:
        named = s.dialect.decode(error.message).split()[-1]
        is_read = statement.kind is Kind.READ and not statement.locks_rows
        if is_read and (denied := [each for each in tables if each.name == named]):
            return refusal_for(_UNMASKABLE, denied)
    _restore_position(head, error)
    is_bind = isinstance(head, Definition) and head.names is s.portals
    if is_bind:
        error.drop_field(errors.POSITION)  # it is one in the rewritten text of an earlier Parse
    if raised == _TABLE_CHANGED or (is_bind and error.sqlstate in _OUTDATED):
        _call_stale(error)
    return None


def _statement_of(head: Expected) -> Statement | None:
    if isinstance(head, Run):
        return head.current()
    return head.prepared.statement if isinstance(head, Definition) and head.prepared else None


def _restore_position(head: Expected, error: Error) -> None:
    position = error.fields.get(errors.POSITION, b"")
    rewritten = head.rewritten if isinstance(head, Run | Definition) else None
    if rewritten is not None and position.isdigit():
        error.set_field(errors.POSITION, b"%d" % rewritten.original_position(int(position)))


def _call_stale(error: Error) -> None:
    """Postgres's own error for an outdated prepared statement, on which drivers prepare anew."""
    for code in (errors.DETAIL, errors.CONSTRAINT, _CONTEXT, b"H"):
        error.drop_field(code)
    error.set_field(errors.SQLSTATE, b"0A000")
    error.set_field(errors.MESSAGE, b"cached plan must not change result type")
    error.set_field(errors.ROUTINE, b"RevalidateCachedQuery")
