-- What version 2 of the stored format adds for the journal.

-- One row for each transaction that was sealed. `holder` is as in pgguard.markers.
CREATE TABLE pgguard.journal_transactions (
    holder text COLLATE "C" PRIMARY KEY,
    receipt_id text COLLATE "C" NOT NULL,
    login text COLLATE "C" NOT NULL,
    recorded_at timestamptz NOT NULL,
    receipt jsonb NOT NULL,
    why_not text
);

-- One row for each changed row.
CREATE TABLE pgguard.journal_rows (
    holder text COLLATE "C" NOT NULL,
    relation oid NOT NULL,
    before text COLLATE "C",
    after text COLLATE "C"
);

ALTER TABLE pgguard.journal_transactions ENABLE ROW LEVEL SECURITY;
ALTER TABLE pgguard.journal_rows ENABLE ROW LEVEL SECURITY;
