-- Those that run with their caller's rights read only the catalogs, and tables that the caller can.
-- The others admit only the proxy's own statement, or those who may undo.
DO $$
DECLARE
    routine regprocedure;
BEGIN
    FOR routine IN
        SELECT oid FROM pg_proc WHERE pronamespace = 'pgguard'::regnamespace
            AND proname ~ '^(keep$|kept_|restore_)' AND proname <> 'kept_advance'
    LOOP
        EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO PUBLIC', routine);
    END LOOP;
END $$;
GRANT EXECUTE ON FUNCTION pgguard.journal_caller TO PUBLIC;
