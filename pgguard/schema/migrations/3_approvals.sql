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
