"""The ledger's functions, as a session calls them inside the client's transaction.

Some raise an error where they could answer no. The server then skips what follows, so the client's
write or COMMIT can be sent right behind them, with no wait for the answer.
"""

from functools import lru_cache
from typing import Final

FORMAT: Final = 3

# Whether the ledger has this format, and whether the login can change it. It fails in no database.
CHECK_FORMAT: Final = (
    b"""
    SELECT CASE
        WHEN NOT pg_catalog.has_schema_privilege(oid, 'USAGE') THEN false
        WHEN pg_catalog.to_regclass('pgguard.ledger_version') IS NOT NULL THEN pg_catalog.concat(
            pg_catalog.query_to_xml('SELECT FROM pgguard.ledger_version
                WHERE version OPERATOR(pg_catalog.=) %d', false, true, '')
            ) OPERATOR(pg_catalog.<>) ''
        END, pg_catalog.pg_has_role(session_user, nspowner, 'MEMBER')
    FROM pg_catalog.pg_namespace WHERE nspname OPERATOR(pg_catalog.=) 'pgguard'"""
    % FORMAT
)
# No such schema, function or table, or no right to use them.
NO_PRIVILEGE: Final = "42501"
MISSING_SQLSTATES: Final = ("3F000", "42883", "42P01", NO_PRIVILEGE)

# Each turns recording on until the transaction ends. The first is a column of a query.
START_RECORDING: Final = b"pg_catalog.set_config('pgguard.journal', 'on', true)"
RESUME_RECORDING: Final = b"SET LOCAL pgguard.journal = on"

# The first of those and `probes.BEGIN` in one, with that one's columns.
BEGIN_RECORDING: Final = b"SELECT pgguard.begin_recording(), pg_catalog.pg_backend_pid()"

# Opens a transaction of pgguard's own, after the client's has ended.
BEGIN_AFRESH: Final = b"BEGIN ISOLATION LEVEL READ COMMITTED, READ WRITE"

# Gives the transaction's id. $1 is the key, $2 its work's fingerprint, and $3 null or a JSON array
# of the names of the custom settings in its scope.
CLAIM_KEY: Final = (
    b"SELECT pgguard.claim_key($1, $2, $3, pg_catalog.current_setting('search_path'), NULL)"
)
# The same in the scope $3, which a claim that fails with 40001 has in its DETAIL.
CLAIM_KEY_IN_SCOPE: Final = b"SELECT pgguard.claim_key($1, $2, NULL, NULL, $3)"
ALREADY_APPLIED: Final = "PGG03"  # DETAIL is the stored receipt
KEY_REUSED: Final = "PGG04"  # likewise
OTHER_SCOPE: Final = "PGG05"  # DETAIL names what differs

# The holder and receipt of the latest commit of the digest $1 within $2 seconds, or nulls.
EARLIER_RUN: Final = b"SELECT * FROM pgguard.earlier_run($1, $2)"
EARLIER_RUN_IF_WRITTEN: Final = (
    EARLIER_RUN + b" WHERE pg_catalog.pg_current_xact_id_if_assigned() IS NOT NULL"
)
UNSEEN: Final = b"unseen"  # in place of a holder: it committed after this transaction's snapshot
FAIL_TO_SERIALIZE: Final = b"SELECT pgguard.fail_to_serialize()"
# Null, or for each table's oid the share of its changed rows that compound the run of holder $1.
COMPARE_RUNS: Final = b"SELECT pgguard.compare_runs($1)"

# Stores the receipt $3 under the key $1 and the digest $2, and unless $4 is null, in the journal.
# $4 is a JSON array of [oid, net counts, whether it was altered], $5 the rows recorded, and
# $6 a JSON array of [a write's text, how often it ran].
SEAL: Final = b"SELECT pgguard.seal($1, $2, $3, $4, $5, $6)"
# Watches those of the tables $1, made or altered by this transaction, that the patterns take in.
FOLLOW_DDL: Final = b"SELECT pgguard.journal_follow_ddl($1)"
MARKER_LOST: Final = "PGG06"
# The field of a marker's receipt that holds {"receipt", "by", "at"} while its work is undone.
UNDONE: Final = "undone"

# Over the recorded tables $1, for the column $2. The sum is conserved if `change` is zero.
# Otherwise `change` is a numeric, or it is null and `problem` is a key of SUM_PROBLEMS.
SUM_CHANGE: Final = (
    b"SELECT change OPERATOR(pg_catalog.=) 0::pg_catalog.numeric, change, problem, subject"
    b" FROM pgguard.journal_sum_change($1, $2)"
)
SUM_PROBLEMS: Final = {
    "no_column": "{subject} has no such column",
    "not_a_number": "that column of {subject} is not a number",
    "virtual": "that column of {subject} is virtual, so the journal never sees its values",
    "unreadable": "this role cannot read that column in every row of {subject}",
}

# A JSON array: for each of the recorded tables $1, {"table", "columns", "key", "hidden", "rows"}.
# Each of up to 20 rows is {"action": "insert" | "update" | "delete", "before", "after"}, and each
# image is null or maps the columns that the role may read to text, cut at 200 characters, or null.
SAMPLE: Final = b"SELECT pgguard.journal_sample($1)"


# Copies what a statement destroys. functions/restore_keeping.sql admits only this very text.
KEEP: Final = b"SELECT pgguard.keep($1, $2, pg_catalog.current_schemas(true))"


@lru_cache
def gather(journals: bool, asks: bool, names_columns: bool) -> bytes:
    """Its columns are named in functions/commit.sql."""
    return f"SELECT * FROM pgguard.gather({journals}, {asks}, {names_columns})".encode()


def is_call(sql: bytes) -> bool:
    return sql.startswith((b"SELECT pgguard.", b"SELECT * FROM pgguard."))
