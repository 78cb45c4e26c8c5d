-- What version 3 of the stored format adds for the journal.

-- Agents queue behind a wait for this lock, so there are many short ones: half a minute in all.
DO $$
DECLARE
    usual_timeout constant text := current_setting('lock_timeout');
BEGIN
    SET LOCAL lock_timeout = '250ms';
    FOR attempt IN 1 .. 60 LOOP
        BEGIN
            LOCK TABLE pgguard.journal_rows;
            PERFORM set_config('lock_timeout', usual_timeout, true);
            RETURN;
        EXCEPTION WHEN lock_not_available THEN
            PERFORM pg_sleep(0.25);
        END;
    END LOOP;
    RAISE lock_not_available USING MESSAGE =
        'open transactions or a backup are using pgguard.journal_rows, so the ledger was not upgraded.'
        ' Run `pgguard ledger install` again';
END $$;

-- In an update's images, a field that is equal in both is unchanged, and its value may have been
-- left out. `row_key` is a hash of the primary key's text. Where it is null, the images are whole:
-- the table has no key, the key changed, or the recorder did not know it.
ALTER TABLE pgguard.journal_rows ADD row_key bigint;
CREATE INDEX journal_rows_history ON pgguard.journal_rows (relation, row_key, began)
WHERE row_key IS NOT NULL;

DROP FUNCTION IF EXISTS pgguard.journal_link(oid, text, text), pgguard.journal_shown(text, jsonb, jsonb);
