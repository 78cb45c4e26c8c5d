-- What version 3 of the stored format adds for restoring.

CALL pgguard.lock_for_migration('pgguard.approval_requests');

-- For each thing that the work destroys: how much it holds, and whether it can be brought back.
ALTER TABLE pgguard.approval_requests ADD losses jsonb NOT NULL DEFAULT '[]';
