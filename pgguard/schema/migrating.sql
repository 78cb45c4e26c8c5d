-- Runs ahead of the migrations, and is dropped after them like any function that is not renewed.

-- Agents queue behind a wait for these locks, so there are many short ones: half a minute in all.
CREATE OR REPLACE PROCEDURE pgguard.lock_for_migration(tables text) LANGUAGE plpgsql
SET lock_timeout = '250ms' AS $$
BEGIN
    FOR attempt IN 1 .. 60 LOOP
        BEGIN
            EXECUTE 'LOCK TABLE ' || tables;
            RETURN;
        EXCEPTION WHEN lock_not_available THEN
            PERFORM pg_sleep(0.25);
        END;
    END LOOP;
    RAISE lock_not_available USING MESSAGE = format(
        'open transactions or a backup are using %s, so the ledger was not upgraded.'
        ' Run `pgguard ledger install` again', tables);
END $$;
