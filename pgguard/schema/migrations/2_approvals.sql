-- What version 2 of the stored format adds for approvals. Roles are stored by name.
--
-- Under SERIALIZABLE, transactions abort one another through a table that they both read and write.
-- So a client's transaction reads only tables that are written below that level (approval_requests,
-- approval_tally), and reaches those that it writes by INSERT ... ON CONFLICT alone.

CREATE TABLE pgguard.approvers (
    name text COLLATE "C" PRIMARY KEY,
    added_by text NOT NULL,
    added_at timestamptz NOT NULL
);

-- What a person reads never changes once it is stored. Only the decision and `replaced_by` are set.
CREATE TABLE pgguard.approval_requests (
    id text COLLATE "C" PRIMARY KEY,
    login text COLLATE "C" NOT NULL,
    application text NOT NULL,
    digest text COLLATE "C" NOT NULL,  -- of `work`
    -- Shared with an unused approval that this request replaced, so that only one is applied.
    ticket text COLLATE "C" NOT NULL,
    replaced_by text COLLATE "C",  -- the next request for the same work
    created_at timestamptz NOT NULL,
    expires_at timestamptz NOT NULL,
    bytes int NOT NULL,
    approved boolean,
    decided_by text,
    decided_at timestamptz,
    note text,
    up_to bigint,
    reasons jsonb NOT NULL,
    changes jsonb NOT NULL,
    destroyed jsonb NOT NULL,
    work text NOT NULL,  -- JSON, in the very characters that were hashed: see work.py
    ignored text NOT NULL,
    sample jsonb
);
CREATE UNIQUE INDEX ON pgguard.approval_requests (login, digest) WHERE replaced_by IS NULL;
CREATE INDEX ON pgguard.approval_requests (login) WHERE approved IS NULL;
CREATE INDEX ON pgguard.approval_requests (created_at, id);
CREATE INDEX ON pgguard.approval_requests (expires_at);

-- Resends of approved work meet on this key, so the second waits for the first.
CREATE TABLE pgguard.approval_uses (
    ticket text COLLATE "C" PRIMARY KEY,
    request text COLLATE "C" NOT NULL,
    receipt_id text COLLATE "C" NOT NULL,
    used_at timestamptz NOT NULL
);

-- A role stores one request at a time, holding its row here. Another role can't take this lock.
CREATE TABLE pgguard.approval_requesters (login text COLLATE "C" PRIMARY KEY);

-- Rows committed without approval. A row for each backend, so that no commit waits for another.
CREATE TABLE pgguard.approval_tally (
    login text COLLATE "C",
    minute timestamptz,
    backend int,
    changed numeric NOT NULL,
    PRIMARY KEY (login, minute, backend)
);

-- SERIALIZABLE transactions count here, until pgguard.settle_tally() moves their rows.
CREATE TABLE pgguard.approval_tally_unsettled (LIKE pgguard.approval_tally INCLUDING ALL);

-- Each use of the stop switch.
CREATE TABLE pgguard.agent_actions (
    login text COLLATE "C" NOT NULL,
    action text NOT NULL CHECK (action IN ('kill', 'pause', 'resume')),
    note text,
    done_by text NOT NULL,
    done_at timestamptz NOT NULL,
    PRIMARY KEY (login, done_at)
);

ALTER TABLE pgguard.approvers ENABLE ROW LEVEL SECURITY;
ALTER TABLE pgguard.approval_requests ENABLE ROW LEVEL SECURITY;
ALTER TABLE pgguard.approval_uses ENABLE ROW LEVEL SECURITY;
ALTER TABLE pgguard.approval_requesters ENABLE ROW LEVEL SECURITY;
ALTER TABLE pgguard.approval_tally ENABLE ROW LEVEL SECURITY;
ALTER TABLE pgguard.approval_tally_unsettled ENABLE ROW LEVEL SECURITY;
ALTER TABLE pgguard.agent_actions ENABLE ROW LEVEL SECURITY;
