-- What version 3 of the stored format adds for applying and withdrawing requests.

ALTER TABLE pgguard.approval_requests
    ADD reason text,  -- the agent's own words
    -- Who runs the work once it is approved.
    ADD applier text NOT NULL DEFAULT 'agent' CHECK (applier IN ('agent', 'pgguard')),
    ADD circumstances jsonb;  -- what a replay needs besides `work`: see circumstances.py

-- A row for each request. It is apart because an agent's own transaction may write it, and pgguard
-- refuses one that writes to approval_requests.
CREATE TABLE pgguard.approval_progress (
    request text COLLATE "C" PRIMARY KEY REFERENCES pgguard.approval_requests ON DELETE CASCADE,
    withdrawn_at timestamptz,
    failed_at timestamptz,
    failure text,
    is_due boolean NOT NULL DEFAULT false,  -- pgguard has yet to apply it, or to say how that ended
    claim text,  -- the hash of a secret of the replica that is applying it
    claimed_until timestamptz,
    claims int NOT NULL DEFAULT 0
);
CREATE INDEX ON pgguard.approval_progress (request) WHERE is_due;
INSERT INTO pgguard.approval_progress (request) SELECT id FROM pgguard.approval_requests;
