"""Gives the text that is sent for a statement that may use a masked table.

A session keeps what it has learnt of each table. It asks again before any refusal, and before a
rewrite that a new column would change. What is outdated in another way fails on the server.
"""

from collections.abc import Generator
from typing import Final

from pgguard.masking import catalog
from pgguard.masking.wording import refusal_for
from pgguard.policy.decide.block import Phase
from pgguard.session.context import Context
from pgguard.session.state.flow import Steps
from pgguard.session.state.internal import InternalQuery
from pgguard.session.state.masks import Masks
from pgguard.session.state.queue import Run
from pgguard.session.transaction import abort
from pgguard.session.transaction.waiting import settle
from pgguard.sql.facts import Kind, Name, Statement
from pgguard.sql.masking.rewriter import rewrite
from pgguard.sql.masking.rewritten import Rewrite, Rewritten
from pgguard.sql.masking.tables import MaskedError
from pgguard.wire import tags
from pgguard.wire.frames import frame

MAX_TABLES: Final = 1000


def concerns(s: Context, statement: Statement) -> bool:
    return s.masks is not None and s.masks.concerns(statement)


def mask(
    s: Context, statement: Statement, text: bytes, before: bytes, on_trial: bool
) -> Generator[None, None, Rewritten | None]:
    """Once the server is in the statement's transaction. None if the text can go as it is.

    `before` is what precedes it in its Query. `on_trial` promises a call of `see_through`.
    """
    masks = s.masks
    if masks is None or s.block.phase is Phase.FAILED:
        return None
    names = (statement.body or statement).tables
    utf8 = text if s.dialect.codec == "utf-8" else s.dialect.decode(text).encode()
    try:
        if len(names) > MAX_TABLES:
            raise MaskedError(f"It names more than {MAX_TABLES:,} tables, and one may be masked.")
        done = yield from _rewrite_for_now(s, masks, names, utf8, on_trial)
    except MaskedError as error:
        ahead = len(s.dialect.decode(before)) + len(utf8[: error.offset].decode())
        tables = [error.table] if error.table else masks.masked_among(names)
        refusal = refusal_for(error.happened, tables, 0 if error.offset < 0 else ahead + 1)
    else:
        return Rewritten(utf8, done) if done is not None and done.pieces else None
    yield from abort.refuse(s, refusal, statement)
    return None


def text_of(s: Context, rewritten: Rewritten) -> bytes:
    utf8 = rewritten.text()
    return utf8 if s.dialect.codec == "utf-8" else s.dialect.encode(utf8.decode())


def can_be_tried(s: Context, statement: Statement) -> bool:
    """Whether a Query that holds only this statement loses nothing by failing to parse."""
    is_read = statement.kind is Kind.READ and statement.plain
    return is_read and s.block.is_autocommit() and s.server.is_synced() and not s.rules.pins


def see_through(s: Context, statement: Statement, text: bytes, run: Run) -> Steps:
    """Sends the Query again, unseen, if a migration has outdated its rewrite."""
    masks = s.masks
    assert masks is not None
    masks.set_trial(run)
    try:
        yield from settle(s)
    finally:
        is_outdated = masks.trial is None
        masks.set_trial(None)
    if is_outdated:
        rewritten = yield from mask(s, statement, text, b"", False)
        run.locate(text, 0, rewritten)
        sent = text if rewritten is None else text_of(s, rewritten)
        s.server.send_query(frame(tags.QUERY, sent + b"\0"), run)


def _rewrite_for_now(
    s: Context, masks: Masks, names: tuple[Name, ...], utf8: bytes, on_trial: bool
) -> Generator[None, None, Rewrite | None]:
    attempt = s.transaction.attempt.number
    if masks.trusts(names) or (masks.knows(names) and (yield from _confirm(s, masks, names))):
        try:
            done = _rewrite(s, masks, names, utf8)
        except MaskedError:
            pass  # a grant or a migration may have cured it
        else:
            if done is not None and not done.needs_fresh_tables:
                return done
            if done is not None and on_trial and done.counts_columns and len(names) == 1:
                return done
            # The transaction's first use of a table has locked it against migrations.
            is_locked = s.block.phase is Phase.OPEN and masks.confirmed_in(names, attempt)
            if is_locked or (yield from _confirm(s, masks, names)):
                return done
    stamps, described = _query(catalog.stamp_query(names)), _query(catalog.describe_query(names))
    yield from _ask(s, [stamps, described])
    description = catalog.read_description(described.value())
    masks.learn(names, stamps.row(len(names)), catalog.tables_of(description, masks.patterns))
    masks.confirm(names, stamps.row(len(names)), attempt)
    return _rewrite(s, masks, names, utf8)


def _rewrite(s: Context, masks: Masks, names: tuple[Name, ...], utf8: bytes) -> Rewrite | None:
    done = masks.rewrites.get(utf8)
    if done is None and masks.masked_among(names):
        done = rewrite(utf8, masks.tables, s.dialect.current.version)
        masks.rewrites.put(done)
    return done


def _confirm(s: Context, masks: Masks, names: tuple[Name, ...]) -> Generator[None, None, bool]:
    stamps = _query(catalog.stamp_query(names))
    yield from _ask(s, [stamps])
    return masks.confirm(names, stamps.row(len(names)), s.transaction.attempt.number)


def _query(sql: str) -> InternalQuery:
    return InternalQuery(sql.encode())


def _ask(s: Context, queries: list[InternalQuery]) -> Steps:
    """Outside a transaction, it must leave no implicit one for the client's Query to join."""
    server = s.server
    is_first = s.block.is_autocommit() and s.transaction.attempt.statement_count == 0
    syncs = s.block.is_autocommit() and server.is_synced()
    if is_first and not syncs:
        yield from settle(s)
        # A Sync would give a pooled server away. A COMMIT would end local pins, and portals.
        if not (s.transaction.is_pinned or s.portals.any_unstarted()):
            queries = [_query("BEGIN"), *queries, _query("COMMIT")]
    for each in queries:
        server.send_internal(each)
    if syncs:
        server.send_sync()
    yield from settle(s)
