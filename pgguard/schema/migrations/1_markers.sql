-- Version 1 of the ledger's stored format.
--
-- Rows belong to a login role by name, which survives a dump and restore. `holder` identifies the
-- transaction that wrote the row: see pgguard.holder().

CREATE TABLE pgguard.ledger_version (version int PRIMARY KEY);

-- One marker for each key. Once committed, only `pgguard ledger prune` touches it.
CREATE TABLE pgguard.markers (
    login text COLLATE "C",
    key text COLLATE "C",
    fingerprint text NOT NULL,
    holder text COLLATE "C" NOT NULL,
    recorded_at timestamptz NOT NULL,
    receipt jsonb,
    PRIMARY KEY (login, key)
);

-- For duplicate_window: one marker for each time that a digest was committed, just as immutable.
CREATE TABLE pgguard.digest_markers (
    login text COLLATE "C",
    digest text COLLATE "C",
    holder text COLLATE "C",
    recorded_at timestamptz NOT NULL,
    receipt jsonb,
    PRIMARY KEY (login, digest, holder)
);

-- Points at a digest's latest marker. Transactions with one digest meet on this row, so the second
-- waits for the first, and one whose snapshot is too old to see the first fails with 40001.
CREATE TABLE pgguard.latest_digests (
    login text COLLATE "C",
    digest text COLLATE "C",
    holder text COLLATE "C" NOT NULL,
    recorded_at timestamptz NOT NULL,
    PRIMARY KEY (login, digest)
);

CREATE INDEX ON pgguard.markers (recorded_at);
CREATE INDEX ON pgguard.digest_markers (recorded_at);
CREATE INDEX ON pgguard.latest_digests (recorded_at);

-- Members of pg_read_all_data and pg_write_all_data pass every privilege check, but not row
-- security, which without a policy admits only the owner.
ALTER TABLE pgguard.markers ENABLE ROW LEVEL SECURITY;
ALTER TABLE pgguard.digest_markers ENABLE ROW LEVEL SECURITY;
ALTER TABLE pgguard.latest_digests ENABLE ROW LEVEL SECURITY;
ALTER TABLE pgguard.ledger_version ENABLE ROW LEVEL SECURITY;
CREATE POLICY readable ON pgguard.ledger_version FOR SELECT USING (true);
