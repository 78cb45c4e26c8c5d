-- What version 3 of the stored format adds for approvals.

CALL pgguard.lock_for_migration(
    'pgguard.approval_requests, pgguard.approval_tally, pgguard.approval_tally_unsettled');

CREATE INDEX ON pgguard.approval_requests (login, expires_at) WHERE replaced_by IS NULL;

-- A role's commits take consecutive marks, one for each thousandth of its hourly limit. A unique
-- index sees past any snapshot, so the marks tell a transaction how much it cannot see in the tally.
CREATE TABLE pgguard.approval_marks (
    login text COLLATE "C",
    mark bigint,
    PRIMARY KEY (login, mark)
);
ALTER TABLE pgguard.approval_tally ADD last_mark bigint NOT NULL DEFAULT 0;
ALTER TABLE pgguard.approval_tally_unsettled ADD last_mark bigint NOT NULL DEFAULT 0;

-- A request from before this format has none of these, so it is bound by its counts alone.
ALTER TABLE pgguard.approval_requests
    ADD shape text COLLATE "C",  -- of `work` without its values
    ADD binding jsonb,  -- how each table's rows are compared, and
    ADD cells bytea,  -- what they were in the trial: see functions/approvals_rows.sql
    ADD replayable boolean NOT NULL DEFAULT false,
    ADD why_not_replayable text,  -- to follow "because"
    ADD follows text COLLATE "C",  -- an unused approval that this work went beyond, and
    ADD differences jsonb,  -- how: a list of {"words", "table", "example"}
    ADD any_values boolean NOT NULL DEFAULT false,
    ADD batches_up_to bigint;
ALTER TABLE pgguard.approval_requests ALTER cells SET STORAGE EXTERNAL;  -- hashes do not compress

-- Each commit under an approval for batches takes the next number, so none can miss another.
CREATE TABLE pgguard.approval_batches (
    request text COLLATE "C",
    number bigint,
    total numeric NOT NULL,  -- the rows of this batch and of those before it
    receipt_id text COLLATE "C" NOT NULL,
    used_at timestamptz NOT NULL,
    PRIMARY KEY (request, number)
);

-- The key of the hashes in `cells`. It has one row.
CREATE TABLE pgguard.approval_secret (
    is_only boolean PRIMARY KEY DEFAULT true CHECK (is_only),
    secret text NOT NULL
);
