"""The ledger's functions, as a session calls them inside the client's transaction.

Some of these raise an error where they could answer no. The server then skips what follows, so the
client's write or COMMIT can be sent right behind them, with no wait for the answer.
"""

from typing import Final

from pgguard.wire.errors import Error

_STOP_WORDS: Final = b"pgguard stops this transaction"
# Plain SQL cannot RAISE. concat() keeps the planner from trying the cast ahead of time.
STOP: Final = b"pg_catalog.concat('" + _STOP_WORDS + b"')::pg_catalog.int4"

_XID: Final = b"pg_catalog.pg_current_xact_id_if_assigned()"
TRANSACTION_ID: Final = b"SELECT " + _XID

_CLAIM: Final = b"pgguard.claim($1::pg_catalog.text, $2::pg_catalog.text)"
CLAIM: Final = b"SELECT status, receipt FROM " + _CLAIM
# The first row, with the receipt, is on its way when the second raises the error.
CLAIM_OR_STOP: Final = b"""
    SELECT status, receipt, %b, CASE WHEN is_second THEN %b END
    FROM %b, pg_catalog.unnest(CASE WHEN status OPERATOR(pg_catalog.=) 'claimed'
        THEN ARRAY[false] ELSE ARRAY[false, true] END) is_second""" % (_XID, STOP, _CLAIM)
CLAIM_DUPLICATE: Final = (
    b"SELECT status, receipt, " + _XID + b" FROM pgguard.claim_duplicate"
    b"($1::pg_catalog.text, $2::pg_catalog.float8, $3::pg_catalog.bool)"
)
SEAL_OR_STOP: Final = (
    b"SELECT %b WHERE NOT"
    b" pgguard.seal($1::pg_catalog.text, $2::pg_catalog.text, $3::pg_catalog.jsonb)" % STOP
)
STOP_IF_WRITTEN: Final = (
    b"SELECT %b WHERE pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL" % STOP
)

CLAIMED: Final = b"claimed"
KEY_REUSED: Final = b"key_reused"

# No such schema, function or table, or no right to use them.
MISSING_SQLSTATES: Final = ("3F000", "42883", "42P01", "42501")


def is_stop(error: Error) -> bool:
    return error.sqlstate == "22P02" and _STOP_WORDS in error.message
