-- Drops the routines that this install has not renewed, so that a proxy of an earlier format finds
-- none of its calls. Those that something outside the ledger depends on stay.
DO $$
DECLARE
    obsolete text;
BEGIN
    SELECT string_agg(oid::regprocedure::text, ', ') INTO obsolete FROM pg_proc AS p
    WHERE pronamespace = 'pgguard'::regnamespace AND (age(xmin) > 0 OR proname = 'lock_for_migration')
        AND NOT EXISTS (
            SELECT FROM pg_depend WHERE refclassid = p.tableoid AND refobjid = p.oid
                AND (classid, objid) NOT IN (
                    SELECT tableoid, oid FROM pg_proc WHERE pronamespace = p.pronamespace));
    IF obsolete IS NOT NULL THEN
        EXECUTE 'DROP ROUTINE ' || obsolete;
    END IF;
END $$;
