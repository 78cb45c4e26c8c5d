-- What version 3 of the stored format adds for restoring.

CALL pgguard.lock_for_migration('pgguard.approval_requests');

-- For each thing that the work destroys: how much it holds, and whether it can be brought back.
ALTER TABLE pgguard.approval_requests ADD losses jsonb NOT NULL DEFAULT '[]';

-- One row for each statement ahead of which something was kept. `holder` is its transaction's.
CREATE TABLE pgguard.kept_steps (
    holder text COLLATE "C",
    step int,
    began timestamptz NOT NULL,
    origin text NOT NULL,  -- where its oids mean something: see pgguard.journal_origin()
    -- 'copying', 'running', 'checking' and 'closed' in turn, and at the commit 'sealed' or 'journaled'
    state text NOT NULL,
    ticket uuid,  -- admits rows while it is 'copying' or 'checking'
    search_path text[] NOT NULL,
    copies jsonb NOT NULL,  -- see pgguard.kept_layouts()
    objects jsonb NOT NULL,  -- see pgguard.kept_definitions()
    PRIMARY KEY (holder, step)
);
CREATE INDEX ON pgguard.kept_steps (began);

-- Rows as text, in the table's order, so that they depend on no type. `first` is the place of the
-- chunk's first row. For a change of type, they are also kept as it left them, with `is_after`.
CREATE TABLE pgguard.kept_rows (
    holder text COLLATE "C",
    step int,
    relation oid,
    is_after boolean,
    first bigint,
    images text[] NOT NULL,
    PRIMARY KEY (holder, step, relation, is_after, first)
);
ALTER TABLE pgguard.kept_rows ALTER images SET STATISTICS 0;

CREATE TABLE pgguard.restores (
    holder text COLLATE "C" PRIMARY KEY,  -- of the work
    restored_in text COLLATE "C" NOT NULL UNIQUE,  -- the holder of the restore's own transaction
    restored_by text NOT NULL,
    recorded_at timestamptz NOT NULL
);
