"""The ledger's functions, as a session calls them inside the client's transaction."""

from typing import Final

CLAIM: Final = (
    b"SELECT status, receipt FROM pgguard.claim($1::pg_catalog.text, $2::pg_catalog.text)"
)
CLAIM_DUPLICATE: Final = (
    b"SELECT status, receipt FROM pgguard.claim_duplicate"
    b"($1::pg_catalog.text, $2::pg_catalog.float8, $3::pg_catalog.bool)"
)
SEAL: Final = b"SELECT pgguard.seal($1::pg_catalog.text, $2::pg_catalog.text, $3::pg_catalog.jsonb)"

CLAIMED: Final = b"claimed"
KEY_REUSED: Final = b"key_reused"

# No such schema, function or table, or no right to use them.
MISSING_SQLSTATES: Final = ("3F000", "42883", "42P01", "42501")
