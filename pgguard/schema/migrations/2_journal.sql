-- What version 2 of the stored format adds for the journal.

-- One row for each row that a transaction changed. `began` and `xid` identify the transaction, as
-- `holder` does elsewhere, and keep the index in order of age. An image is the row as its output
-- function prints it. `link` and `previous` are set under SERIALIZABLE: see pgguard.journal_link().
CREATE TABLE pgguard.journal_rows (
    began timestamptz NOT NULL,
    xid xid8 NOT NULL,
    changed_at timestamptz NOT NULL,
    relation oid NOT NULL,
    before text COLLATE "C",
    after text COLLATE "C",
    link int,
    previous tid
);
CREATE UNIQUE INDEX ON pgguard.journal_rows (began, xid, link);
ALTER TABLE pgguard.journal_rows
    ALTER before SET STATISTICS 0, ALTER after SET STATISTICS 0,
    REPLICA IDENTITY FULL;  -- or a publication of all tables would forbid pruning

-- One row for each journaled transaction that wrote.
CREATE TABLE pgguard.journal_transactions (
    holder text COLLATE "C" PRIMARY KEY,
    began timestamptz NOT NULL,
    xid xid8 NOT NULL,
    recorded_at timestamptz NOT NULL,
    receipt_id text COLLATE "C" NOT NULL,
    login text COLLATE "C" NOT NULL,
    -- The oids and column numbers below mean something only here: see pgguard.journal_origin().
    origin text NOT NULL,
    -- JSON, by oid: name, attributes (each column's name, type and number), key (those numbers),
    -- altered, and net (the rows inserted, updated and deleted). Only the ledger's functions write
    -- it, and text spares each commit a parse.
    tables text COLLATE "C" NOT NULL,
    row_count bigint NOT NULL,  -- in journal_rows
    why_not text,  -- why it cannot be undone
    receipt jsonb,  -- null until it is sealed
    undoes text[],  -- for an undo, the holders of the work that it undid
    undone_by text,  -- the holder of the undo that is in force
    pruned boolean NOT NULL DEFAULT false
) WITH (toast_tuple_target = 8160);  -- compressing a record would cost more than making it
CREATE INDEX ON pgguard.journal_transactions (recorded_at);
CREATE INDEX ON pgguard.journal_transactions (receipt_id);

-- The time of each role's newest work of which pruning has left no trace.
CREATE TABLE pgguard.journal_horizons (
    login text COLLATE "C" PRIMARY KEY,
    recorded_at timestamptz NOT NULL
);

ALTER TABLE pgguard.journal_rows ENABLE ROW LEVEL SECURITY;
ALTER TABLE pgguard.journal_transactions ENABLE ROW LEVEL SECURITY;
ALTER TABLE pgguard.journal_horizons ENABLE ROW LEVEL SECURITY;
