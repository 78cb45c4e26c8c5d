-- What version 3 of the stored format adds for undoing.

-- The xmin of the row version that an update or a delete replaced. If no journaled transaction made
-- that version, then somebody else changed the row in between.
ALTER TABLE pgguard.journal_rows ADD replaced xid;

DROP FUNCTION IF EXISTS pgguard.journal_find;  -- it gains a column

-- What each partial undo took back. A work's net changes are numbered by pgguard.undo_stage(), so
-- no value is kept here. A cell is an inserted or deleted row, or one column of an updated row.
CREATE TABLE pgguard.journal_undone_parts (
    work text COLLATE "C" NOT NULL,  -- the holders of the work and of the undo
    undo text COLLATE "C" NOT NULL,
    first bigint NOT NULL,
    last bigint NOT NULL,
    places int[],  -- of the columns that were reverted, or null for whole rows
    cells_in_work bigint NOT NULL,
    PRIMARY KEY (work, undo, first)
);
