-- What version 3 of the stored format adds for the journal.

CALL pgguard.lock_for_migration('pgguard.journal_rows, pgguard.journal_transactions');

-- In an update's images, a field that is equal in both is unchanged, and its value may have been
-- left out. `row_key` is a hash of the primary key's text. Where it is null, the images are whole:
-- the table has no key, the key changed, or the recorder did not know it.
ALTER TABLE pgguard.journal_rows ADD row_key bigint;
CREATE INDEX journal_rows_history ON pgguard.journal_rows (relation, row_key, began);

ALTER TABLE pgguard.journal_transactions
    ADD statements jsonb,  -- its writes without their values, as a list of [text, times]
    ADD principal jsonb;  -- for whom: see pgguard.principal_on_record()
