"""The refusals of transaction discipline, written for a model that sees nothing else."""

from typing import Final

from pgguard.policy.decide.refusal import Refusal, Rule
from pgguard.policy.file.values import format_size
from pgguard.sql.facts import Problem, Statement

KEY_EXAMPLE: Final = "/* pgguard key='a-unique-name-for-this-work' */"
RESEND: Final = "Send the whole unit again from its BEGIN."

# This comes first: a COMMIT in the text would end a tool's transaction, or its batch, part way.
_OWN_TRANSACTION: Final = (
    "If your tool has a transaction option, run the whole change in one such transaction, and add "
    "no BEGIN or COMMIT."
)
_AS_ONE_STATEMENT: Final = (
    f"make the whole change one statement (WITH can join several writes) and put {KEY_EXAMPLE} "
    "before it"
)
ONE_STATEMENT_A_CALL: Final = (
    "this call can hold only one statement, so send reads one by one, and run writes in your "
    f"tool's own transaction; if it has none, {_AS_ONE_STATEMENT}"
)


def _in_transaction(require_key: bool) -> str:
    advice = (
        f"{_OWN_TRANSACTION} Otherwise send the whole change in one call, between one BEGIN and "
        "one COMMIT: BEGIN; <statements>; COMMIT;"
    )
    return (
        f"{advice} Either way, put {KEY_EXAMPLE} before its first write." if require_key else advice
    )


def _as_unit(require_key: bool) -> str:
    advice = _in_transaction(require_key)
    return f"{advice} If a call can hold only one statement, {_AS_ONE_STATEMENT}."


def write_outside_transaction(statement: Statement, require_key: bool) -> Refusal:
    return Refusal(
        Rule.WRITE_OUTSIDE_TRANSACTION,
        f"This {statement.command} was sent outside a transaction, where it would commit alone "
        "even if a later step failed.",
        _as_unit(require_key),
    )


def hidden_write(read_only: bool, require_key: bool) -> Refusal:
    """What looked like a read, and was run read-only, tried to write."""
    tried = "This query tried to write, through a function or a row lock,"
    if read_only:
        return Refusal(
            Rule.NOT_ALLOWED,
            f"{tried} and this login is read-only.",
            "Do not retry it. Send only queries that read, and report that the change needs "
            "another login.",
        )
    return Refusal(
        Rule.WRITE_OUTSIDE_TRANSACTION, f"{tried} outside a transaction.", _as_unit(require_key)
    )


def multi_statement_write(require_key: bool) -> Refusal:
    return Refusal(
        Rule.MULTI_STATEMENT_WRITE,
        "This request holds more than one statement that could write, outside BEGIN and COMMIT.",
        _as_unit(require_key),
    )


def needs_block(statement: Statement) -> Refusal:
    return Refusal(
        Rule.WRITE_OUTSIDE_TRANSACTION,
        f"This {statement.command} works only inside a transaction, and none is open.",
        _in_transaction(False),
    )


def commits_in_wrapper(keys: list[str]) -> str:
    return (
        "it cannot COMMIT or ROLLBACK inside, because pgguard wraps it in a transaction of its own "
        f"for the sake of {', '.join(keys)}; it needs a login whose profile does without that"
    )


def setting_before_begin() -> Refusal:
    return Refusal(
        Rule.WRITE_OUTSIDE_TRANSACTION,
        "This request makes a local setting before BEGIN, where the setting would be lost.",
        f"{_OWN_TRANSACTION} Otherwise send BEGIN first, then the setting and the other "
        "statements, then COMMIT.",
    )


def phantom_transaction() -> Refusal:
    return Refusal(
        Rule.PHANTOM_TRANSACTION,
        "Your tool wraps each call in its own BEGIN and COMMIT, so your BEGIN opened nothing: "
        "this call would have committed at once, and each later call alone.",
        "Send all the statements of the change together in one call, with no BEGIN or COMMIT: "
        "your tool commits them as one. To keep nothing, end that call with ROLLBACK.",
    )


def fenced(command: str) -> Refusal:
    return Refusal(
        Rule.TRANSACTION_FAILED,
        f"An earlier statement of this transaction failed, so this {command} cannot be part of it.",
        RESEND,
    )


def fenced_read(scoped: bool) -> Refusal:
    reason = ", and a role or setting that it relied on may be gone" if scoped else ""
    return Refusal(
        Rule.TRANSACTION_FAILED,
        f"An earlier statement of this transaction failed{reason}, so this read was not run.",
        "Send the whole unit again from its BEGIN, with any SET that it made.",
    )


def nothing_committed() -> Refusal:
    return Refusal(
        Rule.NOTHING_COMMITTED,
        "COMMIT did not commit, because an earlier statement of this transaction failed.",
        "Correct that statement and send the whole unit again from its BEGIN.",
    )


def unreadable(problem: Problem) -> Refusal:
    detail = problem.detail.rstrip(".")
    if problem.too_large:
        return Refusal(
            Rule.TOO_LARGE,
            f"This SQL is too large to check, so none of it ran: {detail}.",
            "Send it as smaller statements in one transaction, or pass bulk data with COPY or "
            "as parameters.",
        )
    return Refusal(
        Rule.UNPARSABLE,
        f"This SQL could not be read, so none of it ran: {detail}.",
        "Correct it and send the whole unit again.",
        position=problem.position,
    )


