"""The server's errors for a masked table, as they would be for the client's own text."""

from typing import Final

from pgguard.masking.wording import refusal_for
from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.session.context import Context
from pgguard.session.state.masks import Masks
from pgguard.session.state.queue import Definition, Description, Expected, Run
from pgguard.sql.facts import Kind, Statement
from pgguard.wire import errors
from pgguard.wire.errors import Error

_CONTEXT: Final = b"W"
_TABLE_CHANGED: Final = b"masked_table_changed"
_MAY_BE_OUTDATED: Final = ("42", "0A", "21")
_UNMASKABLE: Final = (
    "The statement needs a column that the role cannot read, in a place where pgguard puts no mask."
)


def ends_trial(s: Context, masks: Masks, head: Expected, error: Error) -> bool:
    """If so the client is not to see the error: its Query is rewritten anew."""
    if head is not masks.trial or s.request.failure is not None or not _is_outdated(head, error):
        return False
    masks.forget()
    masks.set_trial(None)
    return True


def translate(s: Context, masks: Masks, head: Expected, error: Error) -> Refusal | None:
    """Mends the error, or gives the refusal that it stands for."""
    statement = _statement_of(head)
    if statement is None:
        if isinstance(head, Description) and _miscounts(error):  # of what did parse before
            _call_stale(error)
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
    # Then its text was rewritten for an earlier Parse or PREPARE.
    is_executed = bool(statement.origin)
    is_prepared = is_executed or (isinstance(head, Definition) and head.names is s.portals)
    is_outdated = _misses_the_table(error) if is_prepared else _is_outdated(head, error)
    position = 0 if is_prepared else _original_position(head, error)
    if position > 0:
        error.set_field(errors.POSITION, b"%d" % position)
    elif position == 0:
        error.drop_field(errors.POSITION)
    if is_outdated or raised == _TABLE_CHANGED:
        _call_stale(error)
    return None


def _statement_of(head: Expected) -> Statement | None:
    if isinstance(head, Run):
        return head.current()
    return head.prepared.statement if isinstance(head, Definition) and head.prepared else None


def _original_position(head: Expected, error: Error) -> int:
    """0 in SQL that masking added, and -1 where there is nothing to translate."""
    position = error.field(errors.POSITION)
    rewritten = head.rewritten if isinstance(head, Run | Definition) else None
    if rewritten is None or not position.isdigit():
        return -1
    return rewritten.original_position(int(position))


def _miscounts(error: Error) -> bool:
    """From the test that the rewrite of `*` carries."""
    return error.field(errors.ROUTINE) == b"coerce_record_to_complex"


def _misses_the_table(error: Error) -> bool:
    """A column or a function is gone, or the count of columns differs."""
    return _miscounts(error) or error.sqlstate in ("42703", "42883")


def _is_outdated(head: Expected, error: Error) -> bool:
    """Only a failure to parse has a position, so nothing has run."""
    return _misses_the_table(error) and _original_position(head, error) == 0


def _call_stale(error: Error) -> None:
    """Postgres's own error for an outdated prepared statement, on which drivers prepare anew."""
    for code in (errors.DETAIL, errors.POSITION, errors.CONSTRAINT, _CONTEXT, b"H"):
        error.drop_field(code)
    error.set_field(errors.SQLSTATE, b"0A000")
    error.set_field(errors.MESSAGE, b"cached plan must not change result type")
    error.set_field(errors.ROUTINE, b"RevalidateCachedQuery")
