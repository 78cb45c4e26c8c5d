"""The approval functions, as a session calls them: as the agent's role, with text parameters."""

from typing import Final

# At COMMIT, inside the client's transaction, after everything else that could refuse it.
#   $1 StoredWork.digest()   $2 {"public.t": {"update": 5}}   $3 ["drop table public.t"]; all three
#   are NULL if the role has no request   $4 whether the policy wants approval   $5 the hourly
#   limit, or NULL   $6 the rows that count towards it   $7 whether this is other work than a used
#   approval's   $8 the receipt's id   $9 the oids of the tables that the journal has whole
#   $10 StoredWork.text(), if a request for the same statements with other values may answer too
ASK: Final = b"SELECT * FROM pgguard.ask_approval($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"

# Go ahead.
FREE: Final = b"free"  # counted towards the hour, if there is a limit
FREE_THEN_SETTLE: Final = b"free_then_settle"  # the same, and run SETTLE after the commit
APPROVED: Final = b"approved"  # this transaction has used up the approval `id`
# Roll back, and run REQUEST.
WANTED: Final = b"wanted"  # the policy wants approval
HOURLY: Final = b"hourly"  # `detail` is the rows that the past hour already holds
# For these two and STALE, `id` is an unused approval, and `detail` a JSON list of the differences.
# Each has `words`, a clause about "it", and may have a `table` and an `example` with its values.
EXCEEDED: Final = b"exceeded"  # the same job goes beyond it, so the new request replaces it
SIMILAR: Final = b"similar"  # it is for the same statements, with values that make it other work
# Roll back.
PENDING: Final = b"pending"  # the request `id` is waiting; `detail` is why it cannot be replayed
STALE: Final = b"stale"  # the statements hold a key that the trial generated
DENIED: Final = b"denied"  # `detail` is the note, if any
APPLIED: Final = b"applied"  # `detail` is the receipt's id, if this snapshot can see it
# With APPLIED, the last column has that work's holder in the journal, or this.
UNDONE: Final = b"undone"

# Before the rollback: what binds the rows of the tables $1 (as ASK's $9), and whether the work $2
# used a generated value that it read back.   $3 approval_ignores, as a JSON list of LIKE patterns
#   $4 how many writes came before the first read that followed one, or NULL
BIND: Final = (
    b"SELECT * FROM pgguard.bind_rows($1, $2,"
    b" ARRAY(SELECT pg_catalog.json_array_elements_text($3)), $4)"
)

# Stores a request, or finds the one that this work has. Its status is PENDING, or else the
# APPROVED, DENIED or APPLIED that it has reached since ASK.
#   $1 StoredWork.text()   $2 its ignored()   $3 ["a reason"]   $4, $5 as ASK's $2, $3
#   $6 the answer to calls.SAMPLE, or NULL   $7 seconds until it expires   $8 as ASK's $7
#   $9 the account of losses: a list of `policy.commit.losses.Item`
#   $10 {"binding": BIND's, "why_not_replayable", "follows", "replaces", "differences"}
#   $11 BIND's cells   $12 the agent's reason, or NULL   $13 the applier   $14 its Circumstances
REQUEST: Final = (
    b"SELECT id, status, is_new, note, pgguard.applier(id)"
    b" FROM pgguard.request_approval($1::pg_catalog.text,"
    b" $2::pg_catalog.text, $3::pg_catalog.jsonb, $4::pg_catalog.jsonb, $5::pg_catalog.jsonb,"
    b" $6::pg_catalog.jsonb, $7::pg_catalog.float8, $8::pg_catalog.bool, $9::pg_catalog.jsonb,"
    b" $10::pg_catalog.jsonb, pg_catalog.decode($11, 'base64'), $12::pg_catalog.text,"
    b" $13::pg_catalog.text, $14::pg_catalog.jsonb)"
)

# Who runs the request $1 once it is approved.
APPLIER: Final = b"SELECT pgguard.applier($1)"
BY_PGGUARD: Final = b"pgguard"
BY_AGENT: Final = b"agent"
# After APPROVED for the request $1: whether no batch came before this one.
IS_FIRST_USE: Final = b"SELECT pgguard.is_first_use($1)"

# Lets SERIALIZABLE transactions see what this role's earlier ones counted. Reading it where those
# wrote it would make them abort one another. A missed call is made up for by the next.
SETTLE: Final = b"SELECT pgguard.settle_tally()"

# For the transaction that REQUEST or SETTLE needs. No timer of the session's runs meanwhile.
PATIENCE: Final = b"SET LOCAL statement_timeout = '30s'"
# For SETTLE, which the next one makes up for.
NOT_DURABLY: Final = b"SET LOCAL synchronous_commit = off"