def dialect_in_doubt() -> Refusal:
    return Refusal(
        Rule.UNPARSABLE,
        "This request changes client_encoding or standard_conforming_strings, and then sends text "
        "whose meaning depends on it.",
        "Send the setting as a request of its own, and then the rest.",
    )


def too_many(things: str, limit: int, remedy: str) -> Refusal:
    return Refusal(
        Rule.TOO_LARGE, f"This session has reached its limit of {limit} {things}.", remedy
    )


def bad_key(problem: str) -> Refusal:
    return Refusal(
        Rule.KEY_REQUIRED,
        f"The key cannot be used: {problem.rstrip('.')}.",
        "Send the whole unit again with one key for all of it, before its first write: "
        f"{KEY_EXAMPLE} <statement>",
    )


def nothing_to_apply() -> Refusal:
    return Refusal(
        Rule.NOT_ALLOWED,
        "This profile never asks for approval, so it cannot hold work to what was approved.",
        "Apply the request through a proxy with the policy that held it.",
    )


def proxys_own_call() -> Refusal:
    return Refusal(
        Rule.NOT_ALLOWED,
        "Only pgguard itself calls pgguard.claim_request.",
        "SELECT * FROM pgguard.approval('<id>') gives the status of a request.",
    )


def key_on_standalone(statement: Statement) -> Refusal:
    return Refusal(
        Rule.KEY_REQUIRED,
        f"{statement.command} cannot run in a transaction, so a key cannot make it happen once.",
        "Send it alone and without a key, using IF NOT EXISTS or the like where it has one.",
    )


def two_phase() -> Refusal:
    return Refusal(
        Rule.NOT_ALLOWED,
        "Two-phase commit would bypass the checks, limits or keys that apply at COMMIT.",
        "Send the work between BEGIN and an ordinary COMMIT.",
    )


def key_required() -> Refusal:
    return Refusal(
        Rule.KEY_REQUIRED,
        "Every writing transaction of this login needs a key, so that no retry applies it twice.",
        f"Send the whole unit again with {KEY_EXAMPLE} before its first write, and use the same "
        "key for any retry.",
    )


def too_many_rows_returned(limit: int) -> Refusal:
    return Refusal(
        Rule.TOO_MANY_ROWS,
        f"This statement returns more than the {limit} rows allowed, so its result is incomplete "
        "and must not be used.",
        f"Send it again with a narrower WHERE, an aggregate, or LIMIT {limit}.",
    )


def too_many_bytes_returned(limit: int) -> Refusal:
    return Refusal(
        Rule.TOO_LARGE,
        f"This statement returns more than the {format_size(limit)} allowed, so its result is "
        "incomplete and must not be used.",
        "Send it again for fewer rows or columns, or cut long values short with left().",
    )


def through_temporary_view() -> Refusal:
    return Refusal(
        Rule.NOT_ALLOWED,
        "The policy limits which tables may be written, and a temporary view could lead to any.",
        "Write to the table itself, in a statement of its own.",
        key="write_tables",
    )


def timeout(what: str, seconds: float, advice: str) -> Refusal:
    return Refusal(Rule.TIMEOUT, f"{what} for longer than the {seconds:g}s allowed.", advice)


def count_of(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def unverifiable(cause: str) -> Refusal:
    return Refusal(
        Rule.CHECK_FAILED,
        f"What this transaction changed cannot be verified, because {cause}.",
        "If you brought that about, send the unit again without it; "
        "otherwise stop and tell an operator.",
    )


def held_cursor() -> Refusal:
    return Refusal(
        Rule.NOT_ALLOWED,
        "A cursor WITH HOLD runs during COMMIT, after the policy's checks, and this one may write.",
        "Declare the cursor without WITH HOLD, inside BEGIN and COMMIT.",
    )


def first_few(phrases: list[str]) -> str:
    more = f", and {len(phrases) - 3:,} more" if len(phrases) > 3 else ""
    return ", ".join(phrases[:3]) + more


def destructive(losses: list[str]) -> Refusal:
    return Refusal(
        Rule.DESTRUCTIVE,
        f"The policy forbids destructive work, and this would {first_few(losses)}.",
        "If only some rows are meant, select them with a WHERE. Otherwise stop and tell the user; "
        "do not look for a way round.",
    )


def irreversible(loss: str) -> Refusal:
    return Refusal(
        Rule.IRREVERSIBLE,
        f"The policy forbids work that cannot be taken back, and this would {loss}.",
        "Stop and tell the user; do not look for a way round.",
    )


def destructive_standalone(statement: Statement) -> Refusal:
    return Refusal(
        Rule.DESTRUCTIVE,
        f"This statement {statement.destroys}, which is destructive. It cannot run in a "
        "transaction, so it cannot be approved either.",
        "Stop and tell the user, who must run it by hand.",
    )


def audit_unavailable() -> Refusal:
    return Refusal(
        Rule.AUDIT_UNAVAILABLE,
        "pgguard cannot write its audit log, and allows no writes until it can.",
        "Tell an operator, and send the whole unit again later. Reads still work.",
    )


def stops_recording() -> Refusal:
    return Refusal(
        Rule.NOT_ALLOWED,
        "This statement would switch the journal off, and the policy has every write recorded.",
        "Leave the pgguard.journal settings alone, and send RESET ALL only between transactions.",
    )
