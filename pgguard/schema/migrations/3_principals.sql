-- What version 3 of the stored format adds for principals. `principal` is what
-- pgguard.principal_on_record() gave. Null is the bare role, as in all that came before.

CALL pgguard.lock_for_migration('pgguard.approval_requests');

ALTER TABLE pgguard.approval_requests ADD principal jsonb;
DROP INDEX pgguard.approval_requests_login_digest_idx;
CREATE UNIQUE INDEX ON pgguard.approval_requests (login, digest, coalesce(principal ->> 'id', ''))
WHERE replaced_by IS NULL;
