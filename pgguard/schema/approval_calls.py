"""The approval functions, as a session calls them: as the agent's role, with text parameters."""

from typing import Final

# At COMMIT, inside the client's transaction, after everything else that could refuse it.
#   $1 StoredWork.digest()   $2 {"public.t": {"update": 5}}   $3 ["drop table public.t"]; all three
#   are NULL if the role has no request   $4 whether the policy wants approval   $5 the hourly
#   limit, or NULL   $6 the rows that count towards it   $7 whether this is other work than a used
#   approval's   $8 the receipt's id
ASK: Final = b"SELECT * FROM pgguard.ask_approval($1, $2, $3, $4, $5, $6, $7, $8)"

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
# With APPLIED, the last column has that work's holder in the journal, or this.
UNDONE: Final = b"undone"

# Stores a request, or finds the one that this work has. Its status is PENDING, or else the
# APPROVED, DENIED or APPLIED that it has reached since ASK.
#   $1 StoredWork.text()   $2 its ignored()   $3 ["a reason"]   $4, $5 as ASK's $2, $3
#   $6 the answer to calls.SAMPLE, or NULL   $7 seconds until it expires   $8 as ASK's $7
#   $9 the account of losses: a list of `policy.commit.losses.Item`
REQUEST: Final = (
    b"SELECT id, status, is_new, note FROM pgguard.request_approval($1::pg_catalog.text,"
    b" $2::pg_catalog.text, $3::pg_catalog.jsonb, $4::pg_catalog.jsonb, $5::pg_catalog.jsonb,"
    b" $6::pg_catalog.jsonb, $7::pg_catalog.float8, $8::pg_catalog.bool, $9::pg_catalog.jsonb)"
)

# Lets SERIALIZABLE transactions see what this role's earlier ones counted. Reading it where those
# wrote it would make them abort one another. A missed call is made up for by the next.
SETTLE: Final = b"SELECT pgguard.settle_tally()"

# For the transaction that REQUEST or SETTLE needs. No timer of the session's runs meanwhile.
PATIENCE: Final = b"SET LOCAL statement_timeout = '30s'"
# For SETTLE, which the next one makes up for.
NOT_DURABLY: Final = b"SET LOCAL synchronous_commit = off"
