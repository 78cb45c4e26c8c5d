"""The approval functions, as a session calls them: as the agent's role, with text parameters."""

from typing import Final

# At COMMIT, inside the client's transaction, after everything else that could refuse it.
#   $1 Work.digest()      $2 {"public.t": {"update": 5}}   $3 ["drops table public.t"]
#   $4 whether the policy wants approval   $5 the hourly limit, or NULL
#   $6 whether the transaction claimed a key   $7 the receipt's id
ASK: Final = (
    b"SELECT answer, id, detail FROM pgguard.ask_approval($1::pg_catalog.text,"
    b" $2::pg_catalog.jsonb, $3::pg_catalog.jsonb, $4::pg_catalog.bool, $5::pg_catalog.int8,"
    b" $6::pg_catalog.bool, $7::pg_catalog.text)"
)

# Go ahead.
FREE: Final = b"free"  # counted towards the hour, if there is a limit
FREE_THEN_SETTLE: Final = b"free_then_settle"  # the same, and run SETTLE after the commit
APPROVED: Final = b"approved"  # this transaction has used up the approval `id`
# Roll back, and run REQUEST.
WANTED: Final = b"wanted"  # the policy wants approval
HOURLY: Final = b"hourly"  # `detail` is the rows that the past hour already holds
PENDING: Final = b"pending"  # the request `id` is waiting
EXCEEDED: Final = b"exceeded"  # `detail` says how the work goes beyond the approval `id`
# Roll back.
DENIED: Final = b"denied"  # `detail` is the note, if any
APPLIED: Final = b"applied"  # `detail` is the receipt's id, if this snapshot can see it

# Opens the transaction of its own that REQUEST or SETTLE needs.
BEGIN: Final = b"BEGIN ISOLATION LEVEL READ COMMITTED, READ WRITE"

# Stores a request, or finds the one that this work has. Its status is PENDING, or else the
# APPROVED, DENIED or APPLIED that it has reached since ASK.
#   $1 Work.text()   $2 Work.ignored()   $3 ["a reason"]   $4, $5 as ASK's $2, $3
#   $6 the answer to journal_calls.SAMPLE, or NULL   $7 seconds until it expires   $8 as ASK's $6
REQUEST: Final = (
    b"SELECT id, status, is_new, note FROM pgguard.request_approval($1::pg_catalog.text,"
    b" $2::pg_catalog.text, $3::pg_catalog.jsonb, $4::pg_catalog.jsonb, $5::pg_catalog.jsonb,"
    b" $6::pg_catalog.jsonb, $7::pg_catalog.float8, $8::pg_catalog.bool)"
)

# Lets SERIALIZABLE transactions see what this role's earlier ones counted. Reading it where those
# wrote it would make them abort one another. A missed call is made up for by the next.
SETTLE: Final = b"SELECT pgguard.settle_tally()"

# For that transaction. A session waits for it, and no timer of its own runs meanwhile.
PATIENCE: Final = b"SET LOCAL statement_timeout = '30s'"
# For SETTLE, which the next one makes up for.
NOT_DURABLY: Final = b"SET LOCAL synchronous_commit = off"

IS_INSTALLED: Final = (
    b"SELECT FROM pg_catalog.pg_proc WHERE proname OPERATOR(pg_catalog.=) 'ask_approval'"
)
